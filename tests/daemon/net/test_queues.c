/* Ranks' net queues: commands, counters, the doorbell, and commands that make no sense. */
#include "tests/daemon/net/harness.h"

#include <string.h>
#include <sys/eventfd.h>

#define POOL_BYTES (2 * MIB)
#define COUNTER 8

static struct rank {
    struct net_queue queues[NET_QUEUE_KINDS];
    uint32_t posted[NET_QUEUE_KINDS];
    struct end *end;
    _Atomic uint32_t counters[4];
    uint8_t pool[POOL_BYTES];
} ranks[2];
static int doorbell;

static struct rank *rank_open(uint64_t id, uint32_t self)
{
    struct rank *rank = memset(&ranks[self], 0, sizeof(*rank));
    struct net_member *member = &(rank->end = end_new(self))->member;
    struct error err;
    for (int kind = 0; kind < NET_QUEUE_KINDS; kind++)
        member->queues[kind] = &rank->queues[kind];
    assert_int_equal(end_try_open(rank->end, id, 2, doorbell, &err), COLL_OK);
    member->pools[0] = pool_of(self, (struct net_buffer){.data = (uint8_t *)rank->counters,
                                                         .bytes = sizeof(rank->counters)});
    member->pools[NET_POOLS - 1] =
        pool_of(self, (struct net_buffer){.data = rank->pool, .bytes = POOL_BYTES});
    return rank;
}

static struct net_command *command_of(const struct rank *rank, uint32_t flags, uint32_t offset,
                                      uint32_t bytes)
{
    static struct net_command command;
    command = (struct net_command){.seq = 1,
                                   .offset = offset,
                                   .bytes = bytes,
                                   .counter = COUNTER,
                                   .pool = NET_POOLS - 1,
                                   .peer = (uint16_t)(1 - rank->end->self),
                                   .flags = flags};
    return &command;
}

static uint32_t load(const uint32_t *word)
{
    return __atomic_load_n(word, __ATOMIC_SEQ_CST);
}

/* Kernels cannot ring. */
static void post(struct rank *rank, enum net_queue_kind kind, const struct net_command *command)
{
    struct net_queue *queue = &rank->queues[kind];
    poll_until(rank->posted[kind] - load(&queue->accepted) < NET_QUEUE_COMMANDS);
    struct net_command *entry = &queue->commands[rank->posted[kind] % NET_QUEUE_COMMANDS];
    memcpy(entry, command, offsetof(struct net_command, number));
    __atomic_store_n(&entry->number, ++rank->posted[kind], __ATOMIC_SEQ_CST);
    if (kind == NET_QUEUE_HOST && load(&queue->asleep))
        eventfd_write(doorbell, 1);
}

static uint32_t count_of(const struct rank *rank)
{
    return rank->counters[COUNTER / sizeof(uint32_t)];
}

static void chunks_pass_and_are_counted(UNUSED void **state)
{
    enum { COUNT = 3 * NET_QUEUE_COMMANDS, STRIDE = 1000 };
    struct rank *zero = rank_open(1, 0), *one = rank_open(1, 1);
    for (size_t i = 0; i < POOL_BYTES; i++)
        zero->pool[i] = (uint8_t)(1 + i % 251);
    for (uint32_t i = 0; i < 2 * COUNT; i++) {
        uint32_t round = i % COUNT, flags = round % 3 ? NET_MAY_BE_EAGER : NET_TRANSFER;
        bool receives = (i / COUNT + round) % 2;
        struct net_command *command =
            command_of(receives ? one : zero, flags | receives, round * STRIDE, round % STRIDE);
        command->round = round;
        post(receives ? one : zero, NET_QUEUE_HOST, command);
    }
    poll_until(zero->end->counted == COUNT && one->end->counted == COUNT);
    assert_true(count_of(zero) == COUNT && count_of(one) == COUNT);
    for (size_t i = 0; i < (size_t)COUNT * STRIDE; i++)
        assert_int_equal(one->pool[i], i % STRIDE < i / STRIDE % STRIDE ? zero->pool[i] : 0);
}

static void a_queue_meets_a_transfer(UNUSED void **state)
{
    struct rank *zero = rank_open(1, 0);
    struct end *one = end_open(1, 2, 1);
    post(zero, NET_QUEUE_HOST, command_of(zero, NET_RECEIVE, 5, LARGE));
    expect_delivered(send_to(one, 0, 1, LARGE));
    poll_until(count_of(zero) == 1);
    post(zero, NET_QUEUE_HOST, command_of(zero, 0, 5, LARGE));
    expect_delivered(receive_from(one, 0, 1, LARGE));
}

static void the_doorbell_wakes_and_polling_needs_none(UNUSED void **state)
{
    struct rank *zero = rank_open(1, 0);
    struct end *one = end_open(1, 2, 1);
    struct net_queue *queue = &zero->queues[NET_QUEUE_KERNELS];
    for (uint32_t lap = 1; lap <= 2; lap++) {
        poll_until(load(&queue->asleep) && nets[0]->threads[0].handoff.asleep);
        __atomic_store_n(&queue->wants_polling, 1, __ATOMIC_SEQ_CST);
        eventfd_write(doorbell, 1);
        poll_until(!load(&queue->asleep) && nets[0]->threads[0].handoff.asleep); /* it naps */
        post(zero, NET_QUEUE_KERNELS, command_of(zero, NET_RECEIVE, 0, 0));
        send_to(one, 0, 1, 0);
        poll_until(count_of(zero) == lap);
        __atomic_store_n(&queue->wants_polling, 0, __ATOMIC_SEQ_CST);
    }
}

static void a_bad_command_fails_only_its_net_comm(UNUSED void **state)
{
    enum { DATA = NET_POOLS - 1 };
    static const struct {
        struct net_command command;
        const char *why;
    } cases[] = {
        {{.peer = 1, .flags = 16}, "unknown flags"},
        {{.peer = 0}, "no rank on another node"},
        {{.peer = 2}, "no rank on another node"},
        {{.peer = 1, .pool = DATA, .bytes = NET_MAX_CHUNK_BYTES + 1}, "too large"},
        {{.peer = 1, .pool = 1, .bytes = 1}, "chunk outside"},
        {{.peer = 1, .pool = NET_POOLS, .bytes = 1}, "chunk outside"},
        {{.peer = 1, .pool = DATA, .offset = POOL_BYTES, .bytes = 1}, "chunk outside"},
        {{.peer = 1, .pool = DATA, .offset = UINT32_MAX, .bytes = 2}, "chunk outside"},
        {{.peer = 1, .counter_pool = 1}, "counter outside"},
        {{.peer = 1, .counter = 2}, "counter outside"},
        {{.peer = 1, .counter = 16}, "counter outside"},
    };
    struct end *zero = end_open(100, 2, 0), *one = end_open(100, 2, 1);
    for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
        struct rank *rank = rank_open(i, 0);
        post(rank, NET_QUEUE_HOST, &cases[i].command);
        poll_until(rank->end->fault_count);
        assert_int_equal(rank->end->fault.err.status, COLL_ERR_INVALID);
        assert_non_null(strstr(rank->end->fault.err.text, cases[i].why));
        assert_int_equal(rank->end->counted, 0);
        end_close(rank->end);
        poll_until(rank->end->closed_count);
    }
    expect_working(zero, one);
}

static void pending_chunks_are_charged(UNUSED void **state)
{
    struct rank *zero = rank_open(1, 0);
    end_open(1, 2, 1);
    zero->end->quota = MIB;
    for (uint32_t round = 0; !zero->end->fault_count; round++) {
        struct net_command *command = command_of(zero, NET_RECEIVE, 0, 0);
        command->round = round;
        assert_true(round <= MIB / sizeof(struct op) + NET_QUEUE_COMMANDS);
        poll_until(zero->end->fault_count ||
                   round - load(&zero->queues[NET_QUEUE_HOST].accepted) < NET_QUEUE_COMMANDS);
        if (!zero->end->fault_count)
            post(zero, NET_QUEUE_HOST, command);
    }
    assert_string_equal(zero->end->fault.err.text, "has too many chunks under way: over quota");
}

int main(UNUSED int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        net_test(chunks_pass_and_are_counted),
        net_test(a_queue_meets_a_transfer),
        net_test(the_doorbell_wakes_and_polling_needs_none),
        net_test(pending_chunks_are_charged),
        net_test(a_bad_command_fails_only_its_net_comm),
    };
    doorbell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    return harness_run(tests, argv);
}
