#!/usr/bin/env bash
# What a node says when its network is not what it should be, and how it recovers. The provider
# "verbs" is that of faulty_verbs.c.

# shellcheck source=tests/daemon/cluster/nodes.sh
source "$(dirname "$0")/nodes.sh"
libraries=$(dirname "$(command -v colld)")/../faulty-verbs

verbs_start() {
    LD_LIBRARY_PATH=$libraries daemon_start "$1" listen=auto "trusted_interfaces=*" "${@:2}"
}

# reports DAEMON PATTERN: in its log and in its topology.
reports() {
    ctl "$1" topology >topology.out
    holds topology.out "$2"
    holds "$1.log" "$2"
}

switch_create first
node_create a
node_create b
plug a eth0 first 10.1.0.1
plug b eth0 first 10.1.0.2
enter[a]+=" prlimit --memlock=4096:"
verbs_start a gpu_transfers=direct

scenario "the daemon raises its limit on locked memory"
read -r _ _ _ soft hard _ < <(grep "locked memory" "/proc/${daemon_pid[a]}/limits")
[[ $soft == "$hard" && $soft != 4096 ]]
[[ $hard == unlimited ]] || ((hard >= 2 << 20)) || skip "this needs 2 MiB of locked memory"

scenario "a node that cannot open its network tells ranks that come before and after its own"
touch broken
COLLD_TEST_BROKEN=broken verbs_start b provider=verbs
why='cannot open libfabric.s provider "verbs" on [a-z0-9]+: Permission denied'
rank_start closed@10.1.0.1 0 3 a
rank_start closed@10.1.0.1 1 3 b
eventually grep "cannot open its network" b.log
rank_start closed@10.1.0.1 2 3 a
job_ends closed COLL_ERR_NETWORK "node b cannot open its network: $why"
reports b "cannot open its network: $why"
reports a "staged.*: the provider offers no FI_HMEM"
rm broken
job_run opened@10.1.0.1 "a b"

scenario "a node that falls back to tcp"
touch broken
daemon_stop b
COLLD_TEST_BROKEN=broken verbs_start b
job_start unlike@10.1.0.1 "a b a"
job_ends unlike COLL_ERR_NETWORK "node b says: fell back from RDMA to tcp: $why"
reports b "fell back from RDMA to tcp: $why"

scenario "a card that comes up late waits for the running job"
daemon_stop b
port=/sys/class/infiniband/mlx5_0/ports/1
on b sh -c "mount -t tmpfs none /sys/class && mkdir -p $port && echo 1: DOWN >$port/state"
COLLD_TEST_RESCAN=card verbs_start b
loop_start early@10.1.0.2 "b b"
reports b "fell back from RDMA to tcp: no port of mlx5_0 is active$"
on b sh -c "echo 4: ACTIVE >$port/state"
job_run beside@10.1.0.2 b
reports b "no port of mlx5_0 is active"
loop_finish early
eventually shows b "No communicators"
job_run unaddressed@10.1.0.2 b
reports b "libfabric does not offer mlx5_0; give it an IP address"
eventually shows b "No communicators"
touch card
plug b eth1 first 10.2.0.2
job_run late@10.1.0.1 "a b"
reports b "provider verbs"
holds topology.out "^  eth1 +10.2.0.2 +trusted$"

scenario "too little locked memory"
prlimit --pid "${daemon_pid[b]}" --memlock=65536
on b ip link set eth1 down
why="cannot register [0-9]+ bytes with eth0: Cannot allocate memory; colld may lock only 64 KiB"
eventually shows b "No communicators"
job_start small@10.1.0.1 "a b a"
job_ends small COLL_ERR_NETWORK "node b: $why"
reports b "(: |^  )colld may lock only 64 KiB: raise"
ping_fails a 10.1.0.2 open "node b says: $why"

daemons_stop
