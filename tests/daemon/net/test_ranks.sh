#!/usr/bin/env bash
# Ranks' net queues and pools, through private daemons. Usage: test_ranks.sh BUILD-DIRECTORY
set -euo pipefail
bin=${1:?usage: test_ranks.sh BUILD-DIRECTORY}/bin

# expect RANKS ARGUMENT PATTERN: every rank prints a line that matches.
expect() {
    local output
    output=$(timeout 60 "$bin/colld-run" -n "$1" --nodes 2 -- "$bin/test-net-rank" "$2" 2>&1) || true
    [[ $(grep -cE "$3" <<<"$output") == "$1" ]] || { echo "$output" && false; }
}

expect 4 leave 'COLL_OK'
expect 2 mismatch 'COLL_ERR_MISMATCH: allgather #2 on .*: rank 0 \(node .*\) called allgather with 7 uint8; rank 1 \(node .*\) called allgather with 8 uint8$'
