# shellcheck shell=bash
# Adds to what the cluster tests share.
# shellcheck source=tests/daemon/cluster/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/../cluster/common.sh"

# pair_start JOB NAME "DAEMON DAEMON" CALLS: two ranks of rank.c, which join once JOB.go exists.
pair_start() {
    local daemon rank=0
    for daemon in $3; do
        COLLD_SOCKET=$daemon.sock COLL_JOB=$2 COLL_RANK=$rank COLL_SIZE=2 \
            test-service-rank "$4" "$1.go" >>"$1.out" 2>&1 &
        job_pids[$1]+=" $!"
        rank=1
    done
    eventually job_is_running "$1"
}

# exits STATUS COMMAND...: its output goes to command.out.
exits() {
    local status=0
    "${@:2}" >command.out 2>&1 || status=$?
    ((status == $1)) || fail "this exited with $status, not $1: ${*:2}"
}
