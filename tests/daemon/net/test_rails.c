/* Which interfaces become rails, and which paths are made between them. */
#include "tests/daemon/net/namespaces.h"

#include "base/text.h"

#include <netinet/in.h>
#include <stdio.h>
#include <string.h>

static void chunks_take_the_rails_of_their_member(UNUSED void **state)
{
    two_cables();
    struct pair pair = nodes_start(NULL);
    assert_int_equal(net_info(nets[0])->rail_count, 2);
    expect_paths_up(pair, 2);
    expect_shares(pair, 4, 4);
    pair.one->net_comm->members->rails = 1U << rail_named(1, "a");
    expect_shares(pair, 8, 0);
    pair.one->net_comm->members->rails = 1U << rail_named(1, "b");
    expect_shares(pair, 0, 8);
    pair.one->net_comm->members->rails = 1U << 9;
    expect_shares(pair, 4, 4);
}

static void interfaces_can_be_chosen(UNUSED void **state)
{
    static const char *const choices[] = {"b",         "^a",          "10.2.*",
                                          "?,^10.1.*", "10.2.0.0/15", "^10.0.0.0/15"};
    two_cables();
    for (size_t i = 0; i < ARRAY_SIZE(choices); i++) {
        node_open(0, choices[i]);
        assert_int_equal(net_info(nets[0])->rail_count, 1);
        assert_string_equal(net_info(nets[0])->rails[0].address, "10.2.0.1");
    }
    node_open(1, NULL);
    struct pair pair = pair_open(1);
    expect_paths_up(pair, 1);
    expect_shares(pair, 0, 8);
}

static void the_most_rails_all_carry_data(UNUSED void **state)
{
    for (int i = 0; i < NET_MAX_RAILS; i++) {
        char name[] = {(char)(i < 26 ? 'a' + i : 'A' + i - 26), '\0'}, addresses[2][32];
        for (int node = 0; node < 2; node++)
            snprintf(addresses[node], sizeof(addresses[node]), "10.%d.0.%d/24", i, node + 1);
        cable(name, addresses[0], addresses[1]);
    }
    struct pair pair = nodes_start(NULL);
    expect_paths_up(pair, NET_MAX_RAILS);
    for (uint64_t label = 0; label < NET_MAX_RAILS; label++) {
        struct parcel *receive = receive_from(pair.one, 0, label, LARGE);
        expect_delivered(send_to(pair.zero, 1, label, LARGE));
        expect_delivered(receive);
    }
    struct net_path paths[NET_MAX_RAILS];
    assert_int_equal(net_comm_paths(pair.zero->net_comm, 1, paths), NET_MAX_RAILS);
    for (int i = 0; i < NET_MAX_RAILS; i++)
        assert_true(paths[i].bytes_written >= LARGE);
}

static void the_rounds_of_an_eager_call_spread_only_in_a_burst(UNUSED void **state)
{
    two_cables();
    struct pair pair = nodes_start(NULL);
    expect_paths_up(pair, 2);
    struct member_state *member = pair.zero->net_comm->members;
    struct op send = {.kind = OP_SEND, .member = member, .chunk.bytes = 16 * KIB};
    node_freeze(0);
    for (int call = 0; call < 2; call++) {
        send.chunk.label.round = 0;
        assert_ptr_equal(route_choose(&send, 3, member->home), member->home);
        send.chunk.label.round = 1;
        assert_int_equal(route_choose(&send, 3, member->home) != member->home, call);
    }
    send.is_in_series = true;
    assert_ptr_equal(route_choose(&send, 3, member->home), member->home);
    send.chunk.label.round = 0;
    assert_ptr_not_equal(route_choose(&send, 3, member->home), member->home);
    node_thaw(0);
}

static void interfaces_that_are_not_used_are_named(UNUSED void **state)
{
    char list[8 * KIB] = "";
    for (int i = 0; i < NET_MAX_RAILS + 2; i++) {
        char name[8], address[32];
        snprintf(name, sizeof(name), "n%d", i);
        snprintf(address, sizeof(address), "10.%d.0.1/24", i);
        dead_end(0, name, address);
    }
    node_open(0, "n*");
    assert_int_equal(net_info(nets[0])->rail_count, NET_MAX_RAILS);
    assert_non_null(
        strstr(net_info(nets[0])->warning, "at most 32 network interfaces, and leaves out n"));
    node_open(0, "n?");
    assert_string_equal(net_info(nets[0])->warning, "");
    for (int i = 0; i < 500; i++)
        text_append(list, sizeof(list), "n%d, ", 532 - i);
    node_open(0, list);
    assert_int_equal(net_info(nets[0])->rail_count, 1);
    assert_string_equal(net_info(nets[0])->rails[0].name, "n33");
    assert_non_null(strstr(net_info(nets[0])->warning, "lists n532, n531, "));
}

static void loopback_serves_when_there_is_nothing_else(UNUSED void **state)
{
    ip(0, "link add unplugged type veth peer name far\n");
    add_address(0, "unplugged", "10.1.0.1/24");
    node_open(0, NULL);
    assert_int_equal(net_info(nets[0])->rail_count, 1);
    assert_string_equal(net_info(nets[0])->rails[0].name, "lo");
}

static void tcp_ports_can_be_kept_to_a_range(UNUSED void **state)
{
    struct error err;
    node_open(0, "127.0.0.1");
    if (nets[0]->rails.of[0].port->fabric)
        skip(); /* the provider reads these variables only once */
    setenv("FI_TCP_PORT_LOW_RANGE", "7500", 1);
    setenv("FI_TCP_PORT_HIGH_RANGE", "7501", 1);
    node_options.tcp_streams = 2;
    node_open(0, "127.0.0.1");
    coll_status status = net_create(&node_options, &nets[1], &err);
    unsetenv("FI_TCP_PORT_LOW_RANGE");
    unsetenv("FI_TCP_PORT_HIGH_RANGE");
    for (uint32_t rail = 0; rail < 2; rail++) {
        struct sockaddr_in address;
        memcpy(&address, nets[0]->profile.rails[rail].address.bytes, sizeof(address));
        assert_int_equal(ntohs(address.sin_port), 7500 + rail);
    }
    assert_int_equal(status, COLL_ERR_NETWORK);
    assert_non_null(strstr(err.text, "in use; check FI_TCP_PORT_LOW_RANGE"));
}

/* One dead end has the same address on both nodes, one seems to be a shared subnet. */
static void add_dead_ends(void)
{
    for (uint32_t node = 0; node < 2; node++) {
        dead_end(node, "dock", "172.17.0.1/16");
        dead_end(node, "void", node ? "10.9.0.2/24" : "10.9.0.1/24");
    }
}

static void dead_ends_are_skipped(UNUSED void **state)
{
    add_dead_ends();
    dead_end(1, "island", "10.8.0.2/24");
    cable("a", "10.1.0.1/24", "10.1.0.2/24");
    struct pair pair = nodes_start(NULL);
    expect_paths_up(pair, 1);
    expect_shares(pair, 8, 0);
}

static void the_error_names_all_that_was_tried(UNUSED void **state)
{
    add_dead_ends();
    dead_end(1, "island", "10.8.0.2/24");
    node_open(0, NULL);
    node_open(1, NULL);
    nets[0]->limits.connect_time = 600 * MILLISECOND; /* for each rail's thread to try at all */
    struct end *zero = end_open(1, 2, 0);
    send_to(zero, 1, 1, 8);
    expect_lost(zero, 1, "(172.17.0.1 from dock)");
    expect_lost(zero, 1, "no answer in time (10.9.0.2 from void)");
    expect_lost(zero, 1, "no rail of this node leads there (10.8.0.2)");
    assert_int_equal(paths_in(zero, NET_PATH_NO_ROUTE), 1);
    assert_int_equal(paths_in(zero, NET_PATH_UNANSWERED), 2);
}

static void routes_are_followed_between_subnets(UNUSED void **state)
{
    add_dead_ends();
    cable("a", "10.1.0.1/24", "10.2.0.2/24");
    ip(0, "route add 10.2.0.0/24 dev a\n");
    ip(1, "route add 10.1.0.0/24 dev a\n");
    expect_paths_up(nodes_start("a,dock"), 1);
}

static void add_ipv6(uint32_t node, const char *name)
{
    ip(node, "address add fd00:%s::%u/64 dev %s nodad\n", name, node + 1, name);
}

/* Node 0 has both families on each cable, and node 1 has one. The caller lays out the paths. */
static void expect_mixed_families_to_link(uint32_t caller)
{
    two_cables();
    add_dead_ends();
    add_ipv6(0, "a");
    add_ipv6(1, "a");
    add_ipv6(0, "b");
    ip(1, "address del 10.1.0.2/24 dev a\n");
    for (uint32_t node = 0; node < 2; node++) {
        node_open(node, NULL);
        nets[node]->limits.spare_time = 1000 * SECOND;
    }
    struct end *first = end_open(1, 2, caller);
    comm_peer_need_link(&first->net_comm->comm_peers[1 - caller]);
    poll_until(paths_in(first, NET_PATH_UP) == 2);
    struct end *second = end_open(1, 2, 1 - caller);
    struct pair pair = {caller ? second : first, caller ? first : second};
    expect_paths_up(pair, 2);
    expect_shares(pair, 4, 4);
}

static void a_node_with_both_families_calls_in_either(UNUSED void **state)
{
    expect_mixed_families_to_link(0);
}

static void a_node_with_both_families_answers_in_either(UNUSED void **state)
{
    expect_mixed_families_to_link(1);
}

static struct pair dual_stack_start(uint64_t spare_time)
{
    two_cables();
    for (uint32_t node = 0; node < 2; node++) {
        add_ipv6(node, "a");
        node_open(node, NULL);
        nets[node]->limits.spare_time = spare_time;
    }
    return pair_open(1);
}

static void a_second_family_is_only_a_spare(UNUSED void **state)
{
    struct pair pair = dual_stack_start(1000 * SECOND);
    expect_paths_up(pair, 2);
    assert_int_equal(paths_in(pair.zero, NET_PATH_SPARE), 1);
    assert_int_equal(paths_in(pair.one, NET_PATH_SPARE), 1);
    expect_shares(pair, 4, 4);
}

static void one_family_can_be_chosen(UNUSED void **state)
{
    static const char *const choices[][2] = {{"*:*", "fd00:a::1"}, {"^*:*", "10.1.0.1"}};
    cable("a", "10.1.0.1/24", "10.1.0.2/24");
    add_ipv6(0, "a");
    for (size_t i = 0; i < ARRAY_SIZE(choices); i++) {
        node_open(0, choices[i][0]);
        assert_string_equal(net_info(nets[0])->rails[0].address, choices[i][1]);
        for (uint32_t rail = 1; rail < net_info(nets[0])->rail_count; rail++)
            assert_string_not_equal(net_info(nets[0])->rails[rail].name, "a");
    }
}

static void a_second_family_serves_when_the_first_is_silent(UNUSED void **state)
{
    cable("a", "10.1.0.1/24", "10.1.0.2/24");
    for (uint32_t node = 0; node < 2; node++) {
        add_ipv6(node, "a");
        ip(node, "neighbour add 10.1.0.%u lladdr 02:00:00:00:00:09 dev a\n", 2 - node);
    }
    expect_paths_up(nodes_start(NULL), 1);
}

/* veth has one speed, so the net addresses are forged. */
static void claim_speeds(uint32_t node, const char *fast)
{
    struct node_profile *profile = &nets[node]->profile;
    for (uint32_t i = 0; i < profile->rail_count; i++)
        profile->rails[i].megabits = i == rail_named(node, fast) ? 100000 : 1000;
    assert_true(node_profile_encode(profile, &net_addresses[node]));
}

static void slow_rails_are_only_spares(UNUSED void **state)
{
    two_cables();
    add_dead_ends();
    for (uint64_t round = 0; round < 2; round++) {
        for (uint32_t node = 0; node < 2; node++) {
            if (nets[node])
                nets[node]->limits.linger_time = 0;
            node_open(node, "a,b,void");
            claim_speeds(node, round ? "void" : "b");
            nets[node]->limits.spare_time = round ? 20 * MILLISECOND : 1000 * SECOND;
        }
        struct pair pair = pair_open(1);
        expect_paths_up(pair, round ? 2 : 1);
        expect_shares(pair, round ? 4 : 0, round ? 4 : 8);
    }
}

int main(UNUSED int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        namespace_test(chunks_take_the_rails_of_their_member),
        namespace_test(interfaces_can_be_chosen),
        namespace_test(the_most_rails_all_carry_data),
        namespace_test(the_rounds_of_an_eager_call_spread_only_in_a_burst),
        namespace_test(interfaces_that_are_not_used_are_named),
        namespace_test(loopback_serves_when_there_is_nothing_else),
        namespace_test(tcp_ports_can_be_kept_to_a_range),
        namespace_test(dead_ends_are_skipped),
        namespace_test(the_error_names_all_that_was_tried),
        namespace_test(routes_are_followed_between_subnets),
        namespace_test(a_node_with_both_families_calls_in_either),
        namespace_test(a_node_with_both_families_answers_in_either),
        namespace_test(a_second_family_is_only_a_spare),
        namespace_test(one_family_can_be_chosen),
        namespace_test(a_second_family_serves_when_the_first_is_silent),
        namespace_test(slow_rails_are_only_spares),
    };
    namespaces_need();
    return harness_run(tests, argv);
}
