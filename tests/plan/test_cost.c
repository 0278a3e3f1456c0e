/* The bounds on what collectives cost on the network. */
#include "tests/plan/cost.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

#define RANKS 8
#define LARGE (1024 * MIB)

static const uint32_t node_counts[] = {2, 3, 4, 5, 6, 7, 8, 9, 12, 17, 31, 64, 100, 1023, 1024};

/* Beyond this, plans with a step for every pair of ranks take too long for a test. */
#define FEW_NODES 100

#define for_each_count(nodes, most)                                                                \
    for (const uint32_t *at = node_counts, *end = at + ARRAY_SIZE(node_counts);                    \
         at < end && ((nodes) = *at) <= (most); at++)

static struct cost cost_of(enum collective collective, uint32_t nodes, uint64_t block_bytes)
{
    return cost_measure(&(struct cost_case){collective, nodes, RANKS, block_bytes, NULL});
}

static uint32_t log2_up(uint32_t nodes)
{
    return 32 - (uint32_t)__builtin_clz(nodes - 1);
}

/* Nodes beyond a power of two hand their part in first, and get the result last. */
static void small_reductions_are_logarithmic(UNUSED void **state)
{
    uint32_t nodes = 0;
    for_each_count(nodes, 1024)
    {
        for (enum collective c = COLLECTIVE_ALLREDUCE; c <= COLLECTIVE_REDUCE; c++) {
            struct cost cost = cost_of(c, nodes, KIB);
            assert_in_range(cost.steps, log2_up(nodes),
                            log2_up(nodes) + (nodes & (nodes - 1) ? 1 : 0));
            assert_in_range(cost.links, 1, log2_up(nodes));
            assert_in_range(cost.messages, 1, log2_up(nodes));
        }
    }
}

static void small_broadcasts_and_allgathers_are_logarithmic(UNUSED void **state)
{
    uint32_t nodes = 0;
    for_each_count(nodes, 1024)
    {
        struct cost cost = cost_of(COLLECTIVE_BROADCAST, nodes, KIB);
        assert_in_range(cost.steps, log2_up(nodes) - 1, log2_up(nodes));
        assert_in_range(cost.links, 1, log2_up(nodes));
    }
    for_each_count(nodes, FEW_NODES)
    {
        struct cost cost = cost_of(COLLECTIVE_ALLGATHER, nodes, 8);
        assert_in_range(cost.steps, log2_up(nodes) - 1, log2_up(nodes));
        assert_in_range(cost.links, 1, 2 * log2_up(nodes));
    }
}

static void small_exchanges_are_logarithmic(UNUSED void **state)
{
    static const enum collective collectives[] = {COLLECTIVE_REDUCE_SCATTER, COLLECTIVE_GATHER,
                                                  COLLECTIVE_SCATTER, COLLECTIVE_ALLTOALL};
    uint32_t nodes = 0;
    for_each_count(nodes, FEW_NODES)
    {
        for (size_t i = 0; i < ARRAY_SIZE(collectives); i++) {
            struct cost cost = cost_of(collectives[i], nodes, 8);
            bool folds = collectives[i] == COLLECTIVE_REDUCE_SCATTER && nodes & (nodes - 1);
            assert_in_range(cost.steps, log2_up(nodes) - 1, log2_up(nodes) + folds);
            assert_in_range(cost.links, 1,
                            (collectives[i] == COLLECTIVE_ALLTOALL ? 2 : 1) * log2_up(nodes));
        }
    }
}

/* No allreduce can send less than 2 (N - 1) / N of the message from every node. */
static void large_allreduces_send_the_least_possible(UNUSED void **state)
{
    uint32_t nodes = 0;
    for_each_count(nodes, 1024)
    {
        struct cost cost = cost_of(COLLECTIVE_ALLREDUCE, nodes, LARGE);
        uint64_t least = 2 * LARGE * (nodes - 1) / nodes;
        uint64_t padding = cost.rounds * (nodes - 1) * PLAN_PART_ALIGNMENT * sizeof(float);
        assert_int_equal(cost.total_bytes, 2 * LARGE * (nodes - 1));
        assert_in_range(cost.sent_bytes, least, least + (nodes & (nodes - 1) ? padding : 0));
        assert_int_equal(cost.received_bytes, cost.sent_bytes);
    }
}

static void large_broadcasts_leave_each_node_once(UNUSED void **state)
{
    uint32_t nodes = 0;
    for_each_count(nodes, 1024)
    {
        struct cost cost = cost_of(COLLECTIVE_BROADCAST, nodes, LARGE);
        uint64_t padding = cost.rounds * nodes * nodes * PLAN_PART_ALIGNMENT * sizeof(float);
        assert_in_range(cost.sent_bytes, LARGE, LARGE + (nodes > 3 ? padding : 0));
        assert_int_equal(cost.received_bytes, LARGE);
        assert_int_equal(cost.total_bytes, LARGE * (nodes - 1));
        assert_int_equal(cost.steps, nodes > 2 ? 2 : 1);
    }
}

static void blocks_cross_once_for_each_node_that_needs_them(UNUSED void **state)
{
    uint32_t nodes = 0;
    for_each_count(nodes, 31)
    {
        for (uint64_t block = KIB; block <= MIB; block *= KIB) {
            uint64_t others = block * RANKS * (nodes - 1);
            assert_int_equal(cost_of(COLLECTIVE_ALLGATHER, nodes, block).total_bytes,
                             nodes * others);
            assert_int_equal(cost_of(COLLECTIVE_ALLGATHER, nodes, block).sent_bytes, others);
            assert_int_equal(cost_of(COLLECTIVE_REDUCE_SCATTER, nodes, block).sent_bytes, others);
            assert_int_equal(cost_of(COLLECTIVE_GATHER, nodes, block).total_bytes, others);
            assert_int_equal(cost_of(COLLECTIVE_SCATTER, nodes, block).total_bytes, others);
            assert_int_equal(cost_of(COLLECTIVE_ALLTOALL, nodes, block).sent_bytes, RANKS * others);
        }
    }
}

static void more_ranks_on_a_node_cost_no_more(UNUSED void **state)
{
    uint32_t nodes = 0;
    for_each_count(nodes, FEW_NODES)
    {
        for (enum collective c = COLLECTIVE_ALLREDUCE; c <= COLLECTIVE_BROADCAST; c++) {
            for (uint64_t block = KIB; block <= LARGE; block *= KIB) {
                struct cost alone = cost_measure(&(struct cost_case){c, nodes, 1, block, NULL});
                struct cost many = cost_of(c, nodes, block);
                /* The root's part of a reduce stays home, and is rounded up in each round. */
                uint64_t rounding =
                    c == COLLECTIVE_REDUCE ? alone.rounds * PLAN_PART_ALIGNMENT * sizeof(float) : 0;
                assert_in_range(many.total_bytes, alone.total_bytes, alone.total_bytes + rounding);
                assert_int_equal(many.steps, alone.steps);
            }
        }
    }
}

/* Each row has the most that a node sends, in quarters of a byte for each element of a block. */
static void only_partial_results_travel_as_float32(UNUSED void **state)
{
    static const struct {
        enum collective collective;
        uint32_t nodes, ranks_per_node;
        uint64_t block_bytes;
        struct arithmetic arithmetic;
        uint64_t quarter_bytes;
    } rows[] = {
        /* Half of the block goes out as a partial, and the other half as the result. */
        {COLLECTIVE_ALLREDUCE, 2, 2, LARGE, {COLL_BFLOAT16, .op = COLL_SUM}, 2 * (4 + 2)},
        {COLLECTIVE_ALLREDUCE, 2, 2, LARGE, {COLL_FLOAT16, .op = COLL_PROD}, 2 * (4 + 2)},
        {COLLECTIVE_ALLREDUCE, 2, 2, LARGE, {COLL_FLOAT8_E4M3, .op = COLL_AVG}, 2 * (4 + 1)},
        {COLLECTIVE_ALLREDUCE, 2, 2, LARGE, {COLL_BFLOAT16, .op = COLL_MIN}, 2 * (2 + 2)},
        {COLLECTIVE_ALLREDUCE, 2, 2, LARGE, {COLL_FLOAT8_E5M2, .op = COLL_MAX}, 2 * (1 + 1)},
        {COLLECTIVE_ALLREDUCE, 2, 2, LARGE, {COLL_BFLOAT16, .narrow_partials = true}, 2 * (2 + 2)},
        {COLLECTIVE_ALLREDUCE, 4, 8, LARGE, {COLL_BFLOAT16, .op = COLL_SUM}, 3 * (4 + 2)},
        /* A lone rank's input is no partial result, unless it has been multiplied. */
        {COLLECTIVE_ALLREDUCE, 2, 1, LARGE, {COLL_BFLOAT16, .op = COLL_SUM}, 2 * (2 + 2)},
        {COLLECTIVE_ALLREDUCE, 4, 1, LARGE, {COLL_FLOAT16, .op = COLL_AVG}, 3 * (2 + 2)},
        {COLLECTIVE_ALLREDUCE, 2, 1, LARGE, {COLL_BFLOAT16, .op = COLL_PREMUL_SUM}, 2 * (4 + 2)},
        {COLLECTIVE_REDUCE, 2, 1, LARGE, {COLL_BFLOAT16, .op = COLL_SUM}, 2 * (2 + 2)},
        {COLLECTIVE_REDUCE, 2, 2, LARGE, {COLL_BFLOAT16, .op = COLL_SUM}, 2 * (4 + 2)},
        {COLLECTIVE_REDUCE_SCATTER, 4, 1, MIB, {COLL_BFLOAT16, .op = COLL_SUM}, 4 * 3 * 2},
        {COLLECTIVE_REDUCE_SCATTER, 4, 2, MIB, {COLL_BFLOAT16, .op = COLL_SUM}, 4 * 6 * 4},
        /* Small calls go level by level, and only the first level has inputs. */
        {COLLECTIVE_ALLREDUCE, 2, 1, KIB, {COLL_BFLOAT16, .op = COLL_SUM}, 4 * 2},
        {COLLECTIVE_ALLREDUCE, 2, 2, KIB, {COLL_BFLOAT16, .op = COLL_SUM}, 4 * 4},
        {COLLECTIVE_ALLREDUCE, 4, 1, KIB, {COLL_BFLOAT16, .op = COLL_SUM}, 4 * (2 + 4)},
        {COLLECTIVE_REDUCE_SCATTER, 4, 1, 8, {COLL_BFLOAT16, .op = COLL_SUM}, 4 * (2 * 2 + 4)},
    };
    for (size_t i = 0; i < ARRAY_SIZE(rows); i++) {
        struct cost cost = cost_measure(
            &(struct cost_case){rows[i].collective, rows[i].nodes, rows[i].ranks_per_node,
                                rows[i].block_bytes, &rows[i].arithmetic});
        uint64_t count = rows[i].block_bytes / dtype_size(rows[i].arithmetic.dtype);
        if (4 * cost.sent_bytes != rows[i].quarter_bytes * count)
            fail_msg("row %zu sends %g bytes for each element", i,
                     (double)cost.sent_bytes / (double)count);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(small_reductions_are_logarithmic),
        cmocka_unit_test(small_broadcasts_and_allgathers_are_logarithmic),
        cmocka_unit_test(small_exchanges_are_logarithmic),
        cmocka_unit_test(large_allreduces_send_the_least_possible),
        cmocka_unit_test(large_broadcasts_leave_each_node_once),
        cmocka_unit_test(blocks_cross_once_for_each_node_that_needs_them),
        cmocka_unit_test(more_ranks_on_a_node_cost_no_more),
        cmocka_unit_test(only_partial_results_travel_as_float32),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
