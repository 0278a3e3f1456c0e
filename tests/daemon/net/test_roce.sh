#!/usr/bin/env bash
# Daemons and nets on libfabric's verbs provider. scripts/check-rdma runs this in its guest.

# shellcheck source=tests/daemon/cluster/common.sh
source "$(dirname "$0")/../cluster/common.sh"
export COLL_TIMEOUT_MS=120000

card_start() {
    daemon_start "$1" "interfaces=10.77.*.$2" peer_timeout=60s "${@:3}"
}

pinned_kib() {
    awk '/^VmPin/ { print $2 }' "/proc/${daemon_pid[$1]}/status"
}

pins_at_most() {
    (($(pinned_kib "$1") <= $2))
}

pools_are_gone() {
    ctl "$1" topology --json >topology.json && jq -e '.network.pool_bytes == 0' topology.json
}

card_start a 1 "trusted_interfaces=rxe*"
card_start b 2 "trusted_interfaces=rxe*"

scenario "both cards carry RDMA writes"
ctl a ping "${address[b]}" --json >ping.json
is ping.json '.provider == "verbs"'
is ping.json '[.paths[] | select(.state == "up" and (.sealed | not) and .sent_bytes > 0)] | length == 2'

scenario "collectives give right values, and their memory is unpinned"
eventually pools_are_gone a
idle=$(pinned_kib a)
loop_start "whole@${address[a]}" "a b a b"
! pins_at_most a $((idle + 1024)) || fail "the job pinned nothing"
loop_finish whole
eventually pools_are_gone a
pins_at_most a $((idle + 1024)) || fail "$(pinned_kib a) KiB stay pinned, and $idle were before"

scenario "a killed peer is named, and its successor is linked, sealed"
loop_start "doomed@${address[a]}" "a b"
kill -KILL "${daemon_pid[b]}"
job_ends doomed 'COLL_ERR_(PEER_LOST: .*node b|DAEMON)'
card_start b 2
job_run "again@${address[a]}" "a b"
eventually pools_are_gone a
daemons_stop

export COLLD_TEST_INTERFACES=10.77.0.1
scenario "links that are cut are made again"
FI_PROVIDER=verbs test-net-faults one_path_is_made_again

# By default ofi_rxm asks for more completions than Soft-RoCE has.
scenario "connectionless endpoints"
export FI_PROVIDER="verbs;ofi_rxm" FI_UNIVERSE_SIZE=16 FI_OFI_RXM_{RX,TX}_SIZE=1024 FI_OFI_RXM_MSG_{RX,TX}_SIZE=128
test-net-queues
test-net-faults closing_the_net_completes_everything
test-net-faults a_write_that_cannot_be_stopped_fails_its_net_comm
