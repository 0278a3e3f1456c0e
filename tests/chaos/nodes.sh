# shellcheck shell=bash
# Three nodes on one switch, as cluster.c expects them. `nodes` holds a pid on each.
# shellcheck source=tests/daemon/cluster/nodes.sh
source "$(dirname "${BASH_SOURCE[0]}")/../daemon/cluster/nodes.sh"

switch_create switch
ip link set lo up
nodes=()
for node in a b c; do
    node_create $node
    nodes+=("${holder[$node]}")
    plug $node eth0 switch "10.1.0.${#nodes[@]}"
done
