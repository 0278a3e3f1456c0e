#!/usr/bin/env bash
# What a second user of the machine can get a daemon to do. Everything stays on loopback.
# shellcheck source=tests/daemon/cluster/common.sh
source "$(dirname "$0")/common.sh"

other=(setpriv --reuid 65534 --regid 65534 --clear-groups)
"${other[@]}" true 2>/dev/null || skip "only root can act as two users"
# The build folder may be closed to that user.
programs=$(dirname "$(command -v colld)")
mkdir bin lib
cp "$programs"/{colld,colld-ctl,test-cluster-rank} bin
cp -P "$programs"/../lib/libcollclient.so* lib
chmod 1777 .
PATH=$folder/bin:$PATH
export LD_LIBRARY_PATH=$folder/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}

# other_joins DAEMON HOST: a job of one rank, as the other user.
other_joins() {
    COLLD_SOCKET=$1.sock COLL_JOB=job@$2 COLL_RANK=0 COLL_SIZE=1 "${other[@]}" test-cluster-rank || true
}

other_pings() {
    "${other[@]}" colld-ctl --socket "$1.sock" ping "$2" 2>&1 || true
}

scenario "without a key, only daemons of one user work together"
daemon_start a key_file=none
daemon_start b key_file=none
enter[foreign]=${other[*]}
daemon_start foreign key_file=none
job_run "same@${address[a]}" "a b"
join_fails a "${address[foreign]}" COLL_ERR_NETWORK "does not run as the same user"
ping_fails foreign "${address[a]}" authenticate
eventually grep -q "dropped a connection .* does not run as the same user" a.log

scenario "another user's client is held to the ports of daemons"
daemon_start keyed
daemon_start node "listen=127.0.0.2:${address[keyed]##*:}"
relay_start silence
silent=$relayed
other_joins node "$silent" >join.out
other_joins node "${address[keyed]},$silent" >>join.out
other_pings node "$silent" >>join.out
(($(grep -c "does not connect to port ${silent##*:}; .* peer_ports" join.out) == 3)) ||
    fail "that port was not refused"
[[ ! -e caller ]] || fail "the daemon connected to it"
other_joins node "${address[keyed]}" >join.out
holds join.out "is right"
other_pings node "${address[keyed]}" >ping.out
holds ping.out "measure +ok"

scenario "a closed port, a silent one and another service look the same"
closed=${address[b]}
daemon_stop b
relay_start garbage
daemon_start open connect_timeout=1s "peer_ports=${closed##*:}, ${silent##*:}, ${relayed##*:}"
garbled=$relayed
joiners=()
for target in closed silent garbled; do
    other_joins open "${!target}" | sed "s/${!target}/X/" >$target.out &
    joiners+=($!)
done
wait "${joiners[@]}"
holds closed.out "COLL_ERR_NETWORK: .* at X: no colld answers there"
cmp closed.out silent.out
cmp closed.out garbled.out
holds open.log "$closed: connection refused" "$garbled: .*oversized"

scenario "in a ping too, except for an administrator"
relay_start garbage
daemon_start wide peer_ports=1024-65535
other_pings wide "$closed" | sed "s/$closed/X/" >closed.out &
pinger=$!
other_pings wide "$relayed" | sed "s/$relayed/X/" >garbled.out
wait $pinger
holds closed.out "connect +failed: no colld answers there"
cmp closed.out garbled.out
ping_fails wide "$closed" connect "connection refused"

scenario "a colld that does not suit is named"
other_joins wide "${address[a]}" >join.out
holds join.out "node wide has a cluster key, and node a has none"

daemons_stop
