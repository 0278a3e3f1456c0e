# shellcheck shell=bash
# Adds to what the service tests share. Each daemon runs NAME.bin/colld, which is a link to a
# program, and reads NAME.conf.
# shellcheck source=tests/daemon/service/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/../service/common.sh"

upgraded=() # processes that are not this shell's children
rank=test-upgrade-rank

# A zombie's other threads may still hold its sockets.
is_gone() {
    [[ ! -e /proc/$1 ]] || grep -qzP '(?s)State:\tZ.*Threads:\t1\n' "/proc/$1/status"
}

# A pid may have been used again, so only those that still run in this folder are killed.
upgraded_kill() {
    local pid status=$?
    for pid in "${upgraded[@]}"; do
        [[ ! /proc/$pid/cwd -ef $folder ]] || kill -KILL "$pid" || true
    done
    return $status
}
trap 'upgraded_kill && clean_up || clean_up' EXIT

install() {
    mkdir -p "$1.bin"
    ln -sf "$(command -v "$2")" "$1.bin/colld"
}

# node_start NAME [SETTING=VALUE...]
node_start() {
    local settings=(key_file=key listen=127.0.0.1:0 "node_name=$1" "${@:2}")
    [[ -e $1.bin ]] || install "$1" colld
    printf '%s\n' "${settings[@]}" | tac | awk -F= '!seen[$1]++' >"$1.conf"
    : >"$1.log"
    "$folder/$1.bin/colld" --socket "$folder/$1.sock" --config "$1.conf" 2>>"$1.log" &
    daemon_pid[$1]=$!
    eventually grep -q "is ready" "$1.log"
    address[$1]=$(sed -n 's/.* is ready on .* and //p' "$1.log")
}

# upgrade NAME [PROGRAM]: $old is the pid of the process that retires.
upgrade() {
    install "$1" "${2:-colld}"
    # shellcheck disable=SC2034 # for the tests
    old=${daemon_pid[$1]}
    daemon_pid[$1]=$(ctl "$1" upgrade --json | jq .pid)
    upgraded+=("${daemon_pid[$1]}")
}

nodes_stop() {
    local name
    for name in "${!daemon_pid[@]}"; do
        kill "${daemon_pid[$name]}"
        eventually is_gone "${daemon_pid[$name]}"
        unset "daemon_pid[$name]"
    done
    ! grep -H Sanitizer -- *.log || fail "a sanitizer has found something"
}

# one JOB@HOST RANK SIZE DAEMON STEP...: starts a rank of $rank.
one() {
    COLLD_SOCKET=$folder/$4.sock COLL_JOB=$1 COLL_RANK=$2 COLL_SIZE=$3 COLL_TOKEN=test \
        "$rank" "${@:5}" >>"${1%@*}.out" 2>&1 &
    job_pids[${1%@*}]+=" $!"
}

# all JOB@HOST "DAEMON..." STEP...
all() {
    local daemons i
    read -ra daemons <<<"$2"
    for i in "${!daemons[@]}"; do
        one "$1" "$i" "${#daemons[@]}" "${daemons[i]}" "${@:3}"
    done
}

# has_run JOB COUNT: its ranks have said "running" so many times.
has_run() {
    (($(grep -c running "$1.out") >= $2))
}

# status_is DAEMON FILTER
status_is() {
    ctl "$1" status --json >status.out && jq -e "$2" status.out
}

# served DAEMON NAME PID: by that process, which has retired, or by the current one for null.
served() {
    eventually status_is "$1" "[.communicators[] | select(.name == \"$2\") | .retired_pid] == [$3]"
}
