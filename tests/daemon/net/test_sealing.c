/* What sealed paths show and withstand. All links between nodes 0 and 1 pass through a relay here.
 */
#include "tests/daemon/net/harness.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <string.h>

#define MOST_SOCKETS 1024
#define RECORD_HEADER_BYTES 8

static struct {
    struct pollfd fds[MOST_SOCKETS]; /* a listener for each node, and then pairs */
    size_t count;
    uint8_t seen[4 * MIB];
    size_t seen_bytes;
    size_t flip_in, flip_at; /* the next record of that length, if it comes by itself */
} relay;

static const struct sockaddr *address_of(uint32_t node)
{
    static struct sockaddr_in address;
    memcpy(&address, nets[node]->profile.rails[0].address.bytes, sizeof(address));
    return (const struct sockaddr *)&address;
}

static void relay_stand_in_for(uint32_t node)
{
    struct node_profile profile = nets[node]->profile;
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    if (fd < 0 || bind(fd, (struct sockaddr *)&address, sizeof(address)) || listen(fd, 16) ||
        getsockname(fd, (struct sockaddr *)&address, &(socklen_t){sizeof(address)}))
        abort();
    relay.fds[node] = (struct pollfd){.fd = fd, .events = POLLIN};
    memcpy(profile.rails[0].address.bytes, &address, sizeof(address));
    node_profile_encode(&profile, &net_addresses[node]);
}

static void relay_accept(uint32_t node)
{
    size_t at = 2;
    while (at < relay.count && relay.fds[at].fd >= 0)
        at += 2;
    int pair[] = {accept4(relay.fds[node].fd, NULL, NULL, 0), socket(AF_INET, SOCK_STREAM, 0)};
    if (at == MOST_SOCKETS || pair[0] < 0 || pair[1] < 0 ||
        connect(pair[1], address_of(node), sizeof(struct sockaddr_in)))
        abort();
    for (size_t i = 0; i < 2; i++) {
        setsockopt(pair[i], IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
        relay.fds[at + i] = (struct pollfd){.fd = pair[i], .events = POLLIN};
    }
    relay.count = max_u64(relay.count, at + 2);
}

static void relay_forward(size_t from)
{
    uint8_t *data = relay.seen + relay.seen_bytes;
    assert_true(relay.seen_bytes + 64 * KIB < sizeof(relay.seen));
    ssize_t bytes = read(relay.fds[from].fd, data, 64 * KIB);
    if (relay.flip_in && (size_t)bytes == relay.flip_in) {
        data[relay.flip_at] ^= 1 << relay.flip_at % 8;
        relay.flip_in = 0;
    }
    relay.seen_bytes += bytes > 0 ? (size_t)bytes : 0;
    if (bytes > 0 && send(relay.fds[from ^ 1].fd, data, (size_t)bytes, MSG_NOSIGNAL) == bytes)
        return;
    close_fd(&relay.fds[from].fd);
    close_fd(&relay.fds[from ^ 1].fd);
}

static void relay_poll(void)
{
    poll(relay.fds, relay.count, 0);
    for (size_t i = 0, count = relay.count; i < count; i++) {
        if (relay.fds[i].fd >= 0 && relay.fds[i].revents && i < 2)
            relay_accept((uint32_t)i);
        else if (relay.fds[i].fd >= 0 && relay.fds[i].revents)
            relay_forward(i);
    }
}

#define relay_until(condition) poll_until((relay_poll(), (condition)))

static struct end *zero, *one;

static void nodes_start(const char *zero_trusts, const char *one_trusts)
{
    for (uint32_t node = 0; node < 2; node++) {
        node_options.trusted_interfaces = node ? one_trusts : zero_trusts;
        node_open(node, "127.0.0.1");
        nets[node]->limits.linger_time = 0;
        relay_stand_in_for(node);
    }
    relay.count = 2;
    relay.seen_bytes = 0;
    relay.flip_in = 0;
    zero = end_open(1, 2, 0);
    one = end_open(1, 2, 1);
    relay_until(zero->net_comm->comm_peers[1].peer->usable &&
                one->net_comm->comm_peers[0].peer->usable);
}

static int teardown(void **state)
{
    for (size_t i = 0; i < relay.count; i++)
        close_fd(&relay.fds[i].fd);
    return harness_teardown(state);
}

#define relay_test(function) cmocka_unit_test_setup_teardown(function, harness_setup_bare, teardown)

static struct parcel *pass(uint64_t label, size_t bytes, bool may_be_eager)
{
    struct parcel *send = parcel_new(zero, 1, label, bytes, true);
    struct parcel *receive = parcel_new(one, 0, label, bytes, false);
    send->transfer.chunk.eager = receive->transfer.chunk.eager = may_be_eager;
    parcel_post(receive);
    parcel_post(send);
    relay_until((send->done_count && receive->done_count) || zero->fault_count || one->fault_count);
    if (zero->fault_count || one->fault_count)
        fail_msg("%s%s", zero->fault.err.text, one->fault.err.text);
    expect_delivered(send);
    expect_delivered(receive);
    return receive;
}

static bool was_seen(const void *data, size_t bytes)
{
    return memmem(relay.seen, relay.seen_bytes, data, bytes);
}

static void expect_readable(bool readable)
{
    struct net_path paths[NET_MAX_RAILS];
    assert_int_equal(was_seen(pass(1, 32, true)->transfer.data, 16), readable);
    assert_int_equal(was_seen(pass(3, 20000, true)->transfer.data, 16), readable);
    assert_int_equal(was_seen(pass(2, LARGE, false)->transfer.data, 16), readable);
    assert_int_equal(net_comm_paths(zero->net_comm, 1, paths), 1);
    assert_int_equal(paths[0].sealed, !readable);
    assert_int_equal(net_find_distrusted_path(nets[0], paths),
                     !readable && net_info(nets[0])->rails[0].trusted);
    assert_false(net_find_distrusted_path(nets[1], paths));
    for (uint32_t node = 0; node < 2; node++)
        assert_false(was_seen(nets[node]->profile.auth_token, WIRE_AUTH_TOKEN_BYTES));
}

static void nothing_is_readable_by_default(UNUSED void **state)
{
    nodes_start(NULL, NULL);
    expect_readable(false);
}

static void one_end_cannot_trust_a_path_alone(UNUSED void **state)
{
    nodes_start("lo", "eth*");
    expect_readable(false);
}

static void a_path_that_both_trust_is_plain(UNUSED void **state)
{
    nodes_start("lo", "127.0.0.0/8");
    expect_readable(true);
}

static void a_flipped_bit_costs_only_the_link(UNUSED void **state)
{
    enum { GREETING = RECORD_HEADER_BYTES + WIRE_LINK_BYTES };
    enum {
        AROUND = RECORD_HEADER_BYTES + WIRE_PACKET_HEADER_BYTES + SEAL_TAG_BYTES,
        LAST_PIECE = 30000
    };
    static const struct {
        size_t packet_bytes, step, chunk_bytes;
        bool at_start;
    } cases[] = {
        {AROUND + 58 + 8, 1, 8, false},            /* eager */
        {AROUND + 79, 7, LARGE, false},            /* a CTS */
        {AROUND + 62, 7, LARGE, false},            /* DONE */
        {AROUND + 9 + LAST_PIECE, 3001, 0, false}, /* a piece */
        {LINK_PRIVATE_DATA_BYTES, 5, 8, true},
        {GREETING + SEAL_HELLO_BYTES, 4, 8, true},
        {GREETING + SEAL_PROOF_BYTES, 13, 8, true},
    };
    uint64_t label = 0, flips = 0;
    nodes_start(NULL, NULL);
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        for (relay.flip_at = 0; relay.flip_at < cases[i].packet_bytes; flips++) {
            relay.flip_in = cases[i].packet_bytes == GREETING + SEAL_HELLO_BYTES
                                ? GREETING + WIRE_PADDED_HELLO_BYTES
                                : cases[i].packet_bytes;
            for (; relay.flip_in; relay.seen_bytes = 0) {
                if (cases[i].at_start)
                    node_cut(0, 1);
                pass(label++, cases[i].chunk_bytes ? cases[i].chunk_bytes : LAST_PIECE,
                     cases[i].chunk_bytes);
            }
            harness_forget_parcels();
            relay.flip_at += cases[i].step;
        }
    }
    relay_until(net_rail_faults(nets[0], 0) + net_rail_faults(nets[1], 0) >= flips);
}

static void handshake(struct seal seals[2], const uint8_t *token, const uint8_t *other_token)
{
    static const uint8_t request[LINK_PRIVATE_DATA_BYTES];
    seal_start(&seals[0], true, false, token, request);
    seal_start(&seals[1], false, false, other_token, request);
    for (int side = 0; side < 2; side++)
        assert_true(seal_agree(&seals[side], seals[!side].hello, SEAL_HELLO_BYTES));
}

static void packet_seal(struct seal *seal, uint8_t packet[1 + SEAL_TAG_BYTES])
{
    *packet = 'x';
    assert_true(seal_close(seal, packet, 1));
}

static void keys_are_fresh_and_packets_keep_their_places(UNUSED void **state)
{
    static const uint8_t tokens[2][WIRE_AUTH_TOKEN_BYTES] = {{1}, {2}};
    struct seal first[2] = {0}, second[2] = {0}, stranger[2] = {0};
    uint8_t packet[1 + SEAL_TAG_BYTES], copy[sizeof(packet)];
    handshake(first, tokens[0], tokens[0]);
    handshake(second, tokens[0], tokens[0]);
    handshake(stranger, tokens[0], tokens[1]);
    assert_true(seal_is_proven(&first[1], first[0].proof, SEAL_PROOF_BYTES));
    assert_false(seal_is_proven(&first[1], first[1].proof, SEAL_PROOF_BYTES));
    assert_false(seal_is_proven(&second[1], first[0].proof, SEAL_PROOF_BYTES));
    assert_false(seal_is_proven(&stranger[1], stranger[0].proof, SEAL_PROOF_BYTES));
    packet_seal(&first[0], packet);
    assert_false(seal_open(&second[1], memcpy(copy, packet, sizeof(copy)), 1));
    assert_false(seal_open(&first[0], memcpy(copy, packet, sizeof(copy)), 1));
    assert_true(seal_open(&first[1], memcpy(copy, packet, sizeof(copy)), 1) && *copy == 'x');
    assert_false(seal_open(&first[1], memcpy(copy, packet, sizeof(copy)), 1));

    first[0].out.packets = first[1].in.packets = UINT32_MAX; /* just before the key is renewed */
    for (int i = 0; i < 2; i++) {
        packet_seal(&first[0], packet);
        uint8_t key[SEAL_KEY_BYTES];
        memcpy(key, first[1].in.key, sizeof(key));
        assert_true(seal_open(&first[1], packet, 1));
        assert_int_equal(memcmp(key, first[1].in.key, sizeof(key)) != 0, i);
    }
    for (int side = 0; side < 2; side++) {
        seal_clear(&first[side]);
        seal_clear(&second[side]);
        seal_clear(&stranger[side]);
    }
}

static void a_gap_is_sealed_as_if_it_were_filled(UNUSED void **state)
{
    static const uint8_t token[WIRE_AUTH_TOKEN_BYTES];
    struct seal seals[2] = {0};
    uint8_t plain[KIB], packet[sizeof(plain) + SEAL_TAG_BYTES];
    handshake(seals, token, token);
    for (size_t i = 0; i < sizeof(plain); i++)
        plain[i] = (uint8_t)hash_mix(0, i);
    for (size_t at = 0; at < 34; at++) {
        for (size_t bytes = 0; bytes < 900; bytes += bytes < 50 ? 1 : 97) {
            size_t length = at + bytes + at % 3 * 9;
            memcpy(packet, plain, length);
            memset(packet + at, 0, bytes);
            assert_true(seal_close_gap(&seals[0], packet, length,
                                       (struct packet_gap){at, bytes, plain + at}));
            assert_true(seal_open(&seals[1], packet, length));
            assert_int_equal(memcmp(packet, plain, length), 0);
        }
    }
    seal_clear(&seals[0]);
    seal_clear(&seals[1]);
}

int main(UNUSED int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        relay_test(nothing_is_readable_by_default),
        relay_test(one_end_cannot_trust_a_path_alone),
        relay_test(a_path_that_both_trust_is_plain),
        relay_test(a_flipped_bit_costs_only_the_link),
        cmocka_unit_test(keys_are_fresh_and_packets_keep_their_places),
        cmocka_unit_test(a_gap_is_sealed_as_if_it_were_filled),
    };
    return harness_run(tests, argv);
}
