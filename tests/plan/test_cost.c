/* The bounds on what collectives cost, on nodes of 8 GPUs that have a NIC each. */
#include "tests/plan/cost.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

#define RANKS 8
#define LARGE (1024 * MIB)

static const uint32_t node_counts[] = {2, 3, 4, 5, 6, 7, 8, 9, 12, 17, 31, 64, 100, 1023, 1024};

/* Beyond this, plans with a step for every rank take too long to make many of them. */
#define FEW_NODES 100

#define for_each_count(nodes, most)                                                                \
    for (const uint32_t *at = node_counts, *end = at + ARRAY_SIZE(node_counts);                    \
         at < end && ((nodes) = *at) <= (most); at++)

#define CALL(collective, nodes, bytes) (&(struct cost_case){collective, nodes, RANKS, bytes, NULL})

static uint32_t log2_up(uint32_t nodes)
{
    return 32 - (uint32_t)__builtin_clz(nodes - 1);
}

static uint64_t nic_bytes(const struct cost *cost)
{
    return max_u64(cost->sent_bytes, cost->received_bytes);
}

/* Rounding parts up may add a little to the busiest one's share. */
static void assert_share(uint64_t bytes, uint64_t least, uint64_t most)
{
    assert_in_range(bytes, least, most + most / 100);
}

/* The signature check is counted. Nodes beyond a power of two take part first and last. */
static void small_calls_are_logarithmic(UNUSED void **state)
{
    uint32_t nodes = 0;
    for_each_count(nodes, 1024)
    {
        for (enum collective c = COLLECTIVE_BARRIER; c <= COLLECTIVE_ALLTOALL; c++) {
            if (nodes > FEW_NODES && c > COLLECTIVE_BROADCAST)
                continue;
            const struct cost_case *call = CALL(c, nodes, 8);
            assert_in_range(cost_hops(call, true), log2_up(nodes), log2_up(nodes) + 1);
            if (c <= COLLECTIVE_ALLGATHER)
                assert_in_range(cost_measure(call).links, 1,
                                (c <= COLLECTIVE_REDUCE ? 1 : 3) * log2_up(nodes));
        }
    }
}

/* No allreduce can send less than 2 (N - 1) / N of the message from every node. */
static void a_large_allreduce_shares_its_bytes_evenly(UNUSED void **state)
{
    uint32_t nodes = 0;
    for_each_count(nodes, 1024)
    {
        struct cost cost = cost_measure(CALL(COLLECTIVE_ALLREDUCE, nodes, LARGE));
        uint64_t shard = LARGE / RANKS, least = 2 * shard * (nodes - 1) / nodes;
        bool pairs = nodes > 8 && nodes & (nodes - 1);
        assert_share(nic_bytes(&cost), least, pairs ? 2 * shard : least);
        assert_share(cost.link_bytes, 2 * shard, 2 * shard);
        assert_in_range(cost.links, 1, nodes < 8 ? nodes - 1 : (pairs ? 2 : 1) * log2_up(nodes));
    }
}

static void a_large_broadcast_leaves_each_node_once(UNUSED void **state)
{
    uint32_t nodes = 0;
    for_each_count(nodes, 1024)
    {
        struct cost cost = cost_measure(CALL(COLLECTIVE_BROADCAST, nodes, LARGE));
        assert_int_equal(cost.sent_bytes, LARGE / RANKS);
        assert_int_equal(cost.received_bytes, LARGE / RANKS);
        assert_int_equal(cost.link_bytes, 2 * LARGE / RANKS); /* the root's shard, and the peer's */
        assert_in_range(cost.links, 1, log2_up(nodes) + 6);
    }
}

/* Between two GPUs goes one block for every node. */
static void blocks_cross_once_for_each_node_that_needs_them(UNUSED void **state)
{
    uint32_t nodes = 0;
    for_each_count(nodes, FEW_NODES)
    {
        uint64_t others = MIB * (nodes - 1), all = MIB * nodes;
        struct cost cost = cost_measure(CALL(COLLECTIVE_ALLGATHER, nodes, MIB));
        assert_int_equal(nic_bytes(&cost), others);
        assert_int_equal(cost.link_bytes, all);
        cost = cost_measure(CALL(COLLECTIVE_REDUCE_SCATTER, nodes, MIB));
        assert_in_range(nic_bytes(&cost), others,
                        others + (nodes & (nodes - 1) ? MIB * log2_up(nodes) : 0));
        assert_int_equal(cost.link_bytes, all);
    }
}

/* Bundles are dealt out to the NICs by node, and pass through the GPU of their NIC. */
static void exchanged_blocks_cross_once(UNUSED void **state)
{
    uint32_t nodes = 0;
    for_each_count(nodes, FEW_NODES)
    {
        uint64_t others = RANKS * MIB * (nodes - 1), dealt = RANKS * MIB * round_up(nodes, RANKS);
        bool bundles = nodes > 64;
        struct cost cost = cost_measure(CALL(COLLECTIVE_ALLTOALL, nodes, MIB));
        assert_in_range(nic_bytes(&cost), others, bundles ? dealt : others);
        assert_in_range(cost.link_bytes, MIB, MIB + (bundles ? 2 * dealt / RANKS : 0));
        for (enum collective c = COLLECTIVE_GATHER; c <= COLLECTIVE_SCATTER; c++) {
            cost = cost_measure(CALL(c, nodes, MIB));
            assert_in_range(nic_bytes(&cost), others / RANKS, bundles ? dealt / RANKS : others);
        }
    }
}

static uint64_t large_block(enum collective collective)
{
    return collective <= COLLECTIVE_BROADCAST ? LARGE : MIB;
}

static void transfers_check(const struct cost_case *call, uint64_t least)
{
    struct cost cost = cost_measure(call);
    if (cost.mean_transfer < least)
        fail_msg("%s on %u nodes has transfers of %llu bytes on average",
                 collective_traits[call->collective].name, call->nodes,
                 (unsigned long long)cost.mean_transfer);
}

/* The mean, and so also the size that is weighted by bytes. */
static void large_calls_have_large_transfers(UNUSED void **state)
{
    static const struct arithmetic narrow = {COLL_BFLOAT16, .op = COLL_SUM};
    uint32_t nodes = 0;
    for_each_count(nodes, 1024)
    {
        for (enum collective c = COLLECTIVE_ALLREDUCE; c <= COLLECTIVE_ALLTOALL; c++) {
            struct cost_case call = {c, nodes, RANKS, large_block(c), NULL};
            bool rooted_blocks = c == COLLECTIVE_GATHER || c == COLLECTIVE_SCATTER;
            if (nodes == 1023 && c >= COLLECTIVE_GATHER)
                continue;
            transfers_check(&call, nodes > FEW_NODES && rooted_blocks ? 16 * KIB : 32 * KIB);
            call.arithmetic = &narrow;
            if (collective_traits[c].reduces) /* its results are half as wide */
                transfers_check(&call, 24 * KIB);
        }
    }
}

/* With all the rounds in flight that each actor allows. A GPU's inbox is counted by itself. */
static void a_node_of_1024_needs_under_a_gibibyte(UNUSED void **state)
{
    const struct cost_case *any = CALL(COLLECTIVE_ALLREDUCE, 1024, LARGE);
    assert_in_range(cost_node_bytes(any, NODE_GPU_RANK, BUFFER_SCRATCH), 1, 512 * MIB);
    assert_in_range(cost_node_bytes(any, NODE_GPU_RANK, BUFFER_INBOX) / RANKS, 1, 304 * MIB);
    for (enum collective c = COLLECTIVE_ALLREDUCE; c < COLLECTIVE_TRANSFER; c++) {
        const struct cost_case *call = CALL(c, 1024, large_block(c));
        assert_in_range(cost_node_bytes(call, NODE_HOST_RANK, BUFFER_SCRATCH), 1, 512 * MIB);
        assert_in_range(cost_node_bytes(call, NODE_DAEMON, BUFFER_SCRATCH), 1, 512 * MIB);
    }
}

static void small_calls_need_little_memory(UNUSED void **state)
{
    for (enum collective c = COLLECTIVE_BARRIER; c < COLLECTIVE_TRANSFER; c++)
        for (enum node_actor actor = NODE_DAEMON; actor <= NODE_HOST_RANK; actor++)
            assert_in_range(cost_node_bytes(CALL(c, 8, 4), actor, BUFFER_SCRATCH), 1, 64 * KIB);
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
        {COLLECTIVE_ALLREDUCE, 2, 1, LARGE, {COLL_BFLOAT16, .op = COLL_PREMUL_SUM}, 2 * (4 + 2)},
        {COLLECTIVE_REDUCE, 2, 1, LARGE, {COLL_BFLOAT16, .op = COLL_SUM}, 2 * (2 + 2)},
        {COLLECTIVE_REDUCE, 2, 2, LARGE, {COLL_BFLOAT16, .op = COLL_SUM}, 2 * (4 + 2)},
        {COLLECTIVE_REDUCE_SCATTER, 3, 1, MIB, {COLL_BFLOAT16, .op = COLL_SUM}, 4 * 2 * 2},
        {COLLECTIVE_REDUCE_SCATTER, 4, 2, MIB, {COLL_BFLOAT16, .op = COLL_SUM}, 4 * 6 * 4},
        /* Halving and doubling go level by level, and only the first level has inputs. */
        {COLLECTIVE_ALLREDUCE, 4, 1, LARGE, {COLL_FLOAT16, .op = COLL_AVG}, 2 * 2 + 4 + 3 * 2},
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
        uint64_t shards = rows[i].block_bytes >= MIB ? rows[i].ranks_per_node : 1;
        if (4 * cost.sent_bytes * shards != rows[i].quarter_bytes * count)
            fail_msg("row %zu sends %g bytes for each element", i,
                     (double)(cost.sent_bytes * shards) / (double)count);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(small_calls_are_logarithmic),
        cmocka_unit_test(a_large_allreduce_shares_its_bytes_evenly),
        cmocka_unit_test(a_large_broadcast_leaves_each_node_once),
        cmocka_unit_test(blocks_cross_once_for_each_node_that_needs_them),
        cmocka_unit_test(exchanged_blocks_cross_once),
        cmocka_unit_test(large_calls_have_large_transfers),
        cmocka_unit_test(a_node_of_1024_needs_under_a_gibibyte),
        cmocka_unit_test(small_calls_need_little_memory),
        cmocka_unit_test(only_partial_results_travel_as_float32),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
