# shellcheck shell=bash
# What the cluster tests share. Each takes the build folder, and works in a temporary one, where a
# daemon called NAME has NAME.sock and NAME.log, and a job's ranks write to JOB.out.
set -euo pipefail

PATH=$(realpath "${1:-build}")/bin:$PATH
folder=$(mktemp -d /tmp/colld-cluster.XXXXXX)
cd "$folder"
unset "${!COLL_@}" NOTIFY_SOCKET
export COLL_TIMEOUT_MS=20000

declare -A daemon_pid=() address=() job_pids=()
declare -A enter=() # the command that enters a daemon's namespaces, if it has its own

clean_up() {
    local status=$? pids
    mapfile -t pids < <(jobs -p)
    ((${#pids[@]} == 0)) || kill -KILL "${pids[@]}" 2>/dev/null || true
    wait 2>/dev/null
    ((status == 0 || status == 77)) || tail -n 12 -- *.log *.out 2>/dev/null || true
    rm -rf "$folder"
}
trap clean_up EXIT
trap 'echo "FAILED at ${BASH_SOURCE[0]##*/}:$LINENO: $BASH_COMMAND"' ERR
set -o errtrace

scenario() {
    echo "- $*"
}

fail() {
    echo "FAILED: $*"
    exit 1
}

skip() {
    echo "skipped: $*"
    exit 77
}

# The command runs in a subshell, so it may use `holds` and `is`.
eventually() {
    local deadline=$((SECONDS + 60))
    until ("$@") &>"$folder/eventually.out"; do
        ((SECONDS < deadline)) || fail "this never succeeded: $*"
        sleep 0.02
    done
}

# holds FILE PATTERN...: each extended regular expression matches some line.
holds() {
    local pattern
    for pattern in "${@:2}"; do
        grep -qE -- "$pattern" "$1" || fail "$1 lacks '$pattern'"
    done
}

# is FILE FILTER: jq finds it true.
is() {
    jq -e "$2" "$1" >/dev/null || fail "$1 does not satisfy: $2"
}

is_frozen() {
    ! grep -q '^State:.[^TZ]' "/proc/$1"/task/*/status
}

# freeze PID...: SIGSTOP stops each thread only when that next runs.
freeze() {
    local pid
    kill -STOP "$@"
    for pid in "$@"; do
        eventually is_frozen "$pid"
    done
}

ctl() {
    colld-ctl --socket "$1.sock" "${@:2}"
}

shows() {
    ctl "$1" status >status.out && grep -qE -- "$2" status.out
}

is_ready_or_gone() {
    grep -q "is ready" "$1.log" || ! kill -0 "${daemon_pid[$1]}"
}

# daemon_start NAME [SETTING=VALUE...]: by default with the file "key", on a free loopback port.
daemon_start() {
    local name=$1 settings=(key_file=key listen=127.0.0.1:0 "node_name=$1" "${@:2}")
    : >"$name.log"
    ${enter[$name]-} colld --socket "$folder/$name.sock" "${settings[@]/#/--set=}" 2>"$name.log" &
    daemon_pid[$name]=$!
    eventually is_ready_or_gone "$name"
    holds "$name.log" "is ready"
    # shellcheck disable=SC2034 # for the tests
    address[$name]=$(sed -n 's/.* is ready on .* and //p' "$name.log")
}

# A daemon must exit with 0, which it does not after a sanitizer's finding.
daemon_stop() {
    kill "${daemon_pid[$1]}"
    wait "${daemon_pid[$1]}" || fail "daemon $1 exited with $?"
    unset "daemon_pid[$1]"
}

daemons_stop() {
    local name
    for name in "${!daemon_pid[@]}"; do
        daemon_stop "$name"
    done
}

# rank_start JOB@HOST RANK SIZE DAEMON [ARGUMENT...]
rank_start() {
    COLLD_SOCKET=$folder/$4.sock COLL_JOB=$1 COLL_RANK=$2 COLL_SIZE=$3 \
        test-cluster-rank "${@:5}" >>"${1%@*}.out" 2>&1 &
    job_pids[${1%@*}]+=" $!"
}

# job_start JOB@HOST "DAEMON..." [ARGUMENT...]: the list has each rank's daemon.
job_start() {
    local daemons rank
    read -ra daemons <<<"$2"
    for rank in "${!daemons[@]}"; do
        rank_start "$1" "$rank" "${#daemons[@]}" "${daemons[rank]}" "${@:3}"
    done
}

# job_ends JOB PATTERN...: the last line of every rank matches all the patterns.
job_ends() {
    local pid pattern ranks=0 failures=0
    for pid in ${job_pids[$1]}; do
        # Bash forgets a status once it has seen that pid again. The last line still tells.
        wait "$pid" || (($? == 127)) || failures=$((failures + 1))
        ranks=$((ranks + 1))
    done
    for pattern in "${@:2}"; do
        [[ $(grep -cE -- "$pattern" "$1.out") == "$ranks" ]] ||
            fail "not all $ranks ranks of $1 said '$pattern'"
    done
    [[ $2 == COLL_ERR* ]] || ((failures == 0)) || fail "$failures ranks of $1 failed"
    unset "job_pids[$1]"
    mv "$1.out" last
}

job_succeeds() {
    job_ends "$1" "is right"
}

job_run() {
    job_start "$@"
    job_succeeds "${1%@*}"
}

job_is_running() {
    [[ $(grep -c running "$1.out") == $(wc -w <<<"${job_pids[$1]}") ]]
}

# loop_start JOB@HOST "DAEMON...": a job that keeps checking results until loop_finish.
loop_start() {
    job_start "$1" "$2" loop
    eventually job_is_running "${1%@*}"
}

loop_finish() {
    kill "${job_pids[$1]##* }" 2>/dev/null || true
    job_succeeds "$1"
}

# relay_start FAULT: $relayed then leads to daemon a, for one connection.
# shellcheck disable=SC2034 # for the tests
relay_start() {
    rm -f port
    test-cluster-relay "$1" "${address[a]##*:}" >port &
    relay=$!
    eventually test -s port
    relayed=127.0.0.1:$(<port)
}

# join_fails DAEMON HOST PATTERN...: a job of one rank cannot form there.
join_fails() {
    job_start "refused@$2" "$1"
    job_ends refused "${@:3}"
}

# ping_fails DAEMON HOST STEP PATTERN...
ping_fails() {
    local status=0
    ctl "$1" ping "$2" >ping.out || status=$?
    ((status == 1)) || fail "ping exited with $status"
    holds ping.out "^  $3 +failed: " "${@:4}"
}

colld-ctl keygen key >/dev/null
