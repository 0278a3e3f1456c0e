/* Matching, closing and sleeping, between nets that behave. */
#include "tests/daemon/net/harness.h"

#include <malloc.h>
#include <netinet/in.h>
#include <string.h>
#include <sys/epoll.h>

static uint64_t draw(uint64_t *seed, uint64_t bound)
{
    *seed = hash_mix(*seed, 0);
    return *seed % bound;
}

static void either_may_be_posted_first(UNUSED void **state)
{
    static const size_t sizes[] = {1, 8, 200, NET_EAGER_BYTES, NET_EAGER_BYTES + 1, 9 * MIB + 3};
    struct end *zero = end_open(1, 2, 0), *one = end_open(1, 2, 1);
    expect_working(zero, one);
    for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
        struct parcel *send = send_to(zero, 1, 1, sizes[i]);
        settle();
        assert_int_equal(send->done_count, send->transfer.eager);
        expect_delivered(receive_from(one, 0, 1, sizes[i]));
        expect_delivered(send);

        struct parcel *receive = receive_from(one, 0, 2, sizes[i]);
        settle();
        assert_int_equal(receive->done_count, 0);
        expect_delivered(send_to(zero, 1, 2, sizes[i]));
        expect_delivered(receive);
    }
}

static void many_random_transfers_share_links(UNUSED void **state)
{
    enum { NET_COMMS = 3, COUNT = 2 * 20000 };
    struct end *ends[NET_COMMS][NODES];
    for (uint32_t i = 0; i < NET_COMMS * NODES; i++)
        ends[i / NODES][i % NODES] = end_open(i / NODES, NODES, i % NODES);

    static struct post {
        struct end *end;
        struct parcel *parcel;
    } posts[COUNT];
    uint64_t seed = 1;
    for (size_t i = 0; i < COUNT; i += 2) {
        struct end **net_comm = ends[draw(&seed, NET_COMMS)];
        uint32_t from = draw(&seed, NODES), to = (from + 1 + draw(&seed, NODES - 1)) % NODES;
        size_t bytes = 1 + draw(&seed, (uint64_t)1 << draw(&seed, i % 200 ? 15 : 20));
        bool eager = bytes <= NET_EAGER_BYTES && draw(&seed, 2);
        uint64_t label = draw(&seed, 5000);
        posts[i] = (struct post){net_comm[from], parcel_new(to, label, bytes, eager, true)};
        posts[i + 1] = (struct post){net_comm[to], parcel_new(from, label, bytes, eager, false)};
    }
    for (size_t left = COUNT; left > 0; left--) {
        size_t i = draw(&seed, left);
        struct post post = posts[i];
        posts[i] = posts[left - 1];
        posts[left - 1] = post;
        (post.parcel->is_send ? net_send : net_receive)(post.end->net_comm, &post.parcel->transfer);
        if (draw(&seed, 100) == 0)
            harness_poll();
    }
    for (size_t i = 0; i < COUNT; i++)
        expect_delivered(posts[i].parcel);
}

static void only_equal_transfers_meet(UNUSED void **state)
{
    struct end *zero = end_open(1, 3, 0), *one = end_open(1, 3, 1), *two = end_open(1, 3, 2);
    struct end *other = end_open(2, 2, 1);
    for (int eager = 0; eager < 2; eager++) {
        struct parcel *wrong[9];
        for (size_t i = 0; i < ARRAY_SIZE(wrong); i++)
            wrong[i] = parcel_new(i == 0 ? 2 : 0, 7, 64, eager, false);
        wrong[1]->transfer.label.operation++;
        wrong[2]->transfer.label.op_queue++;
        wrong[3]->transfer.label.round++;
        wrong[4]->transfer.label.tag++;
        wrong[5]->transfer.bytes--;
        wrong[6]->transfer.eager = !eager;
        wrong[6]->transfer.label.op_queue = 100 + (uint64_t)eager;
        wrong[7]->transfer.label.operation += (uint64_t)1 << 63;
        for (size_t i = 0; i < ARRAY_SIZE(wrong); i++)
            net_receive(i == 8 ? other->net_comm : one->net_comm, &wrong[i]->transfer);
        struct parcel *send = parcel_new(1, 7, 64, eager, true);
        struct parcel *unmet = parcel_new(1, 7, 64, eager, true);
        unmet->transfer.label = wrong[6]->transfer.label;
        net_send(zero->net_comm, &send->transfer);
        net_send(zero->net_comm, &unmet->transfer);
        expect_working(zero, one);

        struct parcel *right = parcel_new(0, 7, 64, eager, false);
        net_receive(one->net_comm, &right->transfer);
        expect_delivered(right);
        settle();
        for (size_t i = 0; i < ARRAY_SIZE(wrong); i++)
            assert_true(wrong[i]->done_count == 0 && parcel_is_untouched(wrong[i]));
    }
    assert_int_equal(two->lost_count + other->lost_count, 0);
}

static void equal_labels_meet_in_order(UNUSED void **state)
{
    struct end *zero = end_open(1, 2, 0), *one = end_open(1, 2, 1);
    for (int eager = 0; eager < 2; eager++) {
        struct parcel *receives[200];
        for (size_t i = 0; i < ARRAY_SIZE(receives); i++) {
            struct parcel *send = parcel_new(1, 1, 1, eager, true);
            *(uint8_t *)send->transfer.data = (uint8_t)i;
            net_send(zero->net_comm, &send->transfer);
            receives[i] = parcel_new(0, 1, 1, eager, false);
            net_receive(one->net_comm, &receives[i]->transfer);
        }
        for (size_t i = 0; i < ARRAY_SIZE(receives); i++) {
            poll_until(receives[i]->done_count > 0);
            assert_int_equal(*(uint8_t *)receives[i]->transfer.data, i);
        }
    }
}

/* The other end stays pending and is not lost, and the link survives for another net comm. */
static void close_with_transfers_pending(uint64_t id, bool closer_sends, bool polled)
{
    struct end *zero = end_open(id, 2, 0), *one = end_open(id, 2, 1);
    struct end *closer = end_open(id + 1, 2, 0), *stayer = end_open(id + 1, 2, 1);
    expect_working(zero, one);
    struct parcel *gone[] = {(closer_sends ? send_to : receive_from)(closer, 1, 1, LARGE),
                             receive_from(closer, 1, 2, 8)};
    struct parcel *left[] = {receive_from(stayer, 0, 3, LARGE), send_to(stayer, 0, 4, LARGE)};
    if (polled)
        settle();
    end_close(closer);
    for (size_t i = 0; i < ARRAY_SIZE(gone); i++)
        expect_undelivered(gone[i]);

    struct parcel *late = (closer_sends ? receive_from : send_to)(stayer, 0, 1, LARGE);
    expect_working(zero, one);
    settle();
    assert_int_equal(left[0]->done_count + left[1]->done_count + late->done_count, 0);
    assert_true(closer_sends || parcel_is_untouched(gone[0]));
    assert_int_equal(nets[0]->awaited_fragments.node_count + nets[1]->awaited_fragments.node_count,
                     0);
    assert_int_equal(stayer->lost_count, 0);

    end_close(stayer);
    expect_undelivered(late);
    expect_working(zero, one);
    end_close(zero);
    end_close(one);
}

static void either_side_may_close_first(UNUSED void **state)
{
    for (uint64_t i = 0; i < 4; i++)
        close_with_transfers_pending(2 * i, i & 1, i & 2);
}

static void closing_waits_for_writes_under_way(UNUSED void **state)
{
    struct end *zero = end_open(1, 2, 0), *one = end_open(1, 2, 1);
    struct end *sender = end_open(2, 2, 0), *receiver = end_open(2, 2, 1);
    struct parcel *send = send_to(sender, 1, 1, ENORMOUS), *queued = send_to(sender, 1, 2, LARGE);
    struct parcel *receive = receive_from(receiver, 0, 1, ENORMOUS);
    struct parcel *cancelled = receive_from(receiver, 0, 2, LARGE);
    poll_until(sender->net_comm->comm_peers[1].peer->writes_under_way > 0);
    end_close(sender);
    end_close(receiver);
    expect_delivered(send);
    expect_delivered(receive);
    expect_undelivered(queued);
    expect_undelivered(cancelled);
    expect_working(zero, one);
}

static void closing_at_random_moments_spares_the_link(UNUSED void **state)
{
    struct end *zero = end_open(0, 2, 0), *one = end_open(0, 2, 1);
    uint64_t seed = 2;
    for (uint64_t id = 1; id <= 200; id++) {
        struct end *ends[] = {end_open(id, 2, 0), end_open(id, 2, 1)};
        struct parcel *parcels[24];
        size_t count = 0;
        while (count < ARRAY_SIZE(parcels) && (ends[0]->net_comm || ends[1]->net_comm)) {
            uint32_t self = draw(&seed, 2);
            uint64_t action = draw(&seed, 24), label = draw(&seed, 2);
            if (action == 0)
                end_close(ends[self]);
            else if (action < 10)
                net_poll(nets[self]);
            else if (ends[self]->net_comm)
                parcels[count++] = (action % 2 ? send_to : receive_from)(
                    ends[self], 1 - self, label, action < 14 ? 100 : 20 * KIB);
        }
        end_close(ends[0]);
        end_close(ends[1]);
        for (size_t i = 0; i < count; i++) {
            poll_until(parcels[i]->done_count > 0);
            if (!parcels[i]->is_send)
                assert_true(
                    (parcels[i]->delivered ? parcel_is_intact : parcel_is_untouched)(parcels[i]));
        }
    }
    expect_working(zero, one);
}

static void delivered_data_outlives_its_net_comm(UNUSED void **state)
{
    struct end *zero = end_open(1, 2, 0), *one = end_open(1, 2, 1);
    expect_working(zero, one);
    struct parcel *send = send_to(zero, 1, 1, 8);
    while (send->done_count == 0)
        net_poll(nets[0]);
    end_close(zero);
    settle();
    expect_delivered(receive_from(one, 0, 1, 8));
}

static struct relay {
    struct net_transfer transfer;
    struct end *end;
    uint64_t value;
} relays[2];

/* Each node receives a number and sends the next; whoever has sent the last closes its net comm. */
static void relay_step(struct net_transfer *transfer, bool delivered)
{
    struct relay *relay = CONTAINER_OF(transfer, struct relay, transfer);
    bool has_sent = relay->value % 2 == transfer->node;
    if (!delivered)
        return;
    if (has_sent && relay->value == 100) {
        end_close(relay->end);
    } else if (has_sent) {
        net_receive(relay->end->net_comm, transfer);
    } else if (relay->value < 100) {
        relay->value++;
        net_send(relay->end->net_comm, transfer);
    }
}

static void callbacks_may_post_and_close(UNUSED void **state)
{
    for (uint32_t node = 0; node < 2; node++)
        relays[node] = (struct relay){.transfer = {.node = 1 - node,
                                                   .data = &relays[node].value,
                                                   .bytes = sizeof(uint64_t),
                                                   .eager = true,
                                                   .done = relay_step},
                                      .end = end_open(1, 2, node),
                                      .value = 1};
    net_send(relays[0].end->net_comm, &relays[0].transfer);
    net_receive(relays[1].end->net_comm, &relays[1].transfer);
    poll_until(relays[0].value == 100 && !relays[1].end->net_comm);
}

static void crossing_calls_leave_one_link(UNUSED void **state)
{
    size_t before = descriptor_count();
    struct end *zero = end_open(1, 2, 0), *one = end_open(1, 2, 1);
    expect_working(zero, one);
    settle();
    size_t with_link = descriptor_count();
    if (net_info(nets[0])->connected)
        assert_int_equal(with_link, before + 2);
    assert_int_equal(zero->net_comm->comm_peers[1].peer->link_count, 1);
    expect_working(end_open(2, 2, 0), end_open(2, 2, 1));
    assert_int_equal(descriptor_count(), with_link);
}

static void ipv6_works(UNUSED void **state)
{
    struct sockaddr_in6 address = {.sin6_family = AF_INET6, .sin6_addr = IN6ADDR_LOOPBACK_INIT};
    int fd = socket(AF_INET6, SOCK_STREAM, 0);
    bool available = fd >= 0 && bind(fd, (struct sockaddr *)&address, sizeof(address)) == 0;
    close_fd(&fd);
    if (!available || provider_is("shm"))
        skip();
    node_open(0, "::1");
    node_open(1, "::1");
    expect_working(end_open(1, 2, 0), end_open(1, 2, 1));

    struct end *mixed = end_open(2, 3, 0);
    expect_undelivered(send_to(mixed, 2, 1, 8));
    expect_lost(mixed, 2, "no rail of this node leads there (127.0.0.1)");
}

/* Polls a net only when it has asked for that or its descriptor is readable, as an engine would. */
static void sleep_until_done(int epoll, const struct parcel *parcel)
{
    while (parcel->done_count == 0) {
        uint64_t times[] = {net_may_sleep(nets[0]), net_may_sleep(nets[1])};
        uint64_t time = min_u64(min_u64(times[0], times[1]), 5 * SECOND);
        struct epoll_event events[2];
        int count = epoll_wait(epoll, events, 2, (int)divide_up(time, MILLISECOND));
        assert_true(count > 0 || time < 5 * SECOND);
        for (int i = 0; i < count; i++)
            times[events[i].data.u32] = 0;
        for (size_t node = 0; node < 2; node++)
            if (times[node] == 0 || (count == 0 && times[node] == time))
                net_poll(nets[node]);
    }
    assert_true(parcel->delivered && (parcel->is_send || parcel_is_intact(parcel)));
}

static void sleepers_are_woken(UNUSED void **state)
{
    static const size_t sizes[] = {8, LARGE, NET_EAGER_BYTES, ENORMOUS, 8};
    CLEANUP(close_fd) int epoll = epoll_create1(0);
    for (uint32_t node = 0; node < 2; node++)
        epoll_ctl(epoll, EPOLL_CTL_ADD, net_fd(nets[node]),
                  &(struct epoll_event){.events = EPOLLIN, .data.u32 = node});
    struct end *zero = end_open(1, 2, 0), *one = end_open(1, 2, 1);
    for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
        struct parcel *send = NULL, *receive = NULL;
        for (size_t burst = 0; burst < (sizes[i] == ENORMOUS ? 1 : 100); burst++) {
            send = send_to(zero, 1, burst, sizes[i]);
            receive = receive_from(one, 0, burst, sizes[i]);
        }
        sleep_until_done(epoll, receive);
        sleep_until_done(epoll, send);
    }

    settle();
    for (uint32_t node = 0; node < 2; node++)
        assert_true(net_may_sleep(nets[node]) == UINT64_MAX || !net_info(nets[node])->connected);
    assert_int_equal(epoll_wait(epoll, &(struct epoll_event){0}, 1, 20), 0);
}

static void count_done(struct net_transfer *transfer, UNUSED bool delivered)
{
    transfer->label.tag++;
}

/* A leak shows in both stretches. Over ofi_rxm the heap also grows once, at any moment. */
static void memory_stays_flat(UNUSED void **state)
{
    static uint8_t data[2][100];
    size_t used[3] = {0};
    for (uint64_t id = 0; id <= 500; id++) {
        struct end *zero = end_open(id, 2, 0), *one = end_open(id, 2, 1);
        struct net_transfer send = {
            .node = 1, .data = data[0], .bytes = 100, .eager = true, .done = count_done};
        struct net_transfer receive = {.data = data[1], .bytes = 100, .done = count_done};
        net_send(zero->net_comm, &send);
        net_receive(one->net_comm, &receive);
        poll_until(zero->net_comm->held_bytes > 0 && one->net_comm->held_bytes > 0);
        end_close(zero);
        end_close(one);
        poll_until(send.label.tag && receive.label.tag);
        if (id % 200 == 100)
            used[id / 200] = mallinfo2().uordblks;
    }
    if (used[0] == 0)
        skip(); /* a sanitizer has replaced malloc, and checks for leaks itself */
    assert_true(used[1] <= used[0] + 4 * KIB || used[2] <= used[1] + 4 * KIB);
}

int main(UNUSED int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        net_test(either_may_be_posted_first),
        net_test(many_random_transfers_share_links),
        net_test(only_equal_transfers_meet),
        net_test(equal_labels_meet_in_order),
        net_test(either_side_may_close_first),
        net_test(closing_waits_for_writes_under_way),
        net_test(closing_at_random_moments_spares_the_link),
        net_test(delivered_data_outlives_its_net_comm),
        net_test(callbacks_may_post_and_close),
        net_test(crossing_calls_leave_one_link),
        net_test(ipv6_works),
        net_test(sleepers_are_woken),
        net_test(memory_stays_flat),
    };
    return harness_run(tests, argv);
}
