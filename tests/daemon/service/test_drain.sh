#!/usr/bin/env bash
# colld-ctl drain.
# shellcheck source=tests/daemon/service/common.sh
source "$(dirname "$0")/common.sh"

daemon_start a
daemon_start b

scenario "only an administrator may drain"
ln a.sock mounted.sock
exits 1 ctl mounted drain
holds command.out "only an administrator"
job_run first "a a"

scenario "a busy daemon is left alone by --if-idle"
loop_start old "a a"
exits 1 ctl a drain --if-idle
holds command.out "Not draining: colld serves 2 clients"
job_run second "a a"

scenario "new jobs are refused, while connected processes carry on and may join"
pair_start early early "a a" 1
exits 1 ctl a drain --timeout 50ms
holds command.out "still serves 4 clients"
shows a "draining: new jobs are refused"
job_start new "a a"
job_ends new COLL_ERR_DAEMON "node a is being drained"
colld-ctl --socket a.sock drain --json >drain.out &
waiter=$!
loop_finish old
kill -0 "$waiter"
touch early.go
job_succeeds early
wait "$waiter"
holds drain.out '"draining": true' '"clients": 0'

scenario "cancelling lets jobs in again"
exits 0 ctl a drain --cancel
job_run third "a a"

scenario "a job that it only coordinates counts"
loop_start "far@${address[a]}" "b b"
exits 1 ctl a drain --timeout 0s
holds command.out "0 clients, and 1 node"
loop_finish far
exits 0 ctl a drain --timeout 1min
exits 0 ctl a drain --cancel
exits 0 ctl a drain --if-idle
shows a draining

exits 2 ctl a drain --timeout 5
exits 2 ctl a drain --cancel --if-idle
daemons_stop
