#!/usr/bin/env bash
# examples/elastic.c keeps going when a rank is replaced, and when the coordinator is restarted.
# shellcheck source=tests/daemon/cluster/common.sh
source "$(dirname "$0")/common.sh"

member_start() {
    COLLD_SOCKET=$folder/$1.sock example-elastic "job@${address[a]}" "${@:2}" >>job.out 2>>ranks.log &
}

has_started() {
    [[ $(grep -c "rank 1 goes on" job.out) == "$1" && $(wc -l <job.out) == $((3 * $1)) ]]
}

for name in a b c; do
    daemon_start $name
done
member_start b 3 0
member_start c 3 1
victim=$!
member_start c 3 2
eventually has_started 1

scenario "a rank is killed, and a spare takes its place"
kill -KILL $victim
member_start a
eventually has_started 2
holds ranks.log "rank 1 .*pid $victim"

scenario "the coordinator, which is the spare's daemon, is killed and restarted"
kill -KILL "${daemon_pid[a]}"
wait "${daemon_pid[a]}" 2>/dev/null || true
daemon_start a "listen=${address[a]}"
eventually has_started 3
