#!/usr/bin/env bash
# colld-ctl metrics, top and trace, and the HTTP listener, on jobs whose rank 1 is always late.
# shellcheck source=tests/daemon/service/common.sh
source "$(dirname "$0")/common.sh"

labels="user=\"$EUID\",collective=\"allreduce\""
odd_name=$'a"b\\c\n\e[2J'

# fetch PATH: from daemon a.
fetch() {
    local port socket
    port=$(sed -n 's|.*http://127.0.0.1:\([0-9]*\)/metrics|\1|p' a.log)
    exec {socket}<>"/dev/tcp/127.0.0.1/$port"
    printf 'GET %s HTTP/1.0\r\n\r\n' "$1" >&"$socket"
    cat <&"$socket" >page.out
    exec {socket}<&-
}

is_traced() {
    ! ctl a trace - --time 1ms
}

# One pause of any process can spoil the rates of so short a time.
top_shows_who_waits() {
    ctl a top --interval 300ms --count 1 --json >top.json &&
        is top.json '.communicators[0].ranks | .[0].waiting_percent > .[1].waiting_percent and
            .[0].calls_per_s > 0 and .[0].calls_per_s < 60'
}

# straggle NAME "DAEMON DAEMON" CALLS: traces a job on daemon a, which sees so many calls.
straggle() {
    rm -f late.go
    pair_start late "$1" "$2" 10
    local tracer milliseconds
    # A trace covers the job unless the machine is slow; then a longer one is taken.
    for milliseconds in 600 3000 20000; do
        colld-ctl --socket a.sock trace trace.json --time "${milliseconds}ms" >trace.out &
        tracer=$!
        sleep "$((milliseconds / 6))e-3"
        touch late.go
        job_succeeds late
        wait "$tracer"
        runs=$((runs + 1))
        ! grep -q "Wrote $3 calls" trace.out || return 0
        rm late.go
        pair_start late "$1" "$2" 10
    done
    fail "no trace covered the job"
}

# How many of a rank's calls waited for over 10 ms, by the trace. One pause could outweigh a sum.
# shellcheck disable=SC2016 # jq's variables
waited='def waited($rank): .traceEvents as $all
    | ($all[] | select(.name == "thread_name" and (.args.name | startswith("rank \($rank) ("))).tid) as $tid
    | [$all[] | select(.tid == $tid and .name == "waiting for ranks" and .dur > 10000)] | length;'

command -v jq >/dev/null || skip "jq is not installed"
daemon_start a ${HAS_HTTP:+metrics_listen=127.0.0.1:0}
daemon_start b
runs=0

for lane in direct daemon; do
    scenario "a trace shows the straggler in the $lane lane"
    COLL_LANE=${lane/direct/auto} straggle late "a a" 22
    is trace.json "[.traceEvents[] | select(.name == \"allreduce\").args] |
        length == 20 and all(.lane == \"$lane\" and .count == 256 and .type == \"float32\")"
    is trace.json "$waited waited(0) > waited(1) and waited(0) >= 3"
    holds trace.json '"rank 0 to rank 1"' '"rank 1 from rank 0"'
done

scenario "the counts outlive their communicators, and each call is counted once"
ctl a metrics >metrics.out
holds metrics.out "^colld_calls_total\{$labels\} $((20 * runs))$" \
    "^colld_bytes_total\{$labels\} $((20 * runs * 1024))$" \
    "^colld_call_duration_seconds_bucket\{$labels,le=\"\+Inf\"\} $((20 * runs))$" \
    "^# TYPE colld_call_duration_seconds histogram$"
ctl a metrics --json >metrics.json
is metrics.json '.metrics[] | select(.type == "histogram").samples[0].value |
    .sum > 0.1 and (.buckets[] | select(.le == 0.003).count) < .count'

scenario "a straggler on another node shows too"
straggle "late@${address[a]}" "a b" 22
is trace.json "$waited waited(0) >= 3"

scenario "top and the metrics show who waits, and a name stays text"
touch odd.go
pair_start odd "$odd_name" "a a" -1
eventually shows a "allreduce #[1-9][0-9]"
eventually top_shows_who_waits
ctl a top --interval 50ms --count 2 >top.out
ctl a metrics >metrics.out
ctl a trace - --time 200ms --communicator "$odd_name" >trace.json
holds top.out '^  a"b\\c\\x0a\\x1b\[2J .* direct .*%  allreduce #'
grep -qF 'communicator="a\"b\\c\\x0a\\x1b[2J",id=' metrics.out
! grep -q $'\e' top.out metrics.out trace.json || fail "a control character got through"
ctl a trace - --time 50ms --communicator other >trace.json
is trace.json '.traceEvents == []'

if [[ ${HAS_HTTP-} ]]; then
    scenario "HTTP serves the metrics without names, and nothing else"
    fetch /metrics
    holds page.out "^HTTP/1.. 200" "^colld_rank_calls_total\{user=\"$EUID\",id=" "^colld_draining 0"
    fetch /
    holds page.out "^HTTP/1.. 404"
else
    echo "skipped: HTTP, since the build has no libmicrohttpd"
fi

scenario "failures are counted"
kill "${job_pids[odd]##* }"
# shellcheck disable=SC2086 # a list
wait ${job_pids[odd]} || true
COLL_TIMEOUT_MS=20 rank_start alone 0 2 a
job_ends alone COLL_ERR_TIMEOUT
ctl a metrics >metrics.out
holds metrics.out 'stage="communicator",status="COLL_ERR_PEER_LOST"\} 1$' \
    'stage="join",status="COLL_ERR_TIMEOUT"\} 1$'

scenario "bad requests are refused, and a trace does not keep the daemon from stopping"
exits 1 ctl a trace - --time 2h
exits 1 ctl a trace missing/file --time 1h
holds command.out "cannot write missing/file"
exits 2 ctl a top --interval 1
(until ctl a trace - --time 1h; (($? == 3)); do :; done) &>/dev/null &
eventually is_traced
daemons_stop
