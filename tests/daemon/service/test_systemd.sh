#!/usr/bin/env bash
# The packages and the service, as an administrator and a user meet them. It changes the system, so
# scripts/check-packages runs it in a box.
set -Eeuo pipefail
[[ $0 == /payload/test ]] || exec echo "Run scripts/check-packages."
trap 'echo "FAILED at line $LINENO: $BASH_COMMAND"; tail ./*.out; journalctl -n 30 -u colld' ERR
cd /tmp

scenario() {
    echo "- $* (at $SECONDS s)"
}

eventually() {
    local deadline=$((SECONDS + 30))
    until "$@" &>/dev/null; do
        ((SECONDS < deadline)) || return 1
        sleep 0.05
    done
}

# says PATTERN COMMAND...: whatever its status.
says() {
    "${@:2}" &>command.out || true
    grep -qE -- "$1" command.out
}

user=(setpriv --reuid nobody --regid nogroup --clear-groups)

property() {
    systemctl show --value --property "$1" colld
}

runs_other_than() {
    [[ $(property ActiveState) == active && $(property MainPID) != "$1" ]]
}

watchdog_was_fed_after() {
    (($(property WatchdogTimestampMonotonic) > $1))
}

example_runs() {
    "${user[@]}" colld-run -n 3 --socket /run/colld/colld.sock -- ./allreduce | sort >example.out
    printf 'rank %d of 3: 3 3 5\n' 0 1 2 | diff - example.out
}

# Both ranks keep checking results until they are told to stop.
job_start() {
    local rank
    ranks=()
    rm -f rank{0,1}.out # The last job's "running" must not count.
    for rank in 0 1; do
        COLL_JOB=$1 COLL_RANK=$rank COLL_SIZE=2 "${user[@]}" ./rank loop >"rank$rank.out" &
        ranks+=($!)
    done
    eventually grep running rank1.out
}

upgrade() {
    dpkg --install --no-triggers /payload/colld_*.deb
}

scenario "the packages install, and the service starts under its own user"
dpkg --install --no-triggers /payload/*.deb >dpkg.out
mkdir /etc/systemd/system/colld.service.d
printf '[Service]\nWatchdogSec=4\nLimitCORE=0\n' >/etc/systemd/system/colld.service.d/hasty.conf
systemctl daemon-reload
systemctl restart colld
daemon=$(property MainPID)
[[ $(stat -c %U "/proc/$daemon") == colld ]]
grep -q . "/proc/$daemon/root/proc/kallsyms" # where verbs looks for GPUDirect
systemd-analyze verify --man=no colld.service
systemd-analyze security --threshold=30 colld.service | tail -n 1
[[ -e /usr/lib/colld/libnccl.so.2 ]]
says "drain" zcat /usr/share/man/man1/colld-ctl.1.gz
says "if.*idle" zcat /usr/share/man/man1/colld-ctl-drain.1.gz
# shellcheck disable=SC2016 # the inner shell expands it
says '^--cancel$' bash -c 'source /usr/share/bash-completion/completions/colld-ctl
    COMP_WORDS=(colld-ctl --socket x drain --ca) COMP_CWORD=4; _colld; echo "${COMPREPLY[@]}"'

scenario "an ordinary user builds the example and runs it"
read -ra flags <<<"$(pkg-config --cflags --libs collclient)"
"${user[@]}" cc /payload/allreduce.c "${flags[@]}" -o allreduce
"${user[@]}" cc -I/payload /payload/rank.c "${flags[@]}" -o rank
example_runs

scenario "root with only the client socket, as in a container, is no administrator"
job_start train
mkdir mounted
mount --bind /run/colld mounted
says '"train" running' colld-ctl status
says '"train" running' "${user[@]}" colld-ctl status
says "No communicators" colld-ctl --socket mounted/colld.sock status
says "only an administrator" colld-ctl --socket mounted/colld.sock drain
says "only an administrator" "${user[@]}" colld-ctl drain
[[ $(ls mounted) == colld.sock ]]
eventually says "Serving: 1 communicator .* 2 ranks" property StatusText

scenario "a reload and three upgrades of the package leave the job alone"
echo "peer_timeout = 7s" >/etc/colld/colld.conf
systemctl reload colld
eventually says "reloaded the settings" journalctl -u colld
for _ in 1 2 3; do
    before=$(property MainPID)
    says "serves new jobs" upgrade
    eventually runs_other_than "$before"
    says "pid $(property MainPID)," colld-ctl status
    [[ /proc/$(property MainPID)/exe -ef /usr/bin/colld ]]
    example_runs
done
says "\"train\" running.* served by pid $daemon" "${user[@]}" colld-ctl status
eventually says "is ready" journalctl "_PID=$(property MainPID)" _TRANSPORT=journal

scenario "bad settings fail the upgrade, but not the installation"
before=$(property MainPID)
echo "peer_timeout = soon" >/etc/colld/colld.conf
upgrade &>dpkg.out
grep "not upgraded.*peer_timeout takes" dpkg.out
echo "peer_timeout = 7s" >/etc/colld/colld.conf
[[ $(property MainPID) == "$before" ]]

scenario "the new process feeds the watchdog, and the job outlasts its hang"
fed=$(property WatchdogTimestampMonotonic)
eventually watchdog_was_fed_after "$fed"
kill -STOP "$before"
eventually runs_other_than "$before"
eventually says "Watchdog timeout" journalctl -u colld
says "\"train\" running.* served by pid $daemon" colld-ctl status
if journalctl -u colld | grep -E "not our child|only permitted for main"; then
    false
fi

scenario "a failure is in the journal, with fields, and its history outlasts a restart"
kill -KILL "${ranks[1]}"
wait "${ranks[@]}" 2>/dev/null || true
eventually says "rank 1" journalctl COLLD_COMMUNICATOR=train COLLD_STATUS=COLL_ERR_PEER_LOST \
    COLLD_USER="$(id -u nobody)"
eventually test ! -e "/proc/$daemon"
colld-ctl keygen >keygen.out
systemctl restart colld
says '"train" failed' "${user[@]}" colld-ctl history
says "Permission denied" "${user[@]}" ls /var/lib/colld/

scenario "an upgrade keeps a drain, the key and the port"
daemon=$(property MainPID)
colld-ctl drain
upgrade >dpkg.out
eventually runs_other_than "$daemon"
says "draining" colld-ctl status
colld-ctl drain --cancel
says "listens on .*, key " colld-ctl status
says "authenticate +ok" "${user[@]}" colld-ctl ping 127.0.0.1

scenario "a killed daemon comes back and finds its job, and a mounted socket still reaches it"
daemon=$(property MainPID)
job_start killed
kill -KILL "$daemon"
eventually runs_other_than "$daemon"
eventually colld-ctl abort killed
wait "${ranks[@]}" || true
grep COLL_ERR_ABORTED rank0.out
example_runs
says "^colld " colld-ctl --socket mounted/colld.sock status

scenario "a stop tells the clients of all processes, and the next client starts it again"
job_start stopped
colld-ctl upgrade >upgrade.out
systemctl stop colld 2>/dev/null
wait "${ranks[@]}" || true
grep COLL_ERR_DAEMON rank0.out
[[ $(property Result) == success ]]
example_runs

scenario "removal stops it"
dpkg --remove --no-triggers colld >dpkg.out
[[ ! -e /run/colld/colld.sock && $(property MainPID) == 0 ]]
