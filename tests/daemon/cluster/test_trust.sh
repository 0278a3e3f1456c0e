#!/usr/bin/env bash
# Who a daemon lets in, and what it makes of a faulty control connection. A job runs throughout.
# shellcheck source=tests/daemon/cluster/common.sh
source "$(dirname "$0")/common.sh"

port_open() {
    exec {socket}<>"/dev/tcp/127.0.0.1/${address[$1]##*:}"
}

colld-ctl keygen other-key >/dev/null
daemon_start a
daemon_start b
daemon_start c # It reaches a only through relays.
daemon_start hasty peer_timeout=200ms
daemon_start foreign key_file=other-key
daemon_start keyless key_file=none
loop_start "bystander@${address[a]}" "a b"

scenario "another key, or none"
join_fails foreign "${address[a]}" COLL_ERR_NETWORK "nodes a and foreign have different cluster keys"
eventually grep -q "nodes foreign and a have different cluster keys" a.log
ping_fails b "${address[foreign]}" authenticate "different cluster keys"
join_fails keyless "${address[a]}" COLL_ERR_NETWORK "a has a cluster key, and node keyless has none"
join_fails b "${address[keyless]}" COLL_ERR_NETWORK "b has a cluster key, and node keyless has none"

scenario "nothing but the greeting travels readable"
relay_start none
COLL_TOKEN=sesame rank_start "secret@$relayed" 0 2 c
COLL_TOKEN=sesame rank_start "secret@${address[a]}" 1 2 a
job_succeeds secret
kill "$relay"
wait "$relay" || true
(($(wc -c <caller) > 200 && $(wc -c <callee) > 200)) || fail "the relay recorded too little"
if LC_ALL=C grep -qaP 'secret|sesame|\x7f\x00\x00\x01' caller callee; then
    fail "the job's name, its token or a net address was readable"
fi

scenario "a recorded connection does not work again"
port_open a
cat caller >&"$socket" || true
eventually grep -q "nodes c and a have different cluster keys" a.log
exec {socket}>&-

scenario "frames that are changed on the way"
while read -r fault status why; do
    relay_start "$fault"
    join_fails c "$relayed" "$status" "$why"
done <<END
version COLL_ERR_NETWORK node a speaks protocol 99, and node c protocol .*same release
reflect COLL_ERR_NETWORK different cluster keys
flip COLL_ERR_PEER_LOST node a .*changed, repeated or lost
repeat COLL_ERR_PEER_LOST node a .*changed, repeated or lost
truncate COLL_ERR_PEER_LOST node a .*half a message
oversize COLL_ERR_PEER_LOST node a .*oversized message
END

scenario "silence, from either end"
relay_start silence
join_fails hasty "$relayed" COLL_ERR_NETWORK "$relayed: .*stays silent"
port_open hasty
timeout 60 cat <&"$socket" >/dev/null
eventually holds hasty.log "dropped a connection from 127.0.0.1:.*stays silent"

scenario "stray connections"
port_open a
# Bash's own printf writes each line apart, and the daemon hangs up after the first.
env printf 'GET / HTTP/1.1\r\n\r\n' >&"$socket"
eventually grep -q "dropped a connection from .*oversized" a.log
port_open a
printf '\x10\0\0\0ab' >&"$socket"
head -c 1 <&"$socket" >/dev/null
exec {socket}>&-
eventually grep -q "dropped a connection from .*half a message" a.log

scenario "more silent connections than a daemon has descriptors"
enter[cramped]="prlimit --nofile=64"
daemon_start cramped peer_timeout=1h
for _ in {1..80}; do
    port_open cramped
done
job_run "crowded@${address[cramped]}" "a b"
holds cramped.log "too many connections wait to be authenticated"

scenario "a new key counts for new connections"
cp other-key key
kill -HUP "${daemon_pid[a]}"
eventually grep -q reloaded a.log
ping_fails b "${address[a]}" authenticate "different cluster keys"
job_run "rotated@${address[a]}" "foreign a"

loop_finish bystander
daemons_stop
