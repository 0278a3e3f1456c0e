#!/usr/bin/env bash
# colld-ctl upgrade across nodes.
# shellcheck source=tests/daemon/upgrade/common.sh
source "$(dirname "$0")/common.sh"

# On a busy machine, a job may finish no call in so short a time.
old_is_healthy() {
    ctl b doctor old --watch 100ms --json >doctor.out &&
        is doctor.out '.healthy and .communicators[0].ranks_seen == 3'
}

node_start a
node_start b
node_start c
at=@${address[a]}

scenario "a job runs through three rounds of upgrades, and new jobs form at every stage"
all old"$at" "a b c" join loop=go split allocate join="again$at" join="other@${address[c]}" connect \
    join="further$at"
eventually has_run old 3
first=("${daemon_pid[@]}")
for node in a b c c a b b a c; do
    upgrade $node
    all new"$at" "a b c" join split
    job_succeeds new
done
eventually old_is_healthy
touch go
job_succeeds old
for pid in "${first[@]}"; do
    eventually is_gone "$pid"
done

scenario "ranks that wait at the old coordinator meet the others at the new one"
one waiting"$at" 0 4 a join loop=met
one waiting"$at" 1 4 b join loop=met
eventually shows a "Waiting to join"
eventually shows b "Waiting to join"
upgrade a
one waiting"$at" 2 4 c join loop=met
one waiting"$at" 3 4 a join loop=met
eventually has_run waiting 4
status_is a '.communicators | map(.nodes) == [3]' >/dev/null
touch met
job_succeeds waiting

scenario "a spare moves to the process that has its job"
all grown"$at" "a b" join loop=grow.go grow="pool$at" loop=grown.go
eventually has_run grown 2
upgrade a
upgrade b
one spare 0 1 b spare="pool$at" loop=grown.go
eventually shows b "Waiting to join"
touch grow.go
eventually has_run spare 1
status_is b ".communicators | all(.nodes == 2 and .retired_pid == $old)" >/dev/null
touch grown.go
job_ends grown "size 3 is right"
job_ends spare "size 3 is right"

scenario "so does one for a repair, and the ranks of a killed process come back through the new one"
all mended"$at" "a b b" join repair="pool$at" repair="pool$at" loop=mended.go
eventually has_run mended 3
upgrade a
upgrade b
one spare 0 1 b spare="pool$at" repair="pool$at" loop=mended.go
eventually shows b "Waiting to join"
kill -KILL "${job_pids[mended]##* }"
job_pids[mended]=${job_pids[mended]% *}
eventually has_run mended 5
eventually has_run spare 1
eventually status_is b ".communicators | map([.nodes, .retired_pid]) == [[2, $old]]"
kill -KILL "$old"
eventually has_run mended 7
touch mended.go
job_ends mended "size 3 is right"
job_ends spare "size 3 is right"

scenario "a control connection that is cut again and again is resumed with the process that had it"
node_start d
relay_start chop
mapfile -t splits < <(printf 'split\n%.0s' {1..20})
one chopped@"$relayed" 0 2 d join loop=chopped.go "${splits[@]}"
one chopped"$at" 1 2 a join loop=chopped.go "${splits[@]}"
eventually has_run chopped 2
upgrade a
upgrade d
: >d.log
touch chopped.go
job_succeeds chopped
holds d.log "resumed the connection"
kill "$relay"

scenario "between releases a job goes on too, and new jobs are refused until all nodes have one"
all elder"$at" "a b c" join loop=later.go split join="again@${address[b]}" connect join="further$at" \
    grow="pool$at"
eventually has_run elder 3
upgrade a test-later-colld
all mixed"$at" "b c" join
job_ends mixed COLL_ERR_NETWORK "node a speaks protocol [0-9]+, and node [bc] protocol"
rank=test-later-rank one mixed@"${address[c]}" 0 2 a join
job_ends mixed COLL_ERR_NETWORK "node c speaks protocol [0-9]+, and node a protocol"
ping_fails b "${address[a]}" authenticate "node a speaks protocol"
upgrade b test-later-colld
rank=test-later-rank all young"$at" "a b" join split
job_succeeds young
one spare 0 1 b spare="pool$at"
touch later.go
job_ends spare "size 4 is right"
job_ends elder "size 4 is right"

scenario "the survivors of a lost coordinator meet at a retired process"
upgrade a
upgrade b
all orphans"$at" "a b c" join shrink split
eventually has_run orphans 3
upgrade b test-later-colld
upgrade a
kill -KILL "$old"
job_pids[orphans]=" ${job_pids[orphans]# * }"
job_ends orphans "size 2 is right"

nodes_stop
