/* Links that fail, and callers who pass nonsense. */
#include "tests/daemon/net/harness.h"

#include <string.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#include <stdlib.h>

/* The provider's record of a socket that it leaves is lost with it, and has no name to match. */
__attribute__((visibility("default"))) const char *__lsan_default_suppressions(void)
{
    const char *provider = getenv("FI_PROVIDER");
    return provider && strstr(provider, "ofi_rxm") ? "leak:libfabric.so\n" : "";
}
#endif

/* Nodes 0 and 2 have CTS frames out, writes under way and writes to come when node 1 is lost. */
static void losing_one_peer_spares_the_others(UNUSED void **state)
{
    struct end *zero = end_open(1, 3, 0), *two = end_open(1, 3, 2);
    struct end *doomed = end_open(2, 2, 0), *one = end_open(2, 2, 1);
    struct parcel *all[3 * 8];
    size_t count = 0;
    for (uint64_t round = 0; round < 3; round++) {
        expect_working(doomed, one);
        struct parcel *lost = receive_from(doomed, 1, 1, LARGE);
        all[count++] = receive_from(zero, 2, 1, LARGE);
        all[count++] = receive_from(two, 0, 1, LARGE);
        all[count++] = receive_from(zero, 2, 2, 5 * MIB);
        all[count++] = receive_from(two, 0, 2, 5 * MIB);
        settle();
        all[count++] = send_to(zero, 2, 2, 5 * MIB);
        all[count++] = send_to(two, 0, 2, 5 * MIB);
        for (uint64_t polls = 0; polls < round; polls++)
            harness_poll();
        peer_cut(doomed->net_comm->comm_peers[1].peer, "test");
        expect_undelivered(lost);
        /* Node 2's rxm may be calling the endpoint that node 0 replaces. */
        sockets_left_by_provider += provider_is("tcp;ofi_rxm");
        all[count++] = send_to(zero, 2, 1, LARGE);
        all[count++] = send_to(two, 0, 1, LARGE);
        for (size_t i = 0; i < count; i++)
            expect_delivered(all[i]);
        poll_until(one->net_comm->comm_peers[0].broken);
        doomed = end_open(3 + round, 2, 0);
        one = end_open(3 + round, 2, 1);
    }
    assert_int_equal(zero->lost_count + two->lost_count, 0);
}

/* Nor is the time in which a daemon itself did not run held against its peers. */
static void idle_links_stay_up(UNUSED void **state)
{
    struct end *zero = end_open(1, 2, 0), *one = end_open(1, 2, 1);
    expect_working(zero, one);
    node_set_heartbeat(0, QUICK_HEARTBEAT);
    node_set_heartbeat(1, QUICK_HEARTBEAT);
    usleep(12 * QUICK_HEARTBEAT / MICROSECOND);
    for (uint64_t end = clock_now() + 15 * QUICK_HEARTBEAT; clock_now() < end;)
        if (!harness_poll())
            usleep(200);
    node_set_heartbeat(0, SECOND);
    node_set_heartbeat(1, SECOND);
    expect_working(zero, one);
}

static void closing_the_net_completes_everything(UNUSED void **state)
{
    struct end *zero = end_open(1, 3, 0), *one = end_open(1, 3, 1);
    expect_working(zero, one);
    receive_from(one, 0, 1, ENORMOUS);
    settle();
    struct parcel *pending[] = {send_to(zero, 1, 1, ENORMOUS), receive_from(zero, 1, 2, LARGE),
                                receive_from(zero, 2, 3, 8), send_to(zero, 1, 4, LARGE)};
    net_poll(nets[0]);
    nets[0]->limits.linger_time = 20 * MILLISECOND;
    node_close(0);
    for (size_t i = 0; i < ARRAY_SIZE(pending); i++)
        assert_true(pending[i]->done_count == 1 && !pending[i]->delivered);
    assert_int_equal(zero->lost_count, 0);
    node_set_heartbeat(1, QUICK_HEARTBEAT);
    expect_lost(one, 0, "the link ended");
}

static void failed_link_is_made_again(UNUSED void **state)
{
    for (uint64_t id = 0; id < 8; id += 2) {
        struct end *zero = end_open(id, 2, 0), *one = end_open(id, 2, 1);
        expect_working(zero, one);
        struct parcel *pending[] = {receive_from(zero, 1, 1, LARGE), receive_from(one, 0, 1, 8)};
        peer_cut(id % 4 ? zero->net_comm->comm_peers[1].peer : one->net_comm->comm_peers[0].peer,
                 "test");
        expect_undelivered(pending[0]);
        expect_undelivered(pending[1]);
        expect_lost(zero, 1, "the link ended");
        expect_lost(one, 0, "the link ended");
    }
}

static void wrong_auth_token_is_refused(UNUSED void **state)
{
    for (size_t i = 0; i < WIRE_AUTH_TOKEN_BYTES; i += WIRE_AUTH_TOKEN_BYTES - 1) {
        struct node_profile profile;
        assert_true(node_profile_decode(net_address(nets[1]), &profile));
        profile.auth_token[i] ^= 1;
        node_profile_encode(&profile, &net_addresses[1]);
        struct end *zero = end_open(1, 2, 0);
        expect_undelivered(send_to(zero, 1, 1, 8));
        expect_lost(zero, 1, "refused our auth token");
        assert_int_equal(nets[1]->peers.node_count, 0);
        end_close(zero);
    }
    net_addresses[1] = *net_address(nets[1]);
    expect_working(end_open(2, 2, 0), end_open(2, 2, 1));
}

static void unclaimed_data_is_bounded(UNUSED void **state)
{
    struct end *zero = end_open(1, 2, 0), *one = end_open(1, 2, 1);
    struct end *flooder = end_open(2, 2, 0), *flooded = end_open(2, 2, 1);
    nets[1]->limits.held_bytes = MIB;
    for (uint64_t label = 0; label < 2 * MIB / NET_EAGER_BYTES; label++)
        send_to(flooder, 1, label, NET_EAGER_BYTES);
    expect_lost(flooded, 0, "too much");
    expect_working(zero, one);
    assert_in_range(flooded->net_comm->held_bytes, MIB, MIB + 2 * NET_EAGER_BYTES);
}

static void a_incast_may_wait_for_a_late_node(UNUSED void **state)
{
    enum { INCAST = 512, ROUNDS = 4 };
    struct end *early = end_open(1, 2, 0), *late = end_open(1, 2, 1);
    /* Nodes of different releases must agree on these. */
    assert_int_equal(net_comm_expect_incast(late->net_comm, 4096), 16 * KIB);
    assert_int_equal(net_comm_expect_incast(late->net_comm, 4097), 4 * KIB);
    assert_int_equal(net_comm_expect_incast(late->net_comm, 256 * 16384UL), 64);

    const size_t bytes = 64;
    nets[1]->limits.held_bytes = 256 * KIB;
    net_comm_expect_incast(late->net_comm, INCAST);
    for (uint64_t label = 0; label < (uint64_t)INCAST * ROUNDS; label++)
        send_to(early, 1, label, bytes);
    poll_until(late->net_comm->held_bytes > 256 * KIB);
    settle();
    for (uint64_t label = 0; label < (uint64_t)INCAST * ROUNDS; label++)
        expect_delivered(receive_from(late, 0, label, bytes));
}

static void invalid_transfers_fail_their_net_comm(UNUSED void **state)
{
    struct parcel *parcels[] = {parcel_new(0, 1, 8, true, true), parcel_new(2, 1, 8, true, true),
                                parcel_new(1, 1, 0, false, true),
                                parcel_new(1, 1, NET_EAGER_BYTES + 1, true, true)};
    for (size_t i = 0; i < ARRAY_SIZE(parcels); i++) {
        struct end *end = end_open(i, 2, 0);
        net_send(end->net_comm, &parcels[i]->transfer);
        assert_int_equal(parcels[i]->done_count + end->lost_count, 0);
        expect_undelivered(parcels[i]);
        expect_lost(end, parcels[i]->transfer.node, "a transfer");
    }
    settle();
}

static void expect_refused(uint64_t id, uint32_t self, const char *why)
{
    struct net_comm *net_comm = NULL;
    struct error err = {0};
    assert_int_not_equal(
        net_comm_open(nets[0], id, net_addresses, NODES, self, NULL, NULL, &net_comm, &err),
        COLL_OK);
    assert_non_null(strstr(err.text, why));
    assert_int_equal(nets[0]->peers.node_count, 0);
}

static void invalid_net_comms_are_refused(UNUSED void **state)
{
    end_open(1, 1, 0);
    expect_refused(1, 0, "already open");
    expect_refused(2, NODES, "not one of");
    net_addresses[2] = net_addresses[1];
    expect_refused(2, 0, "node 2 repeats");
    net_addresses[2] = net_addresses[0];
    expect_refused(2, 0, "node 2 is this daemon");
    net_addresses[2] = (struct net_address){0};
    expect_refused(2, 0, "node 2 has a malformed");

    struct node_profile profile = nets[2]->profile;
    profile.rails[0].address.length = LINK_ADDRESS_BYTES + 1;
    node_profile_encode(&profile, &net_addresses[2]);
    expect_refused(2, 0, "node 2 has a malformed");
    for (profile.rail_count = 0; profile.rail_count <= NET_MAX_RAILS + 1;
         profile.rail_count += NET_MAX_RAILS + 1) {
        node_profile_encode(&profile, &net_addresses[2]);
        expect_refused(2, 0, "node 2 has a malformed");
    }
    profile = nets[2]->profile;
    strcpy(profile.provider, "other");
    node_profile_encode(&profile, &net_addresses[2]);
    expect_refused(2, 0, "provider \"other\"");
    profile.version++;
    node_profile_encode(&profile, &net_addresses[2]);
    expect_refused(2, 0, "speaks version");
}

int main(UNUSED int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        net_test(losing_one_peer_spares_the_others),
        net_test(idle_links_stay_up),
        net_test(closing_the_net_completes_everything),
        net_test(failed_link_is_made_again),
        net_test(wrong_auth_token_is_refused),
        net_test(unclaimed_data_is_bounded),
        net_test(a_incast_may_wait_for_a_late_node),
        net_test(invalid_transfers_fail_their_net_comm),
        net_test(invalid_net_comms_are_refused),
    };
    return harness_run(tests, argv);
}
