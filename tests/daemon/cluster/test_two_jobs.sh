#!/usr/bin/env bash
# Two jobs of one user under one name are kept apart, or both are told.
# shellcheck source=tests/daemon/cluster/common.sh
source "$(dirname "$0")/common.sh"

unset "${!SLURM_@}" "${!TORCHELASTIC_@}" PBS_JOBID LSB_JOBID
daemon_start a
export COLLD_SOCKET=$folder/a.sock

# script_start OUTPUT PORT RANK [ARGUMENT...]: a rank of two, with torchrun's variables set by hand.
# With own_parent set, it is no child of this shell.
script_start() {
    MASTER_ADDR=localhost MASTER_PORT=$2 RANK=$3 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 \
        ${own_parent:+timeout 120} test-cluster-rank "${@:4}" >>"$1.out" 2>&1 &
    job_pids[$1]+=" $!"
}

rank_kill() {
    kill -KILL "$1"
    wait "$1" || true
} 2>/dev/null

# waiting COUNT: so many ranks wait in a join.
waiting() {
    [[ $(ctl a status --json | sed -n '/"joining"/,/]/p' | grep -c '"pid"') == "$1" ]]
}

scenario "a rank that is claimed twice fails the first claimant too"
rank_start twice 0 3 a
rank_start twice 1 3 a
eventually waiting 2
rank_start twice 0 3 a
job_ends twice COLL_ERR_INVALID "duplicate rank 0, .* own COLL_TOKEN"

scenario "one MASTER_PORT: a complete mixture is found out before it returns"
script_start mixed 29500 0
script_start mixed 29500 1
eventually waiting 2
script_start mixed 29500 0
job_ends mixed COLL_ERR_INVALID "duplicate rank 0, .* own COLL_TOKEN"
script_start late 29500 1
job_ends late COLL_ERR_INVALID "duplicate rank 0"

scenario "a job that is alone runs, and waits in its first join only"
script_start alone 29501 0 form 300
script_start alone 29501 1 form 300

# awaiting JOB COUNT: so many of its ranks wait for a file.
awaiting() {
    [[ $(grep -c awaits "$1.out") == "$2" ]]
}

scenario "jobs that formed apart stay apart in later joins"
for rank in 0 1; do # for the next scenario
    script_start slow 29510 $rank loop
    own_parent=1 script_start strangers 29511 $rank loop
done
TEST_JOB=1 script_start apart 29503 0 steps early second:0:2
TEST_JOB=1 script_start apart 29503 1 steps late second:1:2
eventually awaiting apart 2
eventually job_is_running slow
eventually job_is_running strangers
sleep 5 # From now on, another parent means another job.
own_parent=1 TEST_JOB=2 script_start apart 29503 0 steps late second:0:2
own_parent=1 TEST_JOB=2 script_start apart 29503 1 steps early second:1:2
eventually awaiting apart 4
touch early
sleep 3 # longer than the grace period
touch late
job_succeeds apart

scenario "a mixture is found out as long as its ranks would have waited for the late one"
script_start slow 29510 0 loop
job_ends slow COLL_ERR_INVALID "duplicate rank 0, .* may mix two jobs"
own_parent=1 script_start strangers 29511 1 loop
job_ends strangers COLL_ERR_INVALID "duplicate rank 1, .* may mix two jobs"

scenario "a job's first join does not meet another job's later one"
daemon_start b
export COLL_COORDINATOR=${address[a]}
first="=first@a" second="=second@a"
declare -A port=([older]=29506 [renewed]=29507 [doubted]=29508 [reborn]=29509) last_rank
for job in older renewed doubted; do
    TEST_JOB=1 script_start $job "${port[$job]}" 0 only "$first:0:2" $job.0 "$second:0:2"
    TEST_JOB=1 COLLD_SOCKET=$folder/b.sock \
        script_start $job "${port[$job]}" 1 only "$first:1:2" $job.1 "$second:1:2"
    last_rank[$job]=$!
done
for job in older renewed doubted; do
    eventually awaiting $job 2
done
touch older.0
eventually waiting 1
TEST_JOB=2 script_start newer "${port[older]}" 1 only "$second:1:2"
eventually waiting 2
sleep 2.5 # longer than the grace period
waiting 2 || fail "the jobs met"
TEST_JOB=2 script_start newer "${port[older]}" 0 only "$second:0:2"
job_succeeds newer
touch older.1
job_succeeds older

scenario "but a new process takes the place of one that has ended, even if it comes first"
touch renewed.0 doubted.0
TEST_JOB=1 script_start renewed "${port[renewed]}" 1 only "$second:1:2"
TEST_JOB=2 script_start doubted "${port[doubted]}" 0 only "$second:0:2"
eventually waiting 4
for job in renewed doubted; do
    rank_kill "${last_rank[$job]}"
    job_pids[$job]=${job_pids[$job]/ ${last_rank[$job]}/}
done
script_start reborn "${port[reborn]}" 0 only first:0:2 second:0:2 # for a later scenario
script_start reborn "${port[reborn]}" 1 only first:1:2 exec second:1:2
job_succeeds renewed

scenario "from then on nothing tells the jobs apart, so both are told"
job_ends doubted COLL_ERR_INVALID "duplicate rank 0"

scenario "one job's ranks meet again after subgroups, and in a larger group"
for rank in 0 1 2 3; do
    row=row$((rank / 2)):$((rank % 2)):2 column=column$((rank % 2)):$((rank / 2)):2
    MASTER_ADDR=localhost MASTER_PORT=29504 RANK=$rank WORLD_SIZE=4 LOCAL_WORLD_SIZE=4 \
        test-cluster-rank steps "$row" "$column" all:$rank:4 >>grid.out 2>&1 &
    job_pids[grid]+=" $!"
done
job_succeeds grid
for rank in 0 1; do
    MASTER_ADDR=localhost MASTER_PORT=29505 RANK=0 WORLD_SIZE=1 LOCAL_WORLD_SIZE=1 \
        test-cluster-rank steps both grown:$rank:2 >>grown.out 2>&1 &
    job_pids[grown]+=" $!"
    eventually awaiting grown $((rank + 1))
done
touch both
job_succeeds grown

scenario "a name alone: a claim just after forming fails the communicator, for good"
for rank in 0 1; do
    test-cluster-survivor named $rank 2 >>named.out &
    job_pids[named]+=" $!"
done
eventually awk 'END { exit NR < 2 }' named.out
job_start named "a a"
job_ends named COLL_ERR
! grep -q TIMEOUT last || fail "a rank of the second job was left waiting"
holds last "INVALID: .*duplicate rank [01], .* own COLL_TOKEN"
(($(grep -c "NO_QUORUM: .* two jobs" last) == 2)) || fail "the mixture could shrink"

scenario "but not if one of its ranks has started the other"
(
    rank_start family 1 2 a loop
    COLL_JOB=family COLL_RANK=0 COLL_SIZE=2 exec test-cluster-rank loop >>family.out
) &
head=$!
eventually awk 'END { exit NR < 2 }' family.out
mv family.out first-family.out
job_run family "a a"
kill $head
wait $head || fail "the first job failed"

scenario "a restart is no second job"
loop_start restarted "a a"
read -r killed stale <<<"${job_pids[restarted]}"
freeze "$stale"
rank_kill "$killed"
unset "job_pids[restarted]"
job_run restarted "a a"
rank_kill "$stale"
job_succeeds alone

scenario "nor is a rank that has executed a new program"
job_succeeds reborn

# kept_apart VARIABLE FIRST SECOND: rank 0 of one job does not meet rank 1 of the other.
kept_apart() {
    local -x "$1=$2"
    script_start apart 29502 0
    local -x "$1=$3"
    script_start apart 29502 1
    eventually waiting 2
    script_start apart 29502 0
    local -x "$1=$2"
    script_start apart 29502 1
    job_succeeds apart
}

scenario "two torchruns without an id, and two batch jobs, do not meet"
TORCHELASTIC_RUN_ID=none kept_apart TORCHELASTIC_ERROR_FILE /tmp/none_{x,y}/attempt_0/0/error.json
TORCHELASTIC_RUN_ID=same kept_apart SLURM_JOB_ID 11 12

scenario "nor do two colld-runs whose programs join by one name"
for early in 0 1; do
    # shellcheck disable=SC2016 # the rank's shell expands these
    colld-run -n 2 -- sh -c 'until [ $COLL_RANK = $0 ] || [ -e go ]; do sleep 0.02; done
        exec test-cluster-survivor same $COLL_RANK 2' $early >>runs.out 2>runs.log &
    runs+=($!)
done
eventually waiting 2
touch go
eventually awk 'END { exit NR < 4 }' runs.out
kill "${runs[@]}"
wait "${runs[@]}" || true
(($(grep -c "size 2" runs.out) == 4)) || fail "not all ranks joined"

# leader_start JOB RANK: a colld-run of three, one of which joins a communicator of two.
leader_start() {
    # shellcheck disable=SC2016 # the rank's shell expands these
    colld-run -n 3 -- sh -c '[ $COLL_RANK != 0 ] || exec test-cluster-rank only $0' \
        "=$1:$2:2" >>"$1.out" 2>/dev/null &
    job_pids[$1]+=" $!"
}

scenario "parts of two jobs meet by a name, but only after a third had time to claim a rank"
for rank in 0 1; do
    leader_start leaders $rank
    leader_start rivals $rank
done
eventually waiting 4
leader_start rivals 1
job_ends rivals COLL_ERR_INVALID "duplicate rank 1"
job_succeeds leaders

daemons_stop
