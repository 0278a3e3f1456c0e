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

/* Nor is the time in which a daemon itself did not run held against its peers. */
static void idle_links_stay_up(UNUSED void **state)
{
    struct end *zero = end_open(1, 2, 0), *one = end_open(1, 2, 1);
    expect_working(zero, one);
    node_set_heartbeat(0, QUICK_HEARTBEAT);
    node_set_heartbeat(1, QUICK_HEARTBEAT);
    node_freeze(0);
    node_freeze(1);
    usleep(12 * QUICK_HEARTBEAT / MICROSECOND);
    node_thaw(0);
    node_thaw(1);
    usleep(15 * QUICK_HEARTBEAT / MICROSECOND);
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
    node_freeze(1);
    struct parcel *pending[] = {send_to(zero, 1, 1, ENORMOUS), receive_from(zero, 1, 2, LARGE),
                                receive_from(zero, 2, 3, 8), send_to(zero, 1, 4, LARGE)};
    settle();
    nets[0]->limits.linger_time = 20 * MILLISECOND;
    node_close(0);
    for (size_t i = 0; i < ARRAY_SIZE(pending); i++)
        assert_true(pending[i]->done_count == 1 && !pending[i]->delivered);
    assert_int_equal(zero->fault_count, 0);
    node_thaw(1);
    node_set_heartbeat(1, QUICK_HEARTBEAT);
    expect_lost(one, 0, "the link ended");
}

static void failed_link_is_made_again(UNUSED void **state)
{
    for (uint64_t id = 0; id < 8; id += 2) {
        struct end *zero = end_open(id, 2, 0), *one = end_open(id, 2, 1);
        expect_working(zero, one);
        struct parcel *pending[] = {receive_from(zero, 1, 1, LARGE), receive_from(one, 0, 1, 8)};
        node_cut(id / 2 % 2, UINT32_MAX);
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
        poll_until(zero->closed_count);
    }
    net_addresses[1] = *net_address(nets[1]);
    expect_working(end_open(2, 2, 0), end_open(2, 2, 1));
}

static void transfers_with_wrong_ranks_fail_their_net_comm(UNUSED void **state)
{
    for (uint32_t other = 0; other <= 2; other += 2) {
        struct end *end = end_open(other, 2, 0);
        expect_undelivered(send_to(end, other, 1, 8));
        assert_int_equal(end->fault_count, 1);
        assert_int_equal(end->fault.kind, NET_FAULT_MEMBER);
    }
}

static void expect_refused(uint64_t id, uint32_t self, const char *why)
{
    struct error err = {0};
    assert_int_not_equal(end_try_open(end_new(self), id, NODES, -1, &err), COLL_OK);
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
        net_test(idle_links_stay_up),
        net_test(closing_the_net_completes_everything),
        net_test(failed_link_is_made_again),
        net_test(wrong_auth_token_is_refused),
        net_test(transfers_with_wrong_ranks_fail_their_net_comm),
        net_test(invalid_net_comms_are_refused),
    };
    return harness_run(tests, argv);
}
