#!/usr/bin/env bash
# Ranks' net queues and pools, through private daemons. Usage: test_ranks.sh BUILD-DIRECTORY
set -euo pipefail
build=$(realpath "${1:?usage: test_ranks.sh BUILD-DIRECTORY}")
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT

# expect RANKS ARGUMENT PATTERN [OPTION...]: every rank succeeds, and prints a line that matches.
expect() {
    local output
    if ! output=$(timeout 60 "$build/bin/colld-run" -n "$1" --nodes 2 "${@:4}" -- \
        "$build/bin/test-net-rank" "$2" 2>&1) || [[ $(grep -cE "$3" <<<"$output") != "$1" ]]; then
        echo "expected $3, but: $output" && false
    fi
}

trusted=(--set trusted_interfaces=lo)
expect 4 leave 'COLL_OK' --set tcp_streams=3
expect 4 leave 'COLL_OK' --set tcp_streams=3 "${trusted[@]}"
calls='rank 0 \(node .*\) called allgather with 7 uint8; rank 1 \(node .*\) called allgather with 8 uint8$'
expect 2 mismatch "COLL_ERR_MISMATCH: allgather #2 on .*: $calls"

# The processor faults on a simulated GPU's addresses, and only the strict provider can follow them.
unset CUDA_VISIBLE_DEVICES
export LD_LIBRARY_PATH=$build/simulated SIMULATED_MACHINE=$folder SIMULATED_GPUS=1
expect 2 gpu 'staged: node .: the provider offers no FI_HMEM' "${trusted[@]}"
LD_LIBRARY_PATH+=:$build/strict
expect 2 gpu 'direct$' "${trusted[@]}"
expect 2 gpu 'staged: node .: .trusted_interfaces. does not list'
expect 2 gpu 'staged: node .: .gpu_transfers. is staged' "${trusted[@]}" --set gpu_transfers=staged
