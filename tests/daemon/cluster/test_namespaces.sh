#!/usr/bin/env bash
# Nodes with networks of their own, as an administrator sets them up: one key and no settings.
#
#     a  eth0 10.1.0.1 fd00::1 --+-- eth0 10.1.0.2 fd00::2  b      c has 10.1.0.3 and fd00::3,
#        eth1 10.2.0.1 ----------|-- eth1 10.2.0.2                 d and e only fd00::4 and 5
#        dead0 10.9.0.1        switch     dead0 10.9.0.2           (what dead0 sends is lost)
#
# a and c also have a docker0 that leads nowhere, with the same address on both.

# shellcheck source=tests/daemon/cluster/nodes.sh
source "$(dirname "$0")/nodes.sh"

sent_by() {
    on "$1" cat "/sys/class/net/$2/statistics/tx_bytes"
}

# A ping may be over before the second link is up.
pings_on_both_links() {
    ctl a ping 10.1.0.2 >ping.out && holds ping.out "eth0 +10.1.0.2.* up " "eth1 +10.2.0.2.* up " &&
        (($(sent_by a eth0) > 100000 && $(sent_by a eth1) > 100000))
}

for switch in first second nowhere-{a,b,c}; do
    switch_create "$switch"
done
printf '127.0.0.1 localhost\n10.1.0.1 alpha\n10.1.0.2 beta gpu07-ib\n' >hosts
mount --bind hosts /etc/hosts
for node in a b c d e; do
    node_create $node
done
# As on Debian, a node's own name leads to loopback.
printf '127.0.0.1 localhost\n127.0.1.1 alpha\n10.1.0.2 gpu07-ib\n' >own-hosts
on a mount --bind own-hosts /etc/hosts
plug a dead0 nowhere-a 10.9.0.1
plug b dead0 nowhere-b 10.9.0.2
plug a docker0 nowhere-a 172.17.0.1
plug c docker0 nowhere-c 172.17.0.1
plug a eth0 first 10.1.0.1 fd00::1
plug b eth0 first 10.1.0.2 fd00::2
plug c eth0 first 10.1.0.3 fd00::3
plug d eth0 first fd00::4
plug e eth0 first fd00::5
plug a eth1 second 10.2.0.1
plug b eth1 second 10.2.0.2
daemon_start a listen=auto peer_timeout=1500ms
daemon_start b listen=auto
daemon_start c listen=auto peer_timeout=1500ms
daemon_start d listen=auto
daemon_start e listen=auto

scenario "a host name and the default port, past a dead-end interface"
job_run first@alpha "a b c b"
ctl a topology | sed -n '/^Open for data/,$p' >topology.out
holds topology.out "dead0 +10.9.0.1" "^  b +node +10.1.0.2:"

scenario "two links share the data"
eventually pings_on_both_links
if grep -E "fd00::2 .* [KMG]iB" ping.out; then
    fail "eth0 was used in both families"
fi

scenario "the variables that srun sets"
rank=0
for node in b a c; do
    COLLD_SOCKET=$node.sock SLURM_JOB_ID=12 SLURM_STEP_ID=0 SLURM_PROCID=$rank \
        SLURM_STEP_NUM_TASKS=3 SLURM_STEP_NUM_NODES=3 SLURM_STEP_NODELIST='gpu[07-08]-ib,cpu3' \
        test-cluster-rank >>srun.out &
    job_pids[srun]+=" $!"
    rank=$((rank + 1))
done
job_succeeds srun

scenario "Open MPI 4 lists all of mpirun's addresses, dead ends first"
rank=0
for node in c a; do
    COLLD_SOCKET=$node.sock OMPI_COMM_WORLD_RANK=$rank OMPI_COMM_WORLD_SIZE=2 PMIX_NAMESPACE=7 \
        OMPI_MCA_orte_hnp_uri='7.0;tcp://172.17.0.1,10.9.0.1,10.1.0.1:4000' \
        test-cluster-rank >>mpirun.out &
    job_pids[mpirun]+=" $!"
    rank=$((rank + 1))
done
job_succeeds mpirun

scenario "IPv6, alone and beside nodes that have IPv4 too"
job_run "six@[fd00::1]" "a c"
job_run "bare@fd00::4" "d e"
job_run "mixed@fd00::1" "a d b e c"

scenario "an id made on a node that has dead ends"
job_run id "a b c d" id id.bytes
holds id.bytes "@10.9.0.1,\[fd00::1\],172.17.0.1,"

scenario "names and addresses that lead nowhere"
join_fails c nowhere.invalid COLL_ERR_NETWORK "nowhere.invalid: its name does not resolve"
ping_fails c nowhere.invalid resolve
ping_fails c 10.2.0.1 connect "network is unreachable"

scenario "without a key, a daemon stays on loopback"
enter[keyless]=${enter[c]}
daemon_start keyless key_file=none
join_fails keyless alpha COLL_ERR_NETWORK "without a cluster key only loopback"
for listen in 10.1.0.3:1 0.0.0.0:1 "*:1" alpha:1; do
    if on c timeout 10 colld --socket no.sock --listen "$listen" 2>refusal.out; then
        fail "it listened on $listen"
    fi
    holds refusal.out "without a cluster key only loopback"
done

scenario "the settings choose the interfaces"
daemon_stop b
daemon_start b listen=auto "interfaces=eth*, ^eth0"
ctl a ping 10.1.0.2 >ping.out
holds ping.out "eth1 +10.2.0.2.* up "
if grep -E "eth0|dead0" ping.out; then
    fail "that path was excluded"
fi

scenario "nodes that have no data path are told which addresses were tried"
ping_fails c beta link "10.2.0.2"
job_start apart@beta "c b"
job_ends apart COLL_ERR_PEER_LOST "lost the link to node [bc].*10\.[12]\.0\.[23]"

scenario "a node that is cut off"
loop_start cut@alpha "a c"
ip link set c-eth0 nomaster
job_ends cut COLL_ERR_PEER_LOST "node (a .*|c, with rank 1): it has stopped answering"

scenario "an unused connection that ended during a cut"
ip link set c-eth0 master first
job_run before@alpha "a c"
ip link set c-eth0 nomaster
daemon_stop a
daemon_start a listen=auto
ip link set c-eth0 master first
job_run after@alpha "c a"

daemons_stop
