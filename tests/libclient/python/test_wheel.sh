#!/usr/bin/env bash
# test_wheel.sh PYTHON SITE: the wheel, installed in SITE, is all that a machine needs. A mount
# namespace hides the node's daemon, if it has one, and the libraries that the wheel must bring.
set -euo pipefail
python=$1 site=$2
if [[ -z ${IN_NAMESPACE:-} ]]; then
    if ! unshare --map-root-user --mount true; then
        echo "skipped: it needs a mount namespace"
        exit
    fi
    IN_NAMESPACE=1 exec unshare --map-root-user --mount "$0" "$@"
fi

fail() {
    echo "$*" >&2
    exit 1
}

mount -t tmpfs none /run
for library in $(PATH=$PATH:/sbin ldconfig -p |
    grep -oE '/\S+/lib(fabric|uv|hwloc|jansson|sodium|protobuf-c|systemd|atomic)\.so\.[0-9]+$'); do
    mount --bind /dev/null "$library"
done
export PATH=$site/bin:/usr/bin:/bin PYTHONPATH=$site TMPDIR=/run
unset COLLD_SOCKET LD_LIBRARY_PATH SLURM_JOB_ID PBS_JOBID LSB_JOBID

colld-run -n 2 --nodes 2 -- colld-bench allreduce --sizes 1M >/dev/null
echo "passed: the programs, over two daemons"

colld-run -n 1 --nccl -- "$python" -c 'import ctypes
assert ctypes.CDLL(None).ncclGetVersion(ctypes.byref(ctypes.c_int())) == 0'
echo "passed: the NCCL library"

refuses() {
    local said
    said=$(RANK=0 WORLD_SIZE=$1 LOCAL_WORLD_SIZE=1 \
        "$python" -c 'import colld; colld.create_id()' 2>&1 || true)
    [[ $said == *"$2"* ]] || fail "\"$said\" does not say \"$2\""
}
refuses 2 "systemctl start colld"
mkdir -m 777 /run/colld-0
refuses 1 "is not a folder of this user's alone"
rmdir /run/colld-0
echo "passed: no private daemon for two nodes, or in a folder that others can write to"

cat >/run/job.py <<'END'
import subprocess, torch, torch.distributed as dist
dist.init_process_group("colld")
dist.all_reduce(count := torch.ones(1))
assert count == 2
assert "default_pg" in subprocess.check_output(["colld-ctl", "status"], text=True)
dist.barrier()
dist.destroy_process_group()
END
"$python" -m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d \
    --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 /run/job.py
for ((tries = 0; tries < 600; tries++)); do
    compgen -G '/run/colld-0/*.sock' >/dev/null || break
    sleep 0.1
done
grep -q exit_when_idle /run/colld-0/*.log || fail "the private daemon has not ended by itself"
echo "passed: plain torchrun starts a private daemon, which ends when idle"
