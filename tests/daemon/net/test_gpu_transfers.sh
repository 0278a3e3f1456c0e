#!/usr/bin/env bash
# Runs collectives on simulated GPUs between daemons whose provider takes GPU memory. The processor
# faults on such addresses, and colld-bench checks every result. Usage: gpu-transfers BUILD-DIRECTORY
set -euo pipefail
build=$(realpath "${1:?usage: gpu-transfers BUILD-DIRECTORY}")
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
export COLLD_TEST_BUILD=$build COLLD_TEST_WITNESS=$folder/witness
export LD_LIBRARY_PATH=$build/simulated:$build/lib SIMULATED_MACHINE=$folder SIMULATED_GPUS=2

# colld-run starts the colld that lies beside it. With $STAGING_NODE, that node stages.
cp "$build/bin/colld-run" "$folder"
cat >"$folder/colld" <<'END'
#!/usr/bin/env bash
[[ $* == *node_name=${STAGING_NODE:-none}* ]] || set -- "$@" --set=gpu_transfers=direct
LD_LIBRARY_PATH=$COLLD_TEST_BUILD/strict:$LD_LIBRARY_PATH exec "$COLLD_TEST_BUILD/bin/colld" "$@"
END
chmod +x "$folder/colld"

# expect direct|staged RANKS NODES COLLECTIVE SIZES [OPTION...]
expect() {
    local seen=staged
    echo "== $*"
    rm -f "$COLLD_TEST_WITNESS"
    timeout 60 "$folder/colld-run" -n "$2" --nodes "$3" -- \
        "$build/bin/colld-bench" "$4" --sizes "$5" --iterations 10 --memory gpu "${@:6}"
    [[ ! -e $COLLD_TEST_WITNESS ]] || seen=direct
    [[ $seen == "$1" ]] || { echo "the transfers were $seen" && false; }
}

# The sizes lie on both sides of where transfers stop being eager, and beyond one round.
expect direct 3 3 allreduce 8,49152,52000,98304,1200000 --in-place
STAGING_NODE=1 expect direct 2 2 reduce-scatter 32768,32776,1200000
expect direct 4 2 allgather 65536,65552,1200000
expect staged 2 2 alltoallv 8,1200000
