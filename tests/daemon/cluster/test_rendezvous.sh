#!/usr/bin/env bash
# Jobs across daemons on loopback: how they meet, and how they end when a daemon is lost.
# shellcheck source=tests/daemon/cluster/common.sh
source "$(dirname "$0")/common.sh"

for name in a b e f g; do
    daemon_start $name
done
daemon_start c large_reduce=1 # It and the others meet only if all follow their coordinator's tuning.
daemon_start d advertise=localhost
daemon_start h connect_timeout=100ms peer_timeout=1500ms
port=${address[a]##*:}

scenario "8, 5, 3 and 2 daemons, with uneven and interleaved ranks"
job_run "eight@${address[a]}" "h a a b c c c d e f g a"
job_run "five@${address[c]}" "a b b b c d e e"
job_run "three@${address[g]}" "a b a c a" # The coordinator has no rank.
job_run "two@${address[a]}" "b a a a"

scenario "ranks that call the coordinator by different names"
rank_start "names@localhost:$port" 0 3 b
rank_start "names@127.0.0.1:$port" 1 3 b
rank_start "names@localhost:$port" 2 3 a
job_succeeds names

scenario "an id that a rank makes"
job_run id "d e e f" id id.bytes
holds id.bytes "@localhost:${address[d]##*:}"

scenario "daemons without a key say that they form no cluster"
daemon_start lone key_file=none listen=auto
daemon_start stray key_file=none listen=auto connect_timeout=100ms
COLL_TIMEOUT_MS=100 rank_start maker 0 2 lone id lone.bytes
job_ends maker COLL_ERR_TIMEOUT "must be on this node, whose colld does not listen"
rank_start taker 1 2 stray id lone.bytes
job_ends taker COLL_ERR_NETWORK "do not form a cluster: .* on node lone .* on node stray .*keygen"
job_run near "lone lone" id near.bytes
rank_start waiter 0 2 lone id waiter.bytes
doctor_explains() {
    ctl lone doctor | grep "waits for rank 1 of 2.* must be on this node, whose colld does not listen"
}
eventually doctor_explains
rank_start waiter 1 2 lone id waiter.bytes
job_succeeds waiter
join_fails stray "${address[a]}" COLL_ERR_NETWORK "key"

scenario "the topology and ping"
ctl b topology >topology.out
holds topology.out "^Node b: provider tcp" "^  a +coordinator +${address[a]}$" "^  lo +127"
ctl b topology --dot >topology.out
holds topology.out "label=\"a\\\\n${address[a]}\""
loop_start "wide@${address[a]}" "a b e"
ctl b topology >topology.out
holds topology.out "^  e +partner +127.0.0.1$"
loop_finish wide
ctl b ping "localhost:$port" >ping.out
holds ping.out "^Node a at" "measure +ok" " up " "[0-9] us round trip, [0-9.]+ GB/s"
ctl b ping "localhost:$port" --json >ping.json
is ping.json '[.paths[] | select(.state == "up") | .sealed] | length > 0 and all'
ctl a ping "${address[a]}" >ping.out
holds ping.out "this daemon"

scenario "a provider that is not there"
daemon_start odd provider=none-such
join_fails odd "${address[a]}" COLL_ERR_NETWORK "node odd cannot open its network: .*none-such"
ping_fails a "${address[odd]}" open "node odd cannot open its network"

scenario "two providers"
daemon_start other "provider=shm"
job_start "unlike@${address[a]}" "a b other"
job_ends unlike COLL_ERR_NETWORK 'node other (uses .*)?"shm"' 'node [ab] (uses .*)?"tcp"'

scenario "a connectionless provider"
for name in second third; do
    daemon_start $name "provider=shm"
done
job_run "alike@${address[other]}" "other second third second"

scenario "ofi_rxm, which would take strangers' calls, is left out"
daemon_start layered "provider=tcp;ofi_rxm"
job_run "plain@${address[a]}" "a layered"

scenario "no coordinator"
daemon_stop g
join_fails h "${address[g]}" COLL_ERR_NETWORK "coordinator at ${address[g]}: connection refused"
COLL_TIMEOUT_MS=100 join_fails b "${address[g]}" COLL_ERR_TIMEOUT "${address[g]}: connection refused"
ping_fails b "${address[g]}" connect "connection refused"

scenario "ranks that come before the coordinator, last one first"
rank_start "early@${address[g]}" 1 2 b
eventually shows b "^  early"
rank_start "early@${address[g]}" 0 2 a
eventually shows a "^  early"
daemon_start g "listen=${address[g]}"
job_succeeds early

scenario "a stopped daemon fails its jobs, as a node and as the coordinator, and no others"
loop_start "bystander@${address[h]}" "a h"
loop_start "node@${address[h]}" "b h f"
loop_start "coordinator@${address[f]}" "h f"
freeze "${daemon_pid[f]}"
eventually grep -q "coordinating daemon on node f .*stopped answering" coordinator.out
eventually grep -q COLL_ERR node.out
kill -CONT "${daemon_pid[f]}"
job_ends coordinator COLL_ERR_PEER_LOST
job_ends node COLL_ERR_PEER_LOST
holds last "node f, with rank 2: it has stopped answering"

scenario "it serves again once it continues"
job_run "again@${address[h]}" "b h f"

scenario "a killed daemon, and its successor"
loop_start "killed@${address[a]}" "a e"
kill -KILL "${daemon_pid[e]}"
wait "${daemon_pid[e]}" 2>/dev/null || true
job_ends killed "COLL_ERR_(PEER_LOST.*node e, with rank 1|DAEMON)"
daemon_start e "listen=${address[e]}"
job_run "successor@${address[e]}" "a e d"

loop_finish bystander

scenario "more signals do not cut short the stop of a daemon whose resolver has threads"
while kill "${daemon_pid[b]}" 2>/dev/null; do :; done
wait "${daemon_pid[b]}" || fail "daemon b exited with $?"
unset "daemon_pid[b]"

daemons_stop
