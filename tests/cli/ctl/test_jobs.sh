#!/usr/bin/env bash
# What colld-ctl shows of a job on three nodes that hangs or limps, from a node that is not at fault.
here=$(realpath "$(dirname "$0")")
# shellcheck source=tests/daemon/service/common.sh
source "$here/../../daemon/service/common.sh"
# shellcheck source=tests/cli/ctl/common.sh
source "$here/common.sh"

watch=--watch=150ms
# has_native_stack PATTERN...
has_native_stack() {
    if grep -qE "ptrace is forbidden|need elfutils" ctl.out; then
        echo "skipped: native stacks, which need ptrace and libdw"
    else
        holds ctl.out "the main thread, [0-9]+$" "$@"
    fi
}

# Each of these looks at a short time, which one pause of any process can spoil.
top_shows_hang() {
    ctl a top --interval 200ms --count 1 >ctl.out &&
        holds ctl.out '^  tensor_parallel +4711 .* 2  b .* (100|9[0-9])%  allreduce #3, .*stalled for' \
            '^  tensor_parallel +4711 .* 3  c .* 0%  allreduce #2' '^ +2 +\. +(100|9[0-9])$'
}

top_shows_slow_rank() {
    ctl a top --interval 300ms --count 1 --json >top.json &&
        is top.json '.communicators[] | select(.name == "train/1").ranks | map(.node) == ["b", "c"] and
            (.[0].waits_for | map(.global_rank) == [3]) and .[1].waits_for == []'
}

trace_shows_all_ranks() {
    ctl a trace trace.json --time 200ms --communicator tensor_parallel --json >summary.json &&
        is trace.json '[.traceEvents[] | select(.name == "thread_name").args.name[:14]] | sort ==
            ["rank 0 (node a", "rank 1 (node a", "rank 2 (node b", "rank 3 (node c"]'
}

daemon_start a
daemon_start b
daemon_start c

scenario "a hang in a pair on other nodes is told in the job's words, with a stack"
training_start "a a b c" 1 3 sleeps
eventually shows a '"train" running, stalled for [0-9]+ s: job 4711, '
holds status.out "allreduce #[0-9]+, 1 float32 \(stalled for"
ctl a doctor 4711 $watch >ctl.out
holds ctl.out '^  tensor_parallel +4711 .* waiting' \
    'global rank 2 waits in allreduce #3 on "tensor_parallel" for global rank 3.* \(job 4711\)$' \
    'rank 2 \(node b, pid [0-9]+\) itself waits in' 'where rank 3 \(node c, pid [0-9]+\) is:'
has_native_stack "^ +load_batch.* \(.*test-ctl-rank\+0x" "^ +main "
[[ $(grep -c "^    where " ctl.out) == 1 ]]
ctl c doctor tensor_parallel $watch --json >doctor.json
is doctor.json '.healthy == false and any(.findings[]; .name == "train/1" and .job == "4711" and
    .description == "tensor_parallel" and .ranks == [1] and .global_ranks == [3]) and
    any(.findings[].stacks[]?; .global_rank == 3 and .lines[0])'
says c "^  global rank 3 \(node c" history tensor_parallel

scenario "it shows in top and the metrics, and fails a health check"
eventually top_shows_hang
labels='rank="0",global_rank="2",description="tensor_parallel",job_id="4711"'
eventually says b "^colld_rank_stall_seconds\{.*$labels\} [1-9]" metrics
holds ctl.out "^colld_rank_collectives_started_total\{.*$labels\} 3$"
exits 4 ctl a doctor --check $watch
! grep -q "^    where " command.out || fail "a health check read a stack"
exits 0 ctl a doctor --check --after 1h $watch
exits 2 ctl a doctor --after 1h
for command in doctor top; do
    exits 1 ctl a $command trian
    holds command.out 'no communicator or job "trian"'
done
touch go
eventually ctl a doctor --check $watch
shows a '"train" running: job'
training_finish

scenario "a rank that computes has a stack too, unless it refuses"
training_start "a b" 1 1 spins
eventually shows a "allreduce #3,"
eventually says a "^    where rank 1 " doctor $watch
has_native_stack "^ +load_batch" "^ +main "
training_finish
COLL_STACKS=off training_start "a b" 1 1 sleeps
eventually says a "no stack: .* COLL_STACKS=off" doctor $watch
training_finish

scenario "a slow rank is named, drawn and traced"
training_start "a a b c" 1 3 slow
eventually says a 'rank 3 of "train" is always last' doctor --watch 400ms
! grep -q "link" ctl.out || fail "a link was blamed"
eventually top_shows_slow_rank
eventually trace_shows_all_ranks
is summary.json '.nodes == 3 and .parts_missing == 0'
is trace.json '[.traceEvents[] | select(.name == "process_name").args.name[:26]] ==
    ["tensor_parallel (job 4711,", "tensor_parallel (job 4711,"]'

scenario "a trace that its user ends also ends on the other nodes"
for _ in {1..18}; do
    exits 124 timeout 0.05 colld-ctl --socket a.sock trace - --time 1h
    eventually ctl a trace - --time 1ms
done
ctl a trace trace.json --time 50ms --json >summary.json
is summary.json '.nodes == 3'
training_finish

# python_start FAULT
python_start() {
    local rank daemons=(a b)
    for rank in 0 1; do
        COLLD_SOCKET=${daemons[rank]}.sock COLL_JOB=python@${address[a]} COLL_RANK=$rank COLL_SIZE=2 \
            python3 -S "$here/rank.py" "$library" "$1" >>python.out 2>&1 &
        job_pids[python]+=" $!"
    done
    eventually job_is_running python
}

library=$(dirname "$(command -v colld)")/../lib/libcollclient.so
if python3 -c "import ctypes; ctypes.CDLL('$library')" &>/dev/null; then
    scenario "a Python rank shows its Python stack, or the native one if it keeps the GIL"
    rm go
    python_start sleeps
    eventually says a "Python thread MainThread" doctor $watch
    holds ctl.out "^ +load_batch \(.*/rank.py:1[34]\)$" "^ +<module> \(.*/rank.py:22\)$"
    touch go
    job_succeeds python
    rm go && mkfifo go
    python_start holds
    eventually says a "a thread holds the GIL" doctor $watch
    has_native_stack "^ +ffi_call"
    : >go
    job_succeeds python
else
    echo "skipped: Python's stacks, since there is no python3 that can load this library"
fi

daemons_stop
