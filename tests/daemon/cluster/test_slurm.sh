#!/usr/bin/env bash
# Jobs over two nodes under a private Slurm, whose configuration and state are in the test's folder.
PATH=$PATH:/usr/sbin
for program in munged slurmctld slurmd srun; do
    if ! command -v $program >/dev/null; then
        echo "skipped: Slurm is not installed; this needs munge, slurmctld, slurmd and slurm-client"
        exit 77
    fi
done
# shellcheck source=tests/daemon/cluster/nodes.sh
source "$(dirname "$0")/nodes.sh"
unset "${!SLURM@}" "${!SRUN_@}"

printf '127.0.0.1 localhost\n10.1.0.1 gpu09\n10.1.0.2 gpu10\n' >hosts
mount --bind hosts /etc/hosts
switch_create switch
number=1
for node in gpu09 gpu10; do
    node_create $node
    plug $node eth0 switch 10.1.0.$((number++))
    daemon_start $node listen=auto
done

export SLURM_CONF=$folder/slurm.conf
cat >slurm.conf <<END
ClusterName=test
SlurmctldHost=gpu09
SlurmUser=root
AuthInfo=socket=$folder/munge.sock
StateSaveLocation=$folder/state
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdSpoolDir=$folder/%n.spool
SlurmdPidFile=$folder/%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
NodeName=gpu[09-10] CPUs=4
PartitionName=all Nodes=ALL Default=YES
END
echo CgroupPlugin=cgroup/v1 >cgroup.conf # which, unlike v2, asks nothing of systemd
(umask 077 && head -c 128 /dev/urandom >munge.key)
munged --foreground --force --socket munge.sock --key-file munge.key --pid-file munge.pid \
    --seed-file munge.seed 2>munge.log &
eventually test -S munge.sock
preload=(env "LD_PRELOAD=${PATH%%:*}/test-cluster-groups.so")
${enter[gpu09]} "${preload[@]}" slurmctld -D >slurmctld.log 2>&1 &
eventually on gpu09 sinfo
for node in gpu09 gpu10; do
    ${enter[$node]} "${preload[@]}" slurmd -D >$node-slurmd.log 2>&1 &
done

both_are_idle() {
    [[ $(on gpu09 sinfo --noheader --format '%D %t') == "2 idle" ]]
}
eventually both_are_idle

rank_script_write

launch() {
    on gpu10 timeout 60 "$@" >launch.out 2>&1 </dev/null
}

scenario "srun, with uneven ranks"
launch srun --nodes 2 --ntasks 3 "$folder/rank"
holds launch.out "rank "{0,1,2}" of 3 is right"

scenario "two steps of one job at once, and one that leaves out the job's first node"
cat >steps <<END
srun --overlap --ntasks 2 $folder/rank &
srun --overlap --ntasks 4 $folder/rank &
srun --overlap --nodes 1 --nodelist gpu10 --ntasks 3 $folder/rank
wait
END
launch salloc --nodes 2 --ntasks 8 sh steps
holds launch.out "rank "{0,1}" of 2 is right" "rank "{0,1,2,3}" of 4 is right" \
    "rank "{0,1,2}" of 3 is right"
daemons_stop
