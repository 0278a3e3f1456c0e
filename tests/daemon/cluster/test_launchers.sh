#!/usr/bin/env bash
# One job over two nodes under each launcher that is on PATH: mpirun, torchrun.
if ! command -v mpirun >/dev/null && ! command -v torchrun >/dev/null; then
    echo "skipped: neither mpirun nor torchrun is installed"
    exit 77
fi
# shellcheck source=tests/daemon/cluster/nodes.sh
source "$(dirname "$0")/nodes.sh"

printf '127.0.0.1 localhost\n10.1.0.1 alpha\n10.1.0.2 beta\n' >hosts
mount --bind hosts /etc/hosts
switch_create switch
number=1
for node in alpha beta; do
    node_create $node
    plug $node eth0 switch 10.1.0.$((number++))
    daemon_start $node listen=auto
done

rank_script_write
# mpirun takes this for ssh.
cat >remote <<END
#!/bin/sh
while [ "\${1#-}" != "\$1" ]; do shift; done
[ "\$1" = alpha ] && enter="${enter[alpha]}" || enter="${enter[beta]}"
shift
exec \$enter sh -c "\$*"
END
chmod +x remote

launch() {
    on "$1" timeout 60 "${@:2}" "$folder/rank" >>launch.out 2>&1 </dev/null
}

all_were_right() {
    holds launch.out "rank "{0,1,2}" of 3 is right"
    rm launch.out
}

both_wait() {
    (($(ctl alpha status --json | jq '.joining | length') == 2))
}

if ! command -v mpirun >/dev/null; then
    echo "skipped: mpirun is not installed"
elif [[ $(on alpha mpirun --version) == *"Open MPI"* ]]; then
    scenario "Open MPI's mpirun"
    launch alpha mpirun --allow-run-as-root --mca plm_rsh_agent "$folder/remote" --bind-to none \
        --host alpha:2,beta:1
    all_were_right
else
    scenario "MPICH's mpirun"
    launch alpha mpirun -launcher ssh -launcher-exec "$folder/remote" -hosts alpha:2,beta:1 -n 3
    all_were_right

    scenario "two of its jobs, each with only one rank so far, do not meet"
    for early in 0 1; do
        # shellcheck disable=SC2016 # the rank's shell expands these
        launch alpha mpirun -n 2 sh -c \
            'until [ "$PMI_RANK" = $0 ] || [ -e go ]; do sleep 0.05; done; PMI_FD= "$1"; exit' $early &
        job_pids[apart]+=" $!"
    done
    eventually both_wait
    touch go
    # shellcheck disable=SC2086 # a list
    wait ${job_pids[apart]}
    (($(grep -c "of 2 is right" launch.out) == 4)) || fail "not all ranks finished"
    rm launch.out
fi

if command -v torchrun >/dev/null; then
    scenario torchrun
    torchrun=(torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint alpha --no-python)
    launch alpha "${torchrun[@]}" --nproc-per-node 2 &
    launch beta "${torchrun[@]}" --nproc-per-node 1
    wait $!
    all_were_right
else
    echo "skipped: torchrun is not installed"
fi
daemons_stop
