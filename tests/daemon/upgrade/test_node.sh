#!/usr/bin/env bash
# colld-ctl upgrade on one node.
# shellcheck source=tests/daemon/upgrade/common.sh
source "$(dirname "$0")/common.sh"

metric() {
    ctl a metrics --json | jq "[.metrics[] | select(.name == \"$1\").samples[].value] | add"
}

# On a busy machine, a job may make no call in so short a time.
trace_has_all() {
    ctl a trace trace.json --time 200ms &&
        jq -e '[.traceEvents[] | select(.name == "process_name")] | length == 4' trace.json
}

settings=(listen=none user_host_memory=64M)
[[ ! ${HAS_HTTP-} =~ 1|TRUE ]] || settings+=(metrics_listen=127.0.0.1:0)
node_start a "${settings[@]}"

scenario "jobs run through three upgrades, the last two between releases with other layouts"
steps=(split allocate join connect join)
all first "a a" hold=20000000 join loop=go "${steps[@]}"
eventually has_run first 2
upgrade a
first=$old
COLL_LANE=daemon all second "a a" join loop=go "${steps[@]}"
eventually has_run second 2
upgrade a test-later-colld
second=$old
rank=test-later-rank all third "a a" join loop=go "${steps[@]}"
eventually has_run third 2
upgrade a
third=$old
all fourth "a a" join loop=go
eventually has_run fourth 2
[[ /proc/$third/exe -ef $(command -v test-later-colld) ]] || fail "another program ran"
status_is a ".daemon.pid == ${daemon_pid[a]} and .daemon.clients == 8 and .memory.regions >= 8
    and (.retired | map(.pid) | sort) == ([$first, $second, $third] | sort)" >/dev/null
served a first "$first"
served a second "$second"
served a third "$third"
served a fourth null
shows a "^ +$third +later "

scenario "history, doctor, top, trace and metrics cover all of them"
names='["first", "fourth", "second", "third"]'
ctl a history --json >history.out
is history.out ".communicators | (map(.name) | sort) == $names and all(.ranks | length == 2)"
read -ra stopped <<<"${job_pids[third]}"
freeze "${stopped[1]}"
exits 4 ctl a doctor --check --watch 100ms
holds command.out 'rank 1 of "third" is stopped'
kill -CONT "${stopped[1]}"
ctl a top --count 1 --interval 100ms --json >top.out
is top.out "(.communicators | map(.name) | sort) == $names"
eventually trace_has_all
[[ $(metric colld_communicators) == 4 && $(metric colld_processes) == 4 ]] || fail "wrong metrics"
if [[ ${HAS_HTTP-} =~ 1|TRUE ]]; then
    port=$(sed -n 's/.*serving metrics at .*:\([0-9]*\)\/.*/\1/p' a.log | uniq)
    exec 3<>"/dev/tcp/127.0.0.1/$port"
    printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3
    cat <&3 >page.out
    [[ $(grep -c '^colld_rank_calls_total{.*id=' page.out) == 8 ]] || fail "the page lacks ranks"
    ! grep -q 'communicator=' page.out || fail "the page has users' names"
fi

scenario "a quota counts what the user holds in all of them"
one greedy 0 1 a hold=30000000
job_ends greedy COLL_ERR_LIMIT "holds 4[0-9]{7} bytes of host memory"

scenario "a name that two of them have is not aborted, and an id is"
all third "a a" join loop=never
eventually status_is a '[.communicators[] | select(.name == "third")] | length == 2'
exits 1 ctl a abort third
holds command.out "several communicators have that name"
ctl a abort "$(jq -r '.communicators[] | select(.name == "third" and (.retired_pid | not)).id' \
    status.out)" >/dev/null
read -ra ranks <<<"${job_pids[third]}"
wait "${ranks[@]:2}" || true
job_pids[third]=${ranks[*]:0:2}

scenario "the old library starts no new job"
rank=test-later-rank one outdated 0 1 a join
job_ends outdated COLL_ERR_UNSUPPORTED "libcollclient speaks protocol"

scenario "a drain waits for all of them, and outlasts an upgrade"
exits 1 ctl a drain --if-idle
exits 1 ctl a drain --timeout 0s
holds command.out "still serves 8 clients"
upgrade a
one refused 0 1 a join
job_ends refused COLL_ERR_DAEMON "is being drained"

scenario "the jobs still split, allocate, connect and join, and their processes end with them"
calls=$(metric colld_calls_total)
touch go
for job in first second third fourth; do
    job_succeeds $job
done
exits 0 ctl a drain --timeout 1min
for pid in "$first" "$second" "$third" "$old"; do
    eventually is_gone "$pid"
done
ctl a drain --cancel >/dev/null
status_is a '.retired == []' >/dev/null
(($(metric colld_calls_total) > calls)) || fail "the counters have fallen"
ctl a history --json >history.out
is history.out "$names - (.communicators | map(.name)) == []
    and (.communicators | all(.ranks | length == 2))"

scenario "a job that starts during an upgrade meets in one process, in either order"
one early 0 2 a join loop=met
one late 0 2 a wait=late.go join loop=met
eventually status_is a '.joining | length == 1'
eventually has_run late 1
upgrade a
one early 1 2 a join loop=met
one late 1 2 a join loop=met
eventually has_run early 2
eventually status_is a '.joining | map(.name) == ["late"]'
touch late.go
eventually has_run late 3
served a early "$old"
served a late "$old"
touch met
job_succeeds early
job_succeeds late

scenario "a job shrinks, and grows by spares that come before and after it asks"
all elastic "a a a" join shrink grow=pool grow=pool
eventually has_run elastic 3
upgrade a
one spare 0 1 a spare=pool grow=pool
eventually status_is a '.joining | length == 1'
kill -KILL "${job_pids[elastic]##* }"
job_pids[elastic]=${job_pids[elastic]% *}
eventually status_is a '.joining | map(.size) == [4, 4, 4]'
upgrade a test-later-colld
one spare 0 1 a spare=pool
job_ends elastic "size 4 is right"
job_ends spare "size 4 is right"
upgrade a

scenario "a job is repaired with a later spare, and reattaches when its retired process is killed"
all mended "a a a" join repair=pool loop=mended.go
eventually has_run mended 3
upgrade a
one spare 0 1 a spare=pool loop=mended.go
kill -KILL "${job_pids[mended]##* }"
job_pids[mended]=${job_pids[mended]% *}
eventually has_run mended 5
eventually has_run spare 1
served a pool "$old"
kill -KILL "$old"
served a pool null
touch mended.go
job_ends mended "size 3 is right"
job_ends spare "size 3 is right"

scenario "a spare that waited before the upgrade serves a new job"
one spare 0 1 a spare=pool loop=young.go
eventually status_is a '.joining | length == 1'
upgrade a
all young "a a" join grow=pool loop=young.go
eventually is_gone "$old"
touch young.go
job_ends young "size 3 is right"
job_ends spare "size 3 is right"

scenario "ranks that neither process can give up are told so"
one divided 0 1 a join=older wait=divided.go place=0/2 join
eventually has_run divided 1
upgrade a
one divided 0 1 a join=newer place=1/2 join
touch divided.go
job_ends divided COLL_ERR_DAEMON "colld was upgraded, and its processes"

nodes_stop
[[ ! -e a.sock && ! -e a.sock.admin ]] || fail "the sockets are left"

scenario "colld-run takes the upgrade of its private daemon for no failure, and ends the new one"
colld-run -n 1 --private -- sh -c "colld-ctl upgrade --json >upgrade.out &&
    while [ -e /proc/\$(jq .old_pid upgrade.out) ]; do sleep 0.01; done && $rank join" >run.out 2>&1
holds run.out "size 1 is right"
is_gone "$(jq .pid upgrade.out)" || fail "the new process still runs"
