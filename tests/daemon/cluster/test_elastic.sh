#!/usr/bin/env bash
# examples/elastic.c keeps going when a rank is replaced, and when the coordinator is lost.
# shellcheck source=tests/daemon/cluster/common.sh
source "$(dirname "$0")/common.sh"

member_start() {
    COLLD_SOCKET=$folder/$1.sock example-elastic "job@${address[a]}" 3 "${@:2}" >>job.out 2>>ranks.log &
}

has_ranks() {
    [[ $(tail -n 1 job.out) == *": $1 ranks" ]]
}

for name in a b c; do
    daemon_start $name
done
member_start b 0
member_start c 1
victim=$!
member_start c 2
eventually has_ranks 3

scenario "a rank is killed, and a spare takes its place"
kill -KILL $victim
eventually has_ranks 2
holds ranks.log "rank 1 .*pid $victim"
member_start a
eventually has_ranks 3

scenario "the coordinator is killed, with the spare"
kill -KILL "${daemon_pid[a]}"
eventually has_ranks 2
