#!/usr/bin/env bash
# What the daemons log about a stall, and what other users can learn of it or do about it.
# shellcheck source=tests/daemon/cluster/common.sh
source "$(dirname "$0")/../daemon/cluster/common.sh"

daemon_start a
daemon_start b

scenario "a stall is logged before it times out, in both lanes and across nodes"
export COLL_TIMEOUT_MS=6000
loop_start direct "a a"
COLL_LANE=daemon loop_start relayed "a a"
loop_start "apart@${address[a]}" "a b"
rank_start lonely 0 2 a
jobs=(direct relayed apart)
for job in "${jobs[@]}"; do
    freeze "${job_pids[$job]##* }"
done
for job in "${jobs[@]}"; do
    eventually grep -E "on \"$job\" has stalled for .*rank 1 .* is stopped" a.log
done
for job in "${jobs[@]}"; do
    kill -CONT "${job_pids[$job]##* }"
done
eventually grep 'join "lonely" has stalled' a.log
rank_start lonely 1 2 a
job_succeeds lonely
loop_finish direct
loop_finish relayed
[[ $(grep -c "has stalled" a.log) == 4 ]] || fail "each stall should be logged once"

as_stranger() {
    setpriv --reuid 65534 --regid 65534 --clear-groups ./colld-ctl --socket a.sock "$@"
}

chmod 755 .
cp "$(command -v colld-ctl)" .
if as_stranger status &>/dev/null; then
    scenario "another user sees and aborts nothing"
    id=$(ctl a status | sed -n 's/.*"apart".* id //p')
    ctl a history >own.out
    holds own.out '"direct" ended' '"apart" running'
    as_stranger history >stranger.out
    as_stranger top --count 1 --interval 50ms >>stranger.out
    as_stranger trace - --time 50ms >>stranger.out
    if as_stranger doctor "$id" 2>/dev/null || as_stranger abort "$id" 2>/dev/null ||
        grep -E "direct|apart" stranger.out; then
        fail "another user reached the job"
    fi
else
    echo "skipped: the part about other users needs root"
fi
loop_finish apart
daemons_stop
