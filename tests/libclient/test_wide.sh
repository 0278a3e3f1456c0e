#!/usr/bin/env bash
# Memory follows the bytes in flight, and not the number of peers. Usage: test_wide.sh BUILD-DIRECTORY
set -euo pipefail
build=$(realpath "${1:?usage: test_wide.sh BUILD-DIRECTORY}")

# expect RANKS NODES MEMORY LEAST MOST: what the first node's pools take, in MiB.
expect() {
    local bytes
    bytes=$(timeout 100 "$build/bin/colld-run" -n "$1" --nodes "$2" -- "$build/bin/test-wide-job" "$3" \
        "$build/bin/colld-ctl" metrics | awk '$1 == "colld_pool_bytes" { print $2 }')
    echo "$1 ranks in $3 memory on $2 nodes: $bytes bytes of pools"
    ((${bytes:?} >= $4 << 20 && bytes <= $5 << 20))
}

expect 64 2 host 1 8
COLL_LANE=daemon expect 64 2 host 0 8
unset CUDA_VISIBLE_DEVICES
export LD_LIBRARY_PATH=$build/simulated SIMULATED_GPUS=7 SIMULATED_BLOCK_THREADS=1
expect 8 4 gpu 1 24
# Each rank has more peers on other nodes than one launch serves. Simulating that is slow.
if [[ ${COLLD_THOROUGH:-} ]]; then
    expect 42 6 gpu 1 80
else
    echo "skipped: 42 ranks on GPUs, which need COLLD_THOROUGH=1"
fi
