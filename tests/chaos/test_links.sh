#!/usr/bin/env bash
# Jobs whose data has two rails, on which bits flip, connections are reset, and cables fail or slow down.
# shellcheck source=tests/chaos/nodes.sh
source "$(dirname "$0")/nodes.sh"

for number in 0 1 2; do
    node=$(tr 012 abc <<<$number)
    for rail in rail0 rail1; do
        ip link add "$node-$rail" up type veth peer name $rail address 02:00:00:00:00:0$number netns "${holder[$node]}"
        # A brief fault should cost little time. Older kernels lack the second setting.
        on "$node" sysctl -qe net.ipv4.neigh.$rail.retrans_time_ms=20 net.ipv4.tcp_rto_min_us=10000
        on "$node" ip address add "10.2.${rail#rail}.$((number + 1))/24" dev $rail
        on "$node" ip link set $rail up
    done
done

export COLLD_CHAOS_ONLY=${COLLD_CHAOS_ONLY:-links} COLLD_CHAOS_FAULTS=${COLLD_CHAOS_FAULTS:-1}
test-chaos "${nodes[@]}"
