/* The gpu-direct lane's plans and kernel, for a GPU on each rank: results, and each link's bytes.
 */
#include "proto/shm.h"
#include "tests/kernels/direct_node.h"
#include "tests/support/unit.h"

/* Returns the most that one GPU's link carried in one direction. */
static uint64_t node_run(struct node *node, enum collective collective, uint64_t count)
{
    struct signature signature = {count, .collective = collective, .dtype = COLL_FLOAT32};
    uint64_t most = 0;
    signature.root = collective_is_rooted(&collective_traits[collective]) ? ROOT : 0;
    for (uint32_t rank = 0; rank < node->layout.size; rank++)
        gpu_start(&node->gpus[rank], &signature, COLLECTIVE_OP_QUEUE);
    for (uint32_t rank = 0; rank < node->layout.size; rank++)
        pthread_join(node->gpus[rank].thread, NULL);
    for (struct gpu *gpu = node->gpus; gpu < node->gpus + node->layout.size; gpu++) {
        gpu_check_output(gpu, &signature);
        most = max_u64(most, max_u64(gpu->sent, gpu->received));
        gpu->sent = gpu->received = 0;
    }
    return most;
}

/* What the busiest link must carry under any algorithm, where no switch copies or sums. */
static uint64_t least_link_bytes(enum collective collective, uint32_t size, uint64_t block)
{
    if (collective == COLLECTIVE_ALLREDUCE)
        return 2 * (size - 1) * block / size;
    return collective == COLLECTIVE_REDUCE || collective == COLLECTIVE_BROADCAST
               ? block
               : (size - 1) * block;
}

static void links_check(uint32_t size, bool offers, uint64_t elements)
{
    struct node *node = node_create(size);
    node->offers = offers;
    for (int collective = COLLECTIVE_ALLREDUCE; collective <= COLLECTIVE_ALLTOALL; collective++) {
        struct signature kind = {.collective = (uint8_t)collective};
        uint64_t count = elements / signature_most_blocks(&kind, size) / 4 * 4;
        uint64_t least = least_link_bytes(collective, size, count * sizeof(float));
        assert_in_range(node_run(node, collective, count), least, least + least / 50);
    }
    node_free(node);
}

static void links_carry_the_least(UNUSED void **state)
{
    static const uint32_t sizes[] = {2, 3, 8, KERNEL_MAX_RANKS};
    for (size_t i = 0; i < ARRAY_SIZE(sizes); i++)
        links_check(sizes[i], false, 300001);
}

static void so_they_do_without_copies(UNUSED void **state)
{
    for (uint32_t size = 2; size <= 8; size += 3)
        links_check(size, true, 1100000);
}

/* After 2^32 calls, the lines that a long call has left have the tag of a new one. */
static void stale_lines_are_cleaned(UNUSED void **state)
{
    enum { LONG = 2000, FIRST = TAG_CLEANING / 2 - 2 * CHANNELS };
    struct node *node = node_create(2);
    const struct inbox_layout *layout = &node->layout;
    for (uint32_t rank = 0; rank < 2; rank++)
        node->gpus[rank].comm.queues[0].calls = FIRST;
    for (int call = 0; call < 4 * CHANNELS; call++)
        node_run(node, COLLECTIVE_ALLREDUCE, call < 2 * CHANNELS ? LONG : 1);
    for (uint32_t i = 0; i < 2 * CHANNELS; i++) {
        const char *half = node->gpus[0].comm.table.inboxes[0] +
                           inbox_mailbox(layout, i / 2, 1, 0) + mailbox_half(layout, i % 2);
        for (uint32_t at = 0; at < HEADER_BYTES + 2 * layout->line_data; at += 8)
            assert_in_range(*(const uint64_t *)(half + at) >> 32, TAG_CLEANING,
                            TAG_CLEANING + 2 * CHANNELS);
    }
    node_free(node);
}

/* Small calls take one hop instead, in lines of twice the size. */
static void small_calls_take_one_hop(UNUSED void **state)
{
    for (uint32_t size = 2; size <= KERNEL_MAX_RANKS; size += 15) {
        struct node *node = node_create(size);
        for (int collective = COLLECTIVE_ALLREDUCE; collective <= COLLECTIVE_ALLTOALL; collective++)
            assert_int_equal(node_run(node, collective, 10),
                             (size - 1) * (5 + HEADER_OFFERS) * LINE_BYTES);
        node_free(node);
    }
}

enum { MESSAGES = 7, MESSAGE_BLOCKS = 4 };

/* A block that took the long path there would exit early, and leave its messages to nobody. */
static void late_messages_arrive_where_tags_are_cleaned(UNUSED void **state)
{
    for (uint64_t first = TAG_CLEANING / 2 - MESSAGE_BLOCKS; first <= TAG_CLEANING / 2; first++) {
        struct node *node = node_create(2);
        float *inputs = node->gpus[0].buffers[SIDE_INPUT];
        for (int i = 0; i < MESSAGES; i++)
            inputs[i] = (float)i + 1;
        for (uint32_t rank = 2; rank--; usleep(10 * 1000)) {
            device_queue(&node->gpus[rank].comm, op_queue_with(!rank, rank))->calls = first;
            gpu_start_messages(&node->gpus[rank], op_queue_with(!rank, rank), MESSAGES,
                               MESSAGE_BLOCKS);
        }
        for (uint32_t rank = 0; rank < 2; rank++)
            pthread_join(node->gpus[rank].thread, NULL);
        assert_memory_equal(node->gpus[1].buffers[SIDE_OUTPUT], inputs, MESSAGES * sizeof *inputs);
        assert_int_equal(device_queue(&node->gpus[1].comm, op_queue_with(0, true))->calls,
                         first + MESSAGES);
        node_free(node);
    }
}

static void messages_that_never_come_are_poisoned(UNUSED void **state)
{
    struct node *node = node_create(2);
    struct gpu *gpu = &node->gpus[1];
    gpu->log.streams_released = 1;
    gpu_start_messages(gpu, op_queue_with(0, true), MESSAGES, MESSAGE_BLOCKS);
    pthread_join(gpu->thread, NULL);
    for (size_t i = 0; i <= MESSAGES * sizeof(float); i++)
        assert_int_equal(((uint8_t *)gpu->buffers[SIDE_OUTPUT])[i],
                         i < MESSAGES * sizeof(float) ? UINT8_MAX : 0);
    node_free(node);
}

/* As for an offered send beside a receive. */
static void uneven_batches_launch_no_idle_blocks(UNUSED void **state)
{
    struct direct_work work = {.batch_count = 2};
    struct device_batch *batches = (struct device_batch *)work.words;
    batches[0].blocks = 1;
    batches[1].blocks = 31;
    work.shift = direct_shift(batches, work.batch_count, true);
    assert_int_equal(direct_blocks(&work), 32);
}

static void inboxes_stay_small(UNUSED void **state)
{
    for (uint32_t size = 1; size <= 8; size++) {
        for (uint32_t sharers = 1; sharers <= size; sharers++) {
            struct inbox_layout layout =
                plan_inbox(&(struct gpu_machine){size, sharers, 132, 0, false});
            assert_in_range(inbox_bytes(&layout) + sizeof(struct device_comm), 1, 30 * MIB);
        }
    }
}

/* The most blocks that so many more calls, of any sizes, can bring a rank to hold. */
// NOLINTNEXTLINE(misc-no-recursion): it is as deep as there are calls
static uint32_t most_held(uint32_t room, uint32_t channels, uint32_t taken, int calls)
{
    uint32_t most = 0;
    for (uint32_t blocks = channels; calls && blocks;
         blocks = blocks > 8 ? blocks / 2 : blocks - 1) {
        bool asks = grant_is_needed(blocks, room);
        uint32_t held = asks ? grant_size(blocks, taken, room) : blocks;
        most =
            max_u64(most, held + most_held(room, channels, taken + (asks ? held : 0), calls - 1));
        if (!asks)
            break;
    }
    return most;
}

static void eight_calls_leave_room_for_a_late_rank(UNUSED void **state)
{
    for (uint32_t size = 2; size <= 8; size++) {
        struct gpu_machine machine = {size, size, 132, 0, false};
        uint32_t room = plan_room(&machine), channels = plan_inbox(&machine).channels;
        assert_in_range((size - 1) * most_held(room, channels, 0, 8) + channels, 1, size * room);
    }
}

static void two_calls_fit_a_shared_gpu(UNUSED void **state)
{
    for (uint32_t processors = KERNEL_MAX_RANKS; processors <= 304; processors++) {
        for (uint32_t size = 1; size <= KERNEL_MAX_RANKS; size++) {
            struct inbox_layout layout =
                plan_inbox(&(struct gpu_machine){size, size, processors, 0, false});
            assert_in_range(2 * size * layout.channels, 1,
                            processors * DIRECT_BLOCKS_PER_PROCESSOR);
        }
    }
}

static void a_lone_call_is_never_narrow(UNUSED void **state)
{
    for (uint32_t processors = KERNEL_MAX_RANKS; processors <= 304; processors++) {
        for (uint32_t size = 2; size <= KERNEL_MAX_RANKS; size++) {
            struct gpu_machine machine = {size, size, processors, 0, false};
            uint32_t channels = plan_inbox(&machine).channels;
            assert_int_equal(grant_size(channels, 0, plan_room(&machine)), channels);
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(links_carry_the_least),
        cmocka_unit_test(so_they_do_without_copies),
        cmocka_unit_test(stale_lines_are_cleaned),
        cmocka_unit_test(small_calls_take_one_hop),
        cmocka_unit_test(inboxes_stay_small),
        cmocka_unit_test(eight_calls_leave_room_for_a_late_rank),
        cmocka_unit_test(two_calls_fit_a_shared_gpu),
        cmocka_unit_test(a_lone_call_is_never_narrow),
        cmocka_unit_test(late_messages_arrive_where_tags_are_cleaned),
        cmocka_unit_test(messages_that_never_come_are_poisoned),
        cmocka_unit_test(uneven_batches_launch_no_idle_blocks),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
