/* Sends meet their receives, whoever comes first, and net comms close at any moment. */
#include "tests/daemon/net/harness.h"

#include <poll.h>

static uint64_t draw(uint64_t *seed, uint64_t bound)
{
    return hash_mix(0, ++*seed) % bound;
}

static void either_may_be_posted_first(UNUSED void **state)
{
    static const size_t sizes[] = {0, 1, NET_EAGER_BYTES, NET_EAGER_BYTES + 1, 5 * MIB + 3};
    struct end *zero = end_open(1, 2, 0), *one = end_open(1, 2, 1);
    for (size_t i = 0; i < 2 * ARRAY_SIZE(sizes); i++) {
        struct parcel *first = (i % 2 ? send_to : receive_from)(zero, 1, i, sizes[i / 2]);
        poll_until(ops_listed(i % 2 ? one : zero) == 1);
        expect_delivered((i % 2 ? receive_from : send_to)(one, 0, i, sizes[i / 2]));
        expect_delivered(first);
    }
    assert_int_equal(ops_listed(zero) + ops_listed(one), 0);
}

/* With and without pools, and more eager data than there is credit for. */
static void many_random_transfers_share_links(UNUSED void **state)
{
    enum { COUNT = 1500 };
    static struct parcel *all[2 * COUNT];
    struct end *ends[2][NODES];
    uint64_t seed = 1;
    for (uint32_t node = 0; node < NODES; node++)
        nets[node]->limits.eager_bytes = 512 * KIB;
    for (uint32_t i = 0; i < 2 * NODES; i++)
        ends[i % 2][i / 2] = end_open(i % 2, NODES, i / 2);
    for (size_t i = 0; i < COUNT; i++) {
        uint32_t from = draw(&seed, NODES), to = (from + 1 + draw(&seed, NODES - 1)) % NODES;
        size_t bytes = draw(&seed, (uint64_t)1 << draw(&seed, 20));
        all[2 * i] = parcel_new(ends[i % 2][from], to, i, bytes, true);
        all[2 * i + 1] = parcel_new(ends[i % 2][to], from, i, bytes, false);
        all[2 * i]->transfer.chunk.eager = all[2 * i + 1]->transfer.chunk.eager = draw(&seed, 3);
    }
    for (size_t left = ARRAY_SIZE(all); left > 0; left--) {
        size_t chosen = draw(&seed, left);
        struct parcel *parcel = all[chosen];
        struct net_buffer buffer = {.data = parcel->transfer.data,
                                    .bytes = parcel->transfer.chunk.bytes};
        all[chosen] = all[left - 1];
        all[left - 1] = parcel;
        if (buffer.bytes && draw(&seed, 4))
            parcel->transfer.pool = pool_of(parcel->end->self, buffer);
        parcel_post(parcel);
    }
    for (size_t i = 0; i < ARRAY_SIZE(all); i++)
        expect_delivered(all[i]);
    for (uint32_t i = 0; i < 2 * NODES; i++)
        poll_until(ops_listed(ends[i % 2][i / 2]) == 0);
}

static void only_equal_labels_meet(UNUSED void **state)
{
    struct end *zero = end_open(1, 3, 0), *one = end_open(1, 3, 1), *other = end_open(2, 3, 1);
    struct parcel *others[] = {parcel_new(one, 0, 2, 8, false), parcel_new(one, 0, 1, 8, false),
                               parcel_new(one, 0, 1, 8, false), parcel_new(one, 0, 1, 8, false),
                               parcel_new(one, 2, 1, 8, false), parcel_new(other, 0, 1, 8, false)};
    others[1]->transfer.chunk.label.round = 1;
    others[2]->transfer.chunk.label.tag = 1;
    others[3]->transfer.chunk.label.is_transfer = true;
    for (size_t i = 0; i < ARRAY_SIZE(others); i++)
        parcel_post(others[i]);
    struct parcel *receive = receive_from(one, 0, 1, 8);
    send_to(zero, 1, 1, 8);
    expect_delivered(receive);
    for (size_t i = 0; i < ARRAY_SIZE(others); i++)
        assert_true(others[i]->done_count == 0 && parcel_is_untouched(others[i]));
}

/* In the signature or the size; whichever is eager; whichever comes first. */
static void every_difference_is_found(UNUSED void **state)
{
    for (uint64_t id = 0; id < 16; id++) {
        struct end *zero = end_open(id, 2, 0), *one = end_open(id, 2, 1);
        struct parcel *send = parcel_new(zero, 1, 1, 100, true);
        struct parcel *receive = parcel_new(one, 0, 1, id & 1 ? 100 : 99, false);
        send->transfer.chunk.signature.refused = id & 1;
        send->transfer.chunk.eager = id & 2;
        receive->transfer.chunk.eager = id & 4;
        parcel_post(id & 8 ? send : receive);
        settle();
        parcel_post(id & 8 ? receive : send);
        poll_until(zero->fault_count + one->fault_count > 0);
        const struct net_fault *fault = zero->fault_count ? &zero->fault : &one->fault;
        assert_int_equal(fault->kind, NET_FAULT_MISMATCH);
        assert_true(fault->send.bytes == 100 && fault->send.signature.refused == (id & 1));
        assert_int_equal(fault->receive.bytes, receive->transfer.chunk.bytes);
        assert_true(fault->send.label.sender == 0 && fault->send.label.receiver == 1);
        end_close(zero);
        end_close(one);
        expect_undelivered(receive);
        assert_true(parcel_is_untouched(receive));
    }
}

static void eager_data_waits_for_credit(UNUSED void **state)
{
    enum { COUNT = 64, WINDOW = 256 * KIB, BYTES = 16 * KIB };
    struct parcel *sends[COUNT];
    nets[0]->limits.eager_bytes = nets[1]->limits.eager_bytes = 2 * (uint64_t)WINDOW;
    struct end *zero = end_open(1, 2, 0), *one = end_open(1, 2, 1);
    for (int lap = 0; lap < 2; lap++) {
        size_t gone = 0;
        for (size_t i = 0; i < COUNT; i++)
            sends[i] = send_to(zero, 1, i, BYTES);
        poll_until(ops_listed(one) == COUNT && sends[WINDOW / BYTES / 2]->done_count);
        for (size_t i = 0; i < COUNT; i++)
            gone += sends[i]->done_count;
        assert_in_range(gone, WINDOW / BYTES / 2, WINDOW / BYTES);
        for (size_t i = 0; i < COUNT; i++) {
            expect_delivered(receive_from(one, 0, i, BYTES));
            expect_delivered(sends[i]);
        }
    }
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
            uint64_t action = draw(&seed, 24), label = draw(&seed, 4);
            if (action == 0)
                end_close(ends[self]);
            else if (action < 4)
                harness_poll();
            else if (ends[self]->net_comm)
                parcels[count++] = (action % 2 ? send_to : receive_from)(
                    ends[self], 1 - self, label, label % 2 ? 100 : 70 * KIB);
        }
        end_close(ends[0]);
        end_close(ends[1]);
        poll_until(ends[0]->closed_count && ends[1]->closed_count);
        for (size_t i = 0; i < count; i++) {
            assert_int_equal(parcels[i]->done_count, 1);
            assert_true(parcels[i]->is_send || !parcels[i]->delivered ||
                        parcel_is_intact(parcels[i]));
        }
    }
    expect_working(zero, one);
}

static void one_end_closes_without_the_other(UNUSED void **state)
{
    struct end *zero = end_open(1, 2, 0), *one = end_open(1, 2, 1);
    struct parcel *receive = receive_from(zero, 1, 1, LARGE);
    nets[0]->limits.silence_time = 1000 * SECOND;
    poll_until(ops_listed(one) == 1);
    end_close(zero);
    expect_undelivered(receive);
    poll_until(zero->closed_count && ops_listed(one) == 0);
    assert_int_equal(one->fault_count, 0);
}

static void delivered_data_outlives_its_net_comm(UNUSED void **state)
{
    struct end *zero = end_open(1, 2, 0), *one = end_open(1, 2, 1);
    expect_delivered(send_to(zero, 1, 1, 8));
    end_close(zero);
    node_close(0);
    expect_delivered(receive_from(one, 0, 1, 8));
}

static void calls_may_cross(UNUSED void **state)
{
    for (uint64_t id = 0; id < 10; id++) {
        node_open(0, loopback());
        node_open(1, loopback());
        expect_working(end_open(id, 2, 0), end_open(id, 2, 1));
    }
}

static void ipv6_works(UNUSED void **state)
{
    struct net *net = NULL;
    struct error err;
    if (provider_is("shm") || net_create(&(struct net_options){.interfaces = "::1"}, &net, &err))
        skip();
    net_close(net);
    node_open(0, "::1");
    node_open(1, "::1");
    expect_working(end_open(1, 2, 0), end_open(1, 2, 1));
}

static void sleepers_are_woken(UNUSED void **state)
{
    struct end *zero = end_open(1, 2, 0), *one = end_open(1, 2, 1);
    struct parcel *receive = receive_from(zero, 1, 1, LARGE);
    poll_until(nets[0]->threads[0].handoff.asleep && nets[1]->threads[0].handoff.asleep);
    assert_true(net_may_sleep(nets[0]));
    send_to(one, 0, 1, LARGE);
    assert_int_equal(poll(&(struct pollfd){.fd = net_fd(nets[0]), .events = POLLIN}, 1, 20000), 1);
    expect_delivered(receive);
}

int main(UNUSED int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        net_test(either_may_be_posted_first),
        net_test(many_random_transfers_share_links),
        net_test(only_equal_labels_meet),
        net_test(every_difference_is_found),
        net_test(eager_data_waits_for_credit),
        net_test(closing_at_random_moments_spares_the_link),
        net_test(one_end_closes_without_the_other),
        net_test(delivered_data_outlives_its_net_comm),
        bare_test(calls_may_cross),
        bare_test(ipv6_works),
        net_test(sleepers_are_woken),
    };
    return harness_run(tests, argv);
}
