#!/usr/bin/env bash
# Which ranks go on after a shrink, when connections end and daemons restart. a coordinates.
# shellcheck source=tests/daemon/cluster/common.sh
source "$(dirname "$0")/common.sh"

declare -A rank_pid=()

# A refused shrink waits for twice this time. Other scenarios can afford more.
peer_timeout=500ms

node_start() {
    daemon_start "$1" "peer_timeout=$peer_timeout" "listen=${address[$1]-127.0.0.1:0}"
}

node_kill() {
    kill -KILL "${daemon_pid[$1]}"
    wait "${daemon_pid[$1]}" 2>/dev/null || true
}

# Each scenario gets new daemons, since two ways to one coordinator would be merged.
cluster_renew() {
    local node
    kill -KILL "${rank_pid[@]}" 2>/dev/null || true
    ((${#rank_pid[@]} == 0)) || wait "${rank_pid[@]}" 2>/dev/null || true
    rank_pid=()
    daemons_stop
    rm -f ./*.out
    for node in "$@"; do
        node_start "$node"
    done
}

# survivor_start RANK SIZE DAEMON COORDINATOR [FIRST_STEP]
survivor_start() {
    COLLD_SOCKET=$folder/$3.sock test-cluster-survivor "job@$4" "$1" "$2" "${@:5}" >"$1.out" &
    rank_pid[$1]=$!
}

last_said() {
    tail -n 1 "$1.out" | grep -qE -- "$2"
}

# all_say PATTERN RANK...
all_say() {
    local rank
    for rank in "${@:2}"; do
        eventually last_said "$rank" "$1"
    done
}

# all_are_refused SIZE RANK...: they never get beyond their first communicator.
all_are_refused() {
    local rank
    for rank in "${@:2}"; do
        eventually awk 'END { exit NR < 2 }' "$rank.out"
        [[ $(<"$rank.out") == "size $1"$'\n'COLL_ERR_NO_QUORUM* ]] || fail "rank $rank went on"
    done
}

scenario "a control connection ends, and both daemons live"
cluster_renew a b
relay_start none
survivor_start 0 3 b "$relayed"
survivor_start 1 3 a "${address[a]}"
survivor_start 2 3 a "${address[a]}"
all_say "size 3" 0 1 2
kill "$relay"
all_say "size 2" 1 2
all_are_refused 3 0

scenario "a killed daemon's ranks count as alive, if no daemon takes its place"
cluster_renew a b
survivor_start 0 2 b "${address[a]}"
survivor_start 1 2 a "${address[a]}"
all_say "size 2" 0 1
node_kill b
all_are_refused 2 1
holds 1.out "1 of the 2 ranks .* start it again"

scenario "a daemon with its address alone is no successor"
node_start b
cluster_renew a b
survivor_start 0 2 b "${address[a]}"
survivor_start 1 2 a "${address[a]}"
all_say "size 2" 0 1
node_kill b
unset "daemon_pid[b]"
address[other]=${address[b]}
node_start other
all_are_refused 2 1

# lost_and_restarted DAEMON SURVIVING_DAEMON COMMAND
lost_and_restarted() {
    local peer_timeout=5s
    cluster_renew a b
    survivor_start 0 3 "$1" "${address[a]}"
    survivor_start 1 3 "$1" "${address[a]}"
    survivor_start 2 3 "$2" "${address[a]}"
    all_say "size 3" 0 1 2
    freeze "${rank_pid[2]}" # However long the restarts take, the shrink comes after them.
    "$3" "$1"
    node_start "$1"
    "$3" "$1"
    node_start "$1"
    kill -CONT "${rank_pid[2]}"
    all_say "size 1" 2
}

scenario "a successor vouches for a node that was killed, and for a coordinator that was stopped"
lost_and_restarted b a node_kill
lost_and_restarted a b daemon_stop

scenario "it does not vouch for ranks that had joined another side"
cluster_renew a b c
relay_start none
survivor_start 0 3 c "$relayed"
survivor_start 1 3 a "${address[a]}"
survivor_start 2 3 b "${address[a]}" keep
all_say "size 3" 0 1 2
freeze "${rank_pid[0]}"
kill "$relay"
all_say "size 2" 1 2
freeze "${rank_pid[1]}" # Its shrink would wait only a second for the restart.
node_kill b
node_start b
kill -CONT "${rank_pid[1]}"
all_say "size 1" 1
kill -CONT "${rank_pid[0]}"
all_are_refused 3 0

scenario "a rank that misses the start of a shrink makes no majority with those left out"
peer_timeout=5s cluster_renew a b
relay_start second-start
survivor_start 0 5 a "${address[a]}" shrink=2
survivor_start 1 5 a "${address[a]}" shrink=0
survivor_start 2 5 b "$relayed" shrink=0
survivor_start 3 5 b "$relayed"
survivor_start 4 5 b "$relayed"
all_say "size 2" 0 1
all_are_refused 5 2 3 4

# The pauses only make the race likely: a has told all to start, and b has not heard it yet.
scenario "a rank dies as its communicator starts, and all nodes start or none does"
peer_timeout=10s cluster_renew a b c
survivor_start 3 4 c "${address[a]}"
survivor_start 0 4 a "${address[a]}"
survivor_start 1 4 b "${address[a]}"
join_lacks_one() {
    ctl c doctor --watch 100ms | grep "waits for rank 2 of 4"
}
eventually join_lacks_one
freeze "${daemon_pid[c]}"
survivor_start 2 4 b "${address[a]}"
sleep 0.3
freeze "${daemon_pid[a]}"
kill -CONT "${daemon_pid[c]}"
sleep 0.1
kill -KILL "${rank_pid[2]}"
wait "${rank_pid[2]}" 2>/dev/null || true
sleep 0.1
kill -CONT "${daemon_pid[a]}"
all_say "^(size 3|COLL_ERR)" 0 1 3
[[ $(tail -qn 1 {0,1,3}.out | cut -d ' ' -f 1 | uniq | wc -l) == 1 ]] || fail "only some started"

scenario "ranks that miss the start of a grow count its spares"
cluster_renew a b
relay_start second-start
survivor_start 0 3 a "${address[a]}" grow=2
survivor_start 1 3 b "$relayed" grow=2
survivor_start 2 3 b "$relayed" grow=2
survivor_start 3 0 a "${address[a]}" spare
survivor_start 4 0 a "${address[a]}" spare
all_are_refused 3 1 2
all_say "size 3" 0 3 4

cluster_renew
