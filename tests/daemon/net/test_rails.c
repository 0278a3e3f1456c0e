/*
 * Several interfaces. Nodes 0 and 1 each live in a network namespace of this process's own, joined
 * by veth pairs. They vanish with it, and nothing leads out of them.
 */
#include "tests/daemon/net/harness.h"

#include "base/text.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/wait.h>

static int namespaces[2] = {-1, -1};

static void enter(uint32_t node)
{
    if (node < ARRAY_SIZE(namespaces) && setns(namespaces[node], CLONE_NEWNET) < 0)
        abort();
}

/* Runs commands of `ip` or `tc`, one a line. */
static bool try_batch(const char *program, uint32_t node, const char *commands)
{
    int fds[2], status = -1;
    enter(node);
    if (pipe2(fds, O_CLOEXEC) < 0 || write(fds[1], commands, strlen(commands)) < 0)
        abort();
    close(fds[1]);
    pid_t child = fork();
    if (child == 0) {
        dup2(fds[0], STDIN_FILENO);
        execlp(program, program, "-batch", "-", NULL);
        if (!chdir("/sbin"))
            execl(program, program, "-batch", "-", NULL);
        _exit(1);
    }
    close(fds[0]);
    return waitpid(child, &status, 0) == child && status == 0;
}

PRINTF_LIKE(2) static void ip(uint32_t node, const char *format, ...)
{
    char commands[KIB];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(commands, sizeof(commands), format, arguments);
    va_end(arguments);
    assert_true(try_batch("ip", node, commands));
}

static bool namespaces_renew(void)
{
    for (uint32_t node = 0; node < 2; node++) {
        close_fd(&namespaces[node]);
        if (unshare(CLONE_NEWNET) < 0 ||
            (namespaces[node] = open("/proc/thread-self/ns/net", O_RDONLY)) < 0 ||
            !try_batch("ip", node, "link set lo up\n"))
            return false;
    }
    return true;
}

static int setup(void **state)
{
    assert_true(namespaces_renew());
    node_enter = enter;
    return harness_setup_bare(state);
}

#define rails_test(function) cmocka_unit_test_setup_teardown(function, setup, harness_teardown)

static void add_address(uint32_t node, const char *name, const char *address)
{
    ip(node, "address add %s dev %s\nlink set dev %s up\n", address, name, name);
}

static void await_carrier(uint32_t node, const char *name)
{
    enter(node);
    CLEANUP(close_fd) int fd = socket(AF_INET, SOCK_DGRAM, 0);
    struct ifreq request = {0};
    snprintf(request.ifr_name, sizeof(request.ifr_name), "%s", name);
    poll_until(ioctl(fd, SIOCGIFFLAGS, &request) == 0 && (request.ifr_flags & IFF_RUNNING));
}

/* With equal indices at both ends, the kernel would take a second to notice the carrier. */
static void cable(const char *name, const char *address0, const char *address1)
{
    ip(0, "link add name %s index %d type veth peer name %s index %d netns /proc/self/fd/%d\n",
       name, 100 + *name, name, 300 + *name, namespaces[1]);
    add_address(0, name, address0);
    add_address(1, name, address1);
    await_carrier(0, name);
    await_carrier(1, name);
}

/* What is sent there gets no answer, as on a container bridge. */
static void dead_end(uint32_t node, const char *name, const char *address)
{
    ip(node, "link add name %s type veth peer name %s-end\nlink set dev %s-end up\n", name, name,
       name);
    add_address(node, name, address);
    await_carrier(node, name);
}

struct pair {
    struct end *zero, *one;
};

static struct pair pair_open(uint64_t id)
{
    return (struct pair){end_open(id, 2, 0), end_open(id, 2, 1)};
}

static struct pair nodes_start(const char *interfaces)
{
    for (uint32_t node = 0; node < 2; node++) {
        node_open(node, interfaces);
        nets[node]->limits.connect_time = 1000 * SECOND; /* no dead end may be waited for */
    }
    return pair_open(1);
}

static uint32_t paths_in(const struct end *end, enum net_path_state state)
{
    struct net_path paths[NET_MAX_RAILS];
    uint32_t found = 0, count = net_comm_paths(end->net_comm, 1 - end->self, paths);
    for (uint32_t i = 0; i < count; i++)
        found += paths[i].state == state;
    return found;
}

/* One side has called by itself. Traffic before that is over could make the other call too. */
static void expect_paths_up(struct pair pair, uint32_t count)
{
    poll_until(paths_in(pair.zero, NET_PATH_UP) == count &&
               paths_in(pair.one, NET_PATH_UP) == count);
    expect_working(pair.zero, pair.one);
}

/* By the kernel's count, which owes nothing to ours. */
static uint64_t bytes_sent_on(uint32_t node, const char *name)
{
    char line[256];
    uint64_t bytes = 0;
    enter(node);
    FILE *file = fopen("/proc/thread-self/net/dev", "re");
    if (!file)
        abort();
    while (fgets(line, sizeof(line), file)) {
        char *rest = NULL;
        if (strcmp(strtok_r(line, " :", &rest), name) != 0)
            continue;
        for (int column = 0; column <= 8; column++)
            bytes = strtoull(rest, &rest, 10);
    }
    fclose(file);
    return bytes;
}

/* Sends 8 MiB from node 0, and checks how many MiB each cable took. */
static void expect_shares(struct pair pair, uint64_t on_a, uint64_t on_b)
{
    uint64_t a = bytes_sent_on(0, "a"), b = bytes_sent_on(0, "b");
    for (size_t sent = 0; sent < 8 * MIB; sent += LARGE) {
        struct parcel *receive = receive_from(pair.one, 0, sent, LARGE);
        expect_delivered(send_to(pair.zero, 1, sent, LARGE));
        expect_delivered(receive);
    }
    assert_in_range(bytes_sent_on(0, "a") - a, on_a * MIB, (on_a + 1) * MIB);
    assert_in_range(bytes_sent_on(0, "b") - b, on_b * MIB, (on_b + 1) * MIB);
}

static void two_cables(void)
{
    cable("a", "10.1.0.1/24", "10.1.0.2/24");
    cable("b", "10.2.0.1/24", "10.2.0.2/24");
}

static uint32_t rail_named(uint32_t node, const char *name)
{
    uint32_t rail = 0;
    while (strcmp(net_info(nets[node])->rails[rail].name, name) != 0)
        assert_true(++rail < net_info(nets[node])->rail_count);
    return rail;
}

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
    assert_int_equal(paths_in(pair.zero, NET_PATH_SPARE) + paths_in(pair.one, NET_PATH_SPARE), 1);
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

static void a_cable_that_falls_silent_is_left_and_taken_again(UNUSED void **state)
{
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

/* Small chunks stay on one rail, so only a probe can find the others out. */
static void idle_links_end_with_the_one_in_use(UNUSED void **state)
{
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
        rails_test(chunks_take_the_rails_of_their_member),
        rails_test(interfaces_can_be_chosen),
        rails_test(the_most_rails_all_carry_data),
        rails_test(interfaces_that_are_not_used_are_named),
        rails_test(loopback_serves_when_there_is_nothing_else),
        rails_test(tcp_ports_can_be_kept_to_a_range),
        rails_test(dead_ends_are_skipped),
        rails_test(the_error_names_all_that_was_tried),
        rails_test(routes_are_followed_between_subnets),
        rails_test(a_node_with_both_families_calls_in_either),
        rails_test(a_node_with_both_families_answers_in_either),
        rails_test(a_second_family_is_only_a_spare),
        rails_test(one_family_can_be_chosen),
        rails_test(a_second_family_serves_when_the_first_is_silent),
        rails_test(slow_rails_are_only_spares),
        rails_test(a_cable_that_falls_silent_is_left_and_taken_again),
        rails_test(a_cable_that_is_plugged_in_late_is_taken),
        rails_test(idle_links_end_with_the_one_in_use),
        rails_test(a_slow_cable_rests_and_is_tried_again),
        rails_test(a_cable_that_loses_large_packets_gets_no_link),
        rails_test(the_only_cable_may_be_pulled_for_a_while),
        rails_test(a_forgotten_link_is_renewed),
    };
    if (provider_is("shm")) {
        puts("skipped: shm has no interfaces");
        return EXIT_SKIPPED;
    }
    if (!namespaces_renew() || !try_batch("ip", 0, "link add type veth\n")) {
        puts("skipped: cannot make network namespaces with veth; that takes root and iproute2");
        return EXIT_SKIPPED;
    }
    return harness_run(tests, argv);
}
