#!/usr/bin/env bash
# What can go wrong in and after an upgrade.
# shellcheck source=tests/daemon/upgrade/common.sh
source "$(dirname "$0")/common.sh"

# script LINE...: installs it as daemon a's program.
script() {
    rm -f a.bin/colld
    printf '%s\n' '#!/bin/sh' "$@" >a.bin/colld
    chmod +x a.bin/colld
}

# A program that starts once the file "proceed" exists.
script_slow() {
    rm -f started proceed
    script 'echo $$ >started' "until [ -e proceed ]; do sleep 0.01; done" \
        "exec $(command -v colld) \"\$@\""
}

# is_refused PATTERN: and the same process serves on.
is_refused() {
    exits 1 ctl a upgrade
    holds command.out "$1"
    status_is a ".daemon.pid == ${daemon_pid[a]} and .retired == []" >/dev/null
}

# is_refused_with SETTING PATTERN
is_refused_with() {
    cp a.conf good.conf
    sed -i "/^${1%%=*}=/d" a.conf
    echo "$1" >>a.conf
    is_refused "$2"
    mv good.conf a.conf
}

node_start a
node_start b peer_timeout=500ms
all steady "a a" join loop=steady.go split
eventually has_run steady 2

scenario "only an administrator may upgrade"
ln a.sock mounted.sock
exits 1 ctl mounted upgrade
holds command.out "only an administrator may upgrade"

scenario "a bad program or bad settings change nothing"
rm a.bin/colld
is_refused "cannot run .*/colld: No such file"
echo garbage >a.bin/colld
is_refused "Permission denied"
chmod +x a.bin/colld
is_refused "Exec format error"
script "exit 7"
is_refused "ended before it was ready, with exit status 7"
script 'echo "libfoo.so is missing" >&2' "exit 127"
is_refused "ended before it was ready: libfoo.so is missing"
if [[ ${COLLD_THOROUGH-} == 1 ]]; then
    script "exec sleep 60"
    is_refused "did not get ready in time"
fi
install a colld
is_refused_with peer_timeout=soon "a.conf.*peer_timeout takes a time"
is_refused_with provider=nonsense "provider: "
is_refused_with listen=127.0.0.2:0 "only a restart can change listen"
is_refused_with admin_socket=none "only a restart can change admin_socket"

scenario "a second upgrade is refused while one is under way"
script_slow
ctl a upgrade --json >upgrade.out &
eventually test -s started
exits 1 ctl a upgrade
holds command.out "another upgrade of colld is under way"
touch proceed
wait $!
retired=${daemon_pid[a]}
daemon_pid[a]=$(jq .pid upgrade.out)
upgraded+=("${daemon_pid[a]}")

scenario "old jobs outlast a kill of the new process, and its successor finds them"
kill -KILL "${daemon_pid[a]}"
eventually is_gone "${daemon_pid[a]}"
install a colld
WATCHDOG_USEC=4000000 node_start a "listen=${address[a]}"
served a steady "$retired"
touch steady.go
job_succeeds steady
eventually is_gone "$retired"

scenario "nobody vouches for the end of a retired process that hangs, until the watchdog ends it"
all halves@"${address[b]}" "a a b" join shrink
eventually has_run halves 3
upgrade a
freeze "$old"
job_pids[halves]=${job_pids[halves]##* }
job_ends halves COLL_ERR_NO_QUORUM
eventually is_gone "$old"

scenario "the current process vouches for one that was killed"
all minority@"${address[b]}" "a a b" join shrink
eventually has_run minority 3
upgrade a
kill -KILL "$old"
job_pids[minority]=${job_pids[minority]##* }
job_ends minority "size 1 is right"

scenario "ranks reattach to one process, with an upgrade between them"
all crashed "a a" join loop=resume
eventually has_run crashed 2
read -ra ranks <<<"${job_pids[crashed]}"
freeze "${ranks[1]}"
upgrade a
kill -KILL "$old"
served a crashed null
upgrade a
kill -CONT "${ranks[1]}"
touch resume
job_succeeds crashed
eventually is_gone "$old"

scenario "status says so if a retired process does not answer"
all frozen "a a" join loop=never
eventually has_run frozen 2
upgrade a
freeze "$old"
COLL_DAEMON_TIMEOUT_MS=1000 exits 3 ctl a status
kill -CONT "$old"
holds command.out "does not answer, so its jobs are left out" "^colld .* pid ${daemon_pid[a]}"

scenario "a stop reaches all processes"
nodes_stop
job_ends frozen COLL_ERR_DAEMON
eventually is_gone "$old"

scenario "a new process gives up if the old one is killed"
node_start a listen=none
script_slow
exits 3 ctl a upgrade &
asker=$!
eventually test -s started
kill -KILL "${daemon_pid[a]}"
wait $asker
touch proceed
eventually is_gone "$(<started)"
install a colld
node_start a listen=none
all fresh "a a" join
job_succeeds fresh
nodes_stop
