#!/usr/bin/env bash
# The history of failed jobs, across restarts of the daemon.
version_1=$(realpath "$(dirname "$0")")/version-1
# shellcheck source=tests/daemon/service/common.sh
source "$(dirname "$0")/common.sh"

history_of() {
    ctl "$1" history --calls 64 --json | jq '.communicators | map(del(.ended_seconds_ago))'
}

files_are() {
    [[ $(find a.sock.state -name 'history-*' | wc -l) == "$1" ]]
}

is_empty() {
    shows a "No communicators"
}

daemon_start a

scenario "a failed job is the same after a restart, and one that succeeded is not kept"
job_run good "a a"
loop_start bad "a a"
ctl a abort bad >/dev/null
job_ends bad COLL_ERR_ABORTED
eventually is_empty
history_of a | jq 'map(select(.name == "bad"))' >before.out
is before.out '.[0].ranks | length == 2 and all(.calls | length > 2)'
daemon_stop a
daemon_start a
history_of a | diff before.out -

scenario "only its user and administrators see it"
[[ $(stat -c %a a.sock.state a.sock.state/*) == $'700\n600' ]] || fail "others can read the files"
cp "$version_1"/* a.sock.state
daemon_stop a
daemon_start a
ln -f a.sock mounted.sock
history_of mounted | diff before.out -

scenario "a file of version 1 is read"
history_of a | jq '.[] | select(.name == "kept")' >kept.out
is kept.out '.id == "00000000000000c1" and .user == 4711 and .description == "tensor_parallel"
    and .job == "17" and .size == 4 and .nodes == 2 and .state == "failed" and .error == "rank 3 died"'
is kept.out '.ranks[0] | .rank == 1 and .global_rank == 9 and .pid == 42 and .left and (.calls |
    map([.collective, .number, .count, .type, .op, .global_peer, .lane, .finished]) == [
        ["allreduce", 7, 256, "int16", "min", null, "gpu-direct", true],
        ["recv", 2, 3, "int16", null, 11, "daemon", false]])'

scenario "a job whose ranks are still there outlasts a kill, and one that a stop ends is stored"
loop_start held "a a"
read -ra ranks <<<"${job_pids[held]}"
freeze "${ranks[@]}"
ctl a abort held >/dev/null
eventually files_are 3
eventually test ! -e a.sock.state/*.new
history_of a >held.out
is held.out 'map(select(.name == "held") | .ranks | length) == [2]'
kill -KILL "${daemon_pid[a]}" "${ranks[@]}"
wait 2>/dev/null
daemon_start a
loop_start stopped "a a"
daemon_stop a
job_ends stopped COLL_ERR_DAEMON
daemon_start a
history_of a >after.out
is after.out 'map(select(.name == "held").error | test("aborted")) == [true]'
is after.out 'map(select(.name == "stopped").error | test("was stopped")) == [true]'

scenario "broken files are passed over, and go after an hour"
daemon_stop a
for file in a.sock.state/history-*; do
    truncate -s 37 "$file"
done
touch -d '2 hours ago' "$file"
daemon_start a
[[ $(history_of a) == [] ]] || fail "a broken file was read"
files_are 3 || fail "the old file is still there"

scenario "a loop of failing jobs does not fill the disk"
rm a.sock.state/*
test-service-failures "$folder/a.sock" 300
daemon_stop a
files_are 256 || fail "the files are not those of the last 256"
