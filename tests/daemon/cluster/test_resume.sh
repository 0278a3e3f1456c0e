#!/usr/bin/env bash
# Control connections outlive their sockets, but not their daemons. a coordinates.
# shellcheck source=tests/daemon/cluster/nodes.sh
source "$(dirname "$0")/nodes.sh"

ip link set lo up

scenario "no message is lost or repeated, wherever a connection is cut"
daemon_start a
daemon_start b
relay_start chop
rank_start "chopped@$relayed" 0 3 b form 100
rank_start "chopped@${address[a]}" 1 3 a form 100
rank_start "chopped@$relayed" 2 3 b form 100
job_succeeds chopped
(($(grep -c "resumed the connection with node a" b.log) > 20)) || fail "too few cuts"
kill "$relay" # It would end by itself if b called while a is gone.
daemons_stop

scenario "a flipped bit in a length makes the coordinator wait, while the node still hears it"
daemon_start a peer_timeout=2s
daemon_start b
relay_start lengthen
rank_start "flipped@$relayed" 0 2 b
rank_start "flipped@${address[a]}" 1 2 a
job_succeeds flipped
holds b.log "resumed the connection with node a"
if grep -q "dropped node" a.log; then
    fail "a gave b up"
fi
kill "$relay"
daemons_stop

switch_create switch
switch_create nowhere
number=1
for node in a b c; do
    node_create $node
    plug $node dead0 nowhere "10.9.$number.1"
    plug $node eth0 switch 10.1.0.$((number++))
done

scenario "an outage that is shorter than peer_timeout, of a node and of the coordinator"
for node in a b c; do
    daemon_start $node listen=auto peer_timeout=3s
done
loop_start outage@10.1.0.1 "a b c"
for node in b a; do
    ip link set $node-eth0 nomaster
    sleep 2.5
    ip link set $node-eth0 master switch
    job_run "after@10.1.0.1" "a b c"
done
loop_finish outage
ctl c metrics >metrics.out
holds metrics.out '^colld_path_faults_total.*interface="eth0".*peer="10.1.0.[12]".* [1-9]'
daemons_stop

# killed_is_noticed VICTIM OTHER [SETTING]: the job is idle, so no data link shows it.
killed_is_noticed() {
    rm -f a.out b.out
    daemon_start a listen=auto peer_timeout=1h
    daemon_start b listen=auto peer_timeout=1h "${@:3}"
    COLLD_SOCKET=$folder/$2.sock test-cluster-survivor idle@10.1.0.1 0 2 >"$2.out" &
    local survivor=$!
    COLLD_SOCKET=$folder/$1.sock test-cluster-survivor idle@10.1.0.1 1 2 >"$1.out" &
    eventually grep -q "size 2" "$2.out"
    kill -KILL "${daemon_pid[$1]}"
    wait "${daemon_pid[$1]}" 2>/dev/null || true
    unset "daemon_pid[$1]"
    eventually grep -q "size 1" "$2.out"
    kill "$survivor"
    daemons_stop
}

scenario "nobody waits for a killed coordinator, a killed node, or one that did not listen"
killed_is_noticed a b
killed_is_noticed b a
killed_is_noticed b a listen=none

scenario "a control connection moves to another NIC"
switch_create second
plug a eth1 second 10.2.0.1
plug b eth1 second 10.2.0.2
daemon_start a listen=auto peer_timeout=3s interfaces=eth1 trusted_interfaces=eth1
daemon_start b listen=auto peer_timeout=3s interfaces=eth1
loop_start detour@10.1.0.1 "a b"
ip link set a-eth0 nomaster
eventually grep -qE "resumed the connection|dropped node" a.log
holds a.log "resumed the connection with node b .10.2.0.2"
job_run after@10.1.0.1 "a b"

scenario "a path that only one end trusts is pointed out there"
ctl a topology >topology.out
holds topology.out "the path from eth1 to 10.2.0.2 is sealed, since its other end"
loop_finish detour
daemons_stop
