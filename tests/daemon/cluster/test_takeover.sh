#!/usr/bin/env bash
# A job outlives a coordinator that has none of its ranks. g coordinates.
# shellcheck source=tests/daemon/cluster/common.sh
source "$(dirname "$0")/common.sh"

node_start() {
    daemon_start "$1" peer_timeout=1s "${@:2}"
}

node_kill() {
    kill -KILL "${daemon_pid[$1]}"
    wait "${daemon_pid[$1]}" 2>/dev/null || true
    unset "daemon_pid[$1]"
}

survivor_start() {
    COLLD_SOCKET=$folder/$2.sock test-cluster-survivor "idle@${address[g]}" "$1" 3 >"$1.out" &
}

for node in g a b; do
    node_start $node
done
node_start deaf listen=none
node_start mute listen=none

loop_start "plain@${address[g]}" "a b a"
loop_start "mixed@${address[g]}" "deaf b"
loop_start "lone@${address[g]}" "deaf deaf"
loop_start "unheard@${address[g]}" "deaf mute"
survivor_start 0 b
survivor_start 1 b
survivor_start 2 a
victim=$!
for rank in 0 1 2; do
    eventually grep -q "size 3" $rank.out
done

scenario "the death of a node's only rank, which the stopped coordinator has not passed on"
freeze "${daemon_pid[g]}"
kill -KILL $victim
eventually grep -q "size 2" 0.out
eventually grep -q "size 2" 1.out
holds b.log '"idle": rank 2 .* was killed'

scenario "a job of several nodes needs one that listens"
job_ends unheard COLL_ERR_PEER_LOST "coordinating daemon on node g .*stopped answering"

scenario "the others go on, also when it wakes"
eventually grep -q 'taking over "plain"' a.log
eventually grep -q 'taking over "mixed"' b.log
eventually grep -q 'taking over "lone"' deaf.log
kill -CONT "${daemon_pid[g]}"
job_run "again@${address[g]}" "a b"
loop_finish plain
loop_finish mixed
loop_finish lone

scenario "a node that is lost with the coordinator is missed, whether or not it was to take over"
rm -f 0.out 1.out 2.out
node_start c
survivor_start 0 a
survivor_start 1 c
survivor_start 2 a
loop_start "last@${address[g]}" "c b"
eventually grep -q "size 3" 0.out
freeze "${daemon_pid[g]}" "${daemon_pid[c]}"
node_kill g
eventually grep -q "size 2" 0.out
holds a.log "the node with rank 1 has not come to node a"
eventually grep -q "cannot reach node c, with rank 0" last.out
node_kill c
daemons_stop
