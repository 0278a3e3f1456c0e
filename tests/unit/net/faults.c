/* Peers that die, stop or leave, and callers who pass nonsense. */
#include "tests/unit/net/harness.h"

#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#define CHILD_CHANNELS 3
#define CHILD_SENDS 300

static pid_t child;

/* Node 1. Offers to receive on channel 1 and sends on channel 0; then leaves, or polls for ever. */
static void child_run(int fd, bool leaves)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    setenv("CMOCKA_TEST_ABORT", "1", 1);
    memset((void *)nets, 0, sizeof(nets));
    node_open(1, "127.0.0.1");
    struct end *ends[CHILD_CHANNELS];
    for (uint64_t id = 0; id < CHILD_CHANNELS; id++)
        ends[id] = end_open(id, 2, 1);
    char go = 0;
    if (write(fd, &cards[1], sizeof(cards[1])) < 0 || read(fd, &go, 1) != 1)
        _exit(1);

    receive_from(ends[1], 0, 1, ENORMOUS);
    struct parcel *last = NULL;
    for (uint64_t label = 0; label < CHILD_SENDS; label++)
        last = send_to(ends[0], 0, label, NET_EAGER_BYTES);
    expect_delivered(last);
    if (leaves) {
        nets[1]->limits.linger_time = 20 * SECOND; /* the parent may be slow to read */
        net_close(nets[1]);
        _exit(0);
    }
    for (;;)
        if (!harness_poll())
            usleep(100);
}

/* Replaces node 1 by a process, and opens this side's ends of its channels. */
static void child_start(struct end *ends[CHILD_CHANNELS], bool leaves)
{
    int fds[2];
    net_close(nets[1]);
    nets[1] = NULL;
    assert_int_equal(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, fds), 0);
    child = fork();
    assert_true(child >= 0);
    if (child == 0)
        child_run(fds[1], leaves);
    close(fds[1]);
    assert_int_equal(read(fds[0], &cards[1], sizeof(cards[1])), sizeof(cards[1]));
    for (uint64_t id = 0; id < CHILD_CHANNELS; id++)
        ends[id] = end_open(id, 2, 0);
    assert_int_equal(write(fds[0], "", 1), 1);
    close(fds[0]);
}

static void child_signal(int signal)
{
    assert_int_equal(kill(child, signal), 0);
    assert_int_equal(waitpid(child, NULL, WUNTRACED), child);
}

static void killed_peer_fails_those_who_need_it(UNUSED void **state)
{
    struct end *ends[CHILD_CHANNELS];
    child_start(ends, false);
    expect_delivered(receive_from(ends[0], 1, CHILD_SENDS - 1, NET_EAGER_BYTES));
    struct parcel *pending[] = {send_to(ends[1], 1, 1, ENORMOUS), send_to(ends[1], 1, 2, LARGE),
                                receive_from(ends[1], 1, 3, LARGE), receive_from(ends[1], 1, 4, 8)};
    child_signal(SIGSTOP);
    settle();
    child_signal(SIGKILL);
    for (size_t i = 0; i < ARRAY_SIZE(pending); i++) {
        expect_undelivered(pending[i]);
        assert_int_equal(ends[1]->lost_count, 1);
    }
    expect_lost(ends[1], 1, "the link ended");

    expect_delivered(receive_from(ends[0], 1, 0, NET_EAGER_BYTES));
    assert_int_equal(ends[0]->lost_count + ends[2]->lost_count, 0);
    expect_undelivered(send_to(ends[2], 1, 1, 8));
    expect_undelivered(receive_from(ends[2], 1, 1, 8));
    expect_lost(ends[2], 1, "the link ended");

    struct end *later = end_open(9, 2, 0);
    expect_undelivered(receive_from(later, 1, 1, 8));
    expect_lost(later, 1, "cannot link: Connection refused");
}

static void leaving_peer_delivers_what_it_sent(UNUSED void **state)
{
    struct end *ends[CHILD_CHANNELS];
    child_start(ends, true);
    int status = -1;
    poll_until(waitpid(child, &status, WNOHANG) == child);
    assert_int_equal(status, 0);
    settle();
    for (uint64_t label = 0; label < CHILD_SENDS; label++)
        expect_delivered(receive_from(ends[0], 1, label, NET_EAGER_BYTES));
    assert_int_equal(ends[0]->lost_count + ends[1]->lost_count, 0);
    expect_undelivered(receive_from(ends[0], 1, CHILD_SENDS, 8));
    expect_lost(ends[0], 1, "has shut down");
}

static void stopped_peer_cannot_hold_a_closed_channel(UNUSED void **state)
{
    struct end *ends[CHILD_CHANNELS];
    nets[0]->limits.answer_time = 50 * MILLISECOND;
    child_start(ends, false);
    expect_delivered(receive_from(ends[0], 1, CHILD_SENDS - 1, NET_EAGER_BYTES));
    child_signal(SIGSTOP);
    struct parcel *credited = receive_from(ends[1], 1, 2, LARGE);
    struct parcel *writing = send_to(ends[1], 1, 1, ENORMOUS);
    struct parcel *bystander = receive_from(ends[2], 1, 1, 8);
    settle();
    end_close(ends[1]);
    assert_true(net_may_sleep(nets[0]) <= 50 * MILLISECOND);
    expect_undelivered(credited);
    expect_undelivered(writing);
    expect_undelivered(bystander);
    expect_lost(ends[2], 1, "did not answer");

    nets[0]->limits.connect_time = 50 * MILLISECOND;
    struct end *later = end_open(9, 2, 0);
    expect_undelivered(send_to(later, 1, 1, 8));
    expect_lost(later, 1, "cannot link: no answer in time");
    child_signal(SIGKILL);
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
    net_close(nets[0]);
    nets[0] = NULL;
    for (size_t i = 0; i < ARRAY_SIZE(pending); i++)
        assert_true(pending[i]->done_count == 1 && !pending[i]->delivered);
    assert_int_equal(zero->lost_count, 0);
    expect_lost(one, 0, "the link ended");
}

static void failed_link_is_made_again(UNUSED void **state)
{
    for (uint64_t id = 0; id < 8; id += 2) {
        struct end *zero = end_open(id, 2, 0), *one = end_open(id, 2, 1);
        expect_working(zero, one);
        struct parcel *pending[] = {receive_from(zero, 1, 1, LARGE), receive_from(one, 0, 1, 8)};
        peer_cut(id % 4 ? zero->channel->members[1].peer : one->channel->members[0].peer, "test");
        expect_undelivered(pending[0]);
        expect_undelivered(pending[1]);
        expect_lost(zero, 1, "the link ended");
        expect_lost(one, 0, "the link ended");
    }
}

static void wrong_ticket_is_refused(UNUSED void **state)
{
    for (size_t i = 0; i < WIRE_TICKET_BYTES; i += WIRE_TICKET_BYTES - 1) {
        struct card card;
        assert_true(card_decode(net_card(nets[1]), &card));
        card.ticket[i] ^= 1;
        card_encode(&card, &cards[1]);
        struct end *zero = end_open(1, 2, 0);
        expect_undelivered(send_to(zero, 1, 1, 8));
        expect_lost(zero, 1, "refused our ticket");
        assert_int_equal(nets[1]->peers.node_count, 0);
        end_close(zero);
    }
    cards[1] = *net_card(nets[1]);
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
    assert_in_range(flooded->channel->held_bytes, MIB, MIB + 2 * NET_EAGER_BYTES);
}

static void invalid_transfers_fail_their_channel(UNUSED void **state)
{
    struct parcel *parcels[] = {parcel_new(0, 1, 8, true, true), parcel_new(2, 1, 8, true, true),
                                parcel_new(1, 1, 0, false, true),
                                parcel_new(1, 1, NET_EAGER_BYTES + 1, true, true)};
    for (size_t i = 0; i < ARRAY_SIZE(parcels); i++) {
        struct end *end = end_open(i, 2, 0);
        net_send(end->channel, &parcels[i]->transfer);
        assert_int_equal(parcels[i]->done_count + end->lost_count, 0);
        expect_undelivered(parcels[i]);
        expect_lost(end, parcels[i]->transfer.node, "a transfer");
    }
    settle();
}

static void expect_refused(uint64_t id, uint32_t self, const char *why)
{
    struct net_channel *channel = NULL;
    struct fault fault = {0};
    assert_int_not_equal(
        net_channel_open(nets[0], id, cards, NODES, self, NULL, NULL, &channel, &fault), COLL_OK);
    assert_non_null(strstr(fault.text, why));
    assert_int_equal(nets[0]->peers.node_count, 0);
}

static void invalid_channels_are_refused(UNUSED void **state)
{
    end_open(1, 1, 0);
    expect_refused(1, 0, "already open");
    expect_refused(2, NODES, "not one of");
    cards[2] = cards[1];
    expect_refused(2, 0, "node 2 repeats");
    cards[2] = cards[0];
    expect_refused(2, 0, "node 2 is this daemon");
    cards[2] = (struct net_card){0};
    expect_refused(2, 0, "node 2 has a malformed");

    struct card card = nets[2]->card;
    card.address.length = LINK_ADDRESS_BYTES + 1;
    card_encode(&card, &cards[2]);
    expect_refused(2, 0, "node 2 has a malformed");
    card = nets[2]->card;
    strcpy(card.provider, "other");
    card_encode(&card, &cards[2]);
    expect_refused(2, 0, "provider \"other\"");
    card.version++;
    card_encode(&card, &cards[2]);
    expect_refused(2, 0, "node 2 speaks version");
}

static void wildcard_address_is_refused(UNUSED void **state)
{
    struct sockaddr_storage address = address_of("0.0.0.0");
    struct net *net = NULL;
    struct fault fault;
    assert_int_equal(net_open((struct sockaddr *)&address, &net, &fault), COLL_ERR_INVALID);
    assert_non_null(strstr(fault.text, "wildcard"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        net_test(killed_peer_fails_those_who_need_it),
        net_test(leaving_peer_delivers_what_it_sent),
        net_test(stopped_peer_cannot_hold_a_closed_channel),
        net_test(closing_the_net_completes_everything),
        net_test(failed_link_is_made_again),
        net_test(wrong_ticket_is_refused),
        net_test(unclaimed_data_is_bounded),
        net_test(invalid_transfers_fail_their_channel),
        net_test(invalid_channels_are_refused),
        net_test(wildcard_address_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
