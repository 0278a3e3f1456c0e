/* Cables that fall silent, slow down, lose packets and come back. */
#include "tests/daemon/net/namespaces.h"

#include <netinet/in.h>
#include <string.h>

static void a_cable_that_falls_silent_is_left_and_taken_again(UNUSED void **state)
{
    if (provider_is("tcp;ofi_rxm")) /* It would hold a write for as long as TCP retries. */
        node_options.trusted_interfaces = NULL;
    two_cables();
    struct pair pair = nodes_start(NULL);
    expect_paths_up(pair, 2);
    nets[0]->limits.silence_time = nets[1]->limits.silence_time = 100 * MILLISECOND;
    ip(0, "neighbour replace 10.2.0.2 lladdr 02:00:00:00:00:09 dev b\n");
    expect_shares(pair, 8, 0);
    nets[0]->limits.silence_time = nets[1]->limits.silence_time = 1000 * SECOND;
    ip(0, "neighbour del 10.2.0.2 dev b\n");
    expect_paths_up(pair, 2);
    expect_shares(pair, 4, 4);
}

static void a_cable_that_is_plugged_in_late_is_taken(UNUSED void **state)
{
    two_cables();
    for (uint32_t node = 0; node < 2; node++)
        node_open(node, NULL);
    ip(0, "route add unreachable 10.2.0.2\n");
    ip(1, "route add unreachable 10.2.0.1\n");
    struct pair pair = pair_open(1);
    poll_until(paths_in(pair.zero, NET_PATH_UP) && paths_in(pair.one, NET_PATH_UP));
    ip(0, "route del 10.2.0.2\n");
    ip(1, "route del 10.2.0.1\n");
    expect_paths_up(pair, 2);
}

/* Of both nodes: the paths that have no link, and will be tried within that time. */
static unsigned calls_due(struct peer *const peers[2], uint64_t within)
{
    unsigned due = 0;
    for (uint32_t node = 0; node < 2; node++) {
        pthread_mutex_lock(&nets[node]->lock);
        list_for_each(struct path, path, &peers[node]->paths, in_peer)
            due += path->live && path->state != NET_PATH_UP &&
                   (path->name || path->deadline < clock_now() + within);
        pthread_mutex_unlock(&nets[node]->lock);
    }
    return due;
}

/* A call on cable b reaches the caller's own host, which refuses it. */
static void cable_b_refuse(const char *verb)
{
    ip(0, "address %s 10.2.0.2/32 dev lo\n", verb);
    ip(1, "address %s 10.2.0.1/32 dev lo\n", verb);
}

static void expect_new_job_to_take_cable_b(struct pair old)
{
    struct peer *peers[] = {old.zero->net_comm->comm_peers[1].peer,
                            old.one->net_comm->comm_peers[0].peer};
    poll_until(paths_in(old.zero, NET_PATH_UP) == 1 && paths_in(old.one, NET_PATH_UP) == 1);
    end_close(old.zero);
    end_close(old.one);
    poll_until(old.zero->closed_count && old.one->closed_count && !calls_due(peers, 100 * SECOND));
    cable_b_refuse("del");
    struct pair pair = pair_open(2);
    expect_paths_up(pair, 2);
    expect_shares(pair, 4, 4);
}

static void nodes_open_patient(void)
{
    if (!provider_is("tcp"))
        skip(); /* Others do not tell a refusal from silence. */
    two_cables();
    for (uint32_t node = 0; node < 2; node++) {
        node_open(node, NULL);
        nets[node]->limits.idle_pause = 1000 * SECOND;
        nets[node]->limits.revive_time = 500 * MILLISECOND;
    }
}

static void a_new_job_ends_the_pause_of_an_idle_path(UNUSED void **state)
{
    nodes_open_patient();
    struct pair pair = pair_open(1);
    expect_paths_up(pair, 2);
    cable_b_refuse("add");
    for (uint32_t node = 0; node < 2; node++)
        node_cut(node, 1U << rail_named(node, "b"));
    expect_new_job_to_take_cable_b(pair);
}

static void a_new_job_tries_a_path_that_was_given_up(UNUSED void **state)
{
    nodes_open_patient();
    cable_b_refuse("add");
    expect_new_job_to_take_cable_b(pair_open(1));
}

static void a_new_job_takes_a_route_that_was_added(UNUSED void **state)
{
    cable("a", "10.1.0.1/24", "10.1.0.2/24");
    cable("b", "10.2.0.1/24", "10.3.0.2/24");
    struct pair pair = nodes_start(NULL);
    expect_paths_up(pair, 1);
    ip(0, "route add 10.3.0.0/24 dev b\n");
    ip(1, "route add 10.2.0.0/24 dev b\n");
    expect_paths_up(pair_open(2), 2);
}

/* Small chunks stay on one rail, so only a probe can find the others out. */
static void idle_links_end_with_the_one_in_use(UNUSED void **state)
{
    if (!provider_is("tcp"))
        skip(); /* Only it has several rails on a cable. */
    two_cables();
    node_options.tcp_streams = 3;
    struct pair pair = nodes_start(NULL);
    expect_paths_up(pair, 6);
    uint32_t home = pair.zero->net_comm->members->home->rail->index;
    const char *name = net_info(nets[0])->rails[home].name;
    nets[0]->limits.silence_time = 300 * MILLISECOND;
    ip(0, "neighbour replace 10.%d.0.2 lladdr 02:00:00:00:00:09 dev %s\n", *name - 'a' + 1, name);
    expect_delivered(send_to(pair.zero, 1, 1, 8));
    expect_delivered(receive_from(pair.one, 0, 1, 8));
    poll_until(paths_in(pair.zero, NET_PATH_UP) == 3);
}

static void pass_until_usable(struct pair pair, uint32_t rails)
{
    for (uint64_t label = 0; pair.one->net_comm->comm_peers[0].peer->usable != rails; label++) {
        struct parcel *receive = receive_from(pair.one, 0, label, LARGE);
        expect_delivered(send_to(pair.zero, 1, label, LARGE));
        expect_delivered(receive);
        settle();
    }
}

/* The receiver chooses, though only the sender can tell. */
static void a_slow_cable_rests_and_is_tried_again(UNUSED void **state)
{
    two_cables();
    struct pair pair = nodes_start(NULL);
    expect_paths_up(pair, 2);
    if (!try_batch("tc", 0, "qdisc add dev b root tbf rate 20mbit burst 32k latency 1s\n"))
        skip();
    nets[0]->limits.sample_time = 20 * MILLISECOND;
    pass_until_usable(pair, 1U << rail_named(1, "a"));
    nets[0]->limits.sample_time = NEVER;
    pass_until_usable(pair, 3);
}

/* As with a switch whose MTU is too small. Such a link would come up and fall silent for ever. */
static void a_cable_that_loses_large_packets_gets_no_link(UNUSED void **state)
{
    cable("a", "10.1.0.1/24", "10.1.0.2/24");
    ip(0, "link set dev a mtu 9000\n");
    ip(1, "link set dev a mtu 9000\n");
    if (!try_batch("tc", 0, "qdisc add dev a root tbf rate 1gbit burst 8k latency 1s\n"))
        skip();
    node_open(0, NULL);
    node_open(1, NULL);
    if (!net_info(nets[0])->connected)
        skip(); /* Nothing tells it that a small packet would get through. */
    struct end *zero = NULL;
    for (uint64_t id = 1; !zero || !strstr(zero->fault.err.text, "check the MTU"); id++) {
        nets[0]->limits.connect_time = id * 100 * MILLISECOND; /* a busy machine needs longer */
        zero = end_open(id, 2, 0);
        send_to(zero, 1, 1, 8);
        expect_lost(zero, 1, "(10.1.0.2 from a)");
    }
}

static void the_only_cable_may_be_pulled_for_a_while(UNUSED void **state)
{
    cable("a", "10.1.0.1/24", "10.1.0.2/24");
    struct pair pair = nodes_start(NULL);
    expect_paths_up(pair, 1);
    nets[0]->limits.silence_time = nets[1]->limits.silence_time = 100 * MILLISECOND;
    ip(0, "link set dev a down\n");
    struct parcel *all[] = {send_to(pair.zero, 1, 1, 8), receive_from(pair.one, 0, 1, 8),
                            send_to(pair.one, 0, 2, LARGE), receive_from(pair.zero, 1, 2, LARGE)};
    poll_until(paths_in(pair.zero, NET_PATH_UP) == 0);
    ip(0, "link set dev a up\n");
    for (size_t i = 0; i < ARRAY_SIZE(all); i++)
        expect_delivered(all[i]);
}

/* As a firewall does that has forgotten an idle connection: it drops only that one's packets. */
static void a_forgotten_link_is_renewed(UNUSED void **state)
{
    cable("a", "10.1.0.1/24", "10.1.0.2/24");
    struct pair pair = nodes_start(NULL);
    if (!provider_is("tcp"))
        skip(); /* The provider would own the sockets. */
    expect_paths_up(pair, 1);
    nets[0]->limits.silence_time = nets[1]->limits.silence_time = 100 * MILLISECOND;
    uint32_t forgotten = 0;
    for (int fd = 0; fd < 1024; fd++) {
        struct sockaddr_in own = {0}, far = {0};
        int keeps_alive = 0;
        if (getsockname(fd, (void *)&own, &(socklen_t){sizeof(own)}) || own.sin_family != AF_INET ||
            getpeername(fd, (void *)&far, &(socklen_t){sizeof(far)}))
            continue;
        getsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &keeps_alive, &(socklen_t){sizeof(int)});
        assert_true(keeps_alive);
        ip(ntohl(own.sin_addr.s_addr) % 256 - 1,
           "rule add ipproto tcp sport %u dport %u blackhole\n", ntohs(own.sin_port),
           ntohs(far.sin_port));
        forgotten++;
    }
    assert_true(forgotten >= 2);
    struct parcel *send = send_to(pair.zero, 1, 1, LARGE);
    expect_delivered(receive_from(pair.one, 0, 1, LARGE));
    expect_delivered(send);
    assert_true(net_rail_faults(nets[0], 0) + net_rail_faults(nets[1], 0) > 0);
}

int main(UNUSED int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        namespace_test(a_cable_that_falls_silent_is_left_and_taken_again),
        namespace_test(a_cable_that_is_plugged_in_late_is_taken),
        namespace_test(a_new_job_ends_the_pause_of_an_idle_path),
        namespace_test(a_new_job_tries_a_path_that_was_given_up),
        namespace_test(a_new_job_takes_a_route_that_was_added),
        namespace_test(idle_links_end_with_the_one_in_use),
        namespace_test(a_slow_cable_rests_and_is_tried_again),
        namespace_test(a_cable_that_loses_large_packets_gets_no_link),
        namespace_test(the_only_cable_may_be_pulled_for_a_while),
        namespace_test(a_forgotten_link_is_renewed),
    };
    namespaces_need();
    return harness_run(tests, argv);
}
