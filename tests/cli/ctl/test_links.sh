#!/usr/bin/env bash
# colld-ctl on nodes with networks and clocks of their own.
here=$(realpath "$(dirname "$0")")
# shellcheck source=tests/daemon/cluster/nodes.sh
source "$here/../../daemon/cluster/nodes.sh"
# shellcheck source=tests/cli/ctl/common.sh
source "$here/common.sh"

whole_calls='[.traceEvents[] | select(.name == "allreduce" and .ts > 0)] | group_by(.args.number) |
    map(select(length == 3))'

# Each of these looks at a short time, in which a busy machine may finish no call.
trace_has_whole_calls() {
    ctl c trace trace.json --time 300ms --communicator train >trace.out &&
        is trace.json "$whole_calls | length > 0"
}

doctor_blames_link() {
    says a 'the link to node c, with rank 2 of "train", is slow' doctor --watch 500ms &&
        holds ctl.out 'no rank of "train" is late' "the link to node b carries"
}

coordinator=10.1.0.1
switch_create first
number=0
for node in a b c; do
    node_create $node
    plug $node eth0 first 10.1.0.$((++number))
done
if unshare --time --monotonic 1000 true 2>/dev/null; then
    unshare --time --monotonic 1000 sh -c "touch clock.made; exec sleep infinity" &
    enter[b]+=" --time=/proc/$!/ns/time_for_children"
    eventually test -e clock.made
else
    echo "skipped: a clock that is 1000 s ahead, which needs time namespaces"
fi
for node in a b c; do
    daemon_start $node listen=auto
done

scenario "in a trace, no rank ends a collective before another has started it"
training_start "a b c" 1 1 slow
eventually trace_has_whole_calls
holds trace.out "from 3 nodes, whose clocks are aligned"
is trace.json "(2 * .otherData.clock_error_us) as \$error | $whole_calls |
    all((map(.ts) | max) <= (map(.ts + .dur) | min) + \$error)"
training_finish

scenario "a slow link is told from a slow rank"
tc qdisc add dev c-eth0 root tbf rate 40mbit burst 32k latency 20ms || skip "this needs tc with tbf"
training_start "a b c" 100000
eventually doctor_blames_link
! grep -qE "always last|node b, with" ctl.out || fail "a rank or the wrong link was blamed"
training_finish

daemons_stop
