/*
 * Calls that the ranks' own kernels make, at sizes that go round the p2p buffers. Where the
 * placement has no p2p buffers, the daemon makes them.
 */
#include "kernels/reduce.h"
#include "tests/libclient/gpu/graph.h"

#include <dlfcn.h>

/* More than a p2p buffer holds. */
#define LARGE_BYTES (15 * MIB)

static const struct palette has_device_plan = {
    MEMORIES(&memory_device, &memory_pooled, &memory_mapped), MODES(&mode_stream)};

static void p2p_buffers_join(struct test_rank *self)
{
    CHECK_OK(rank_join(self, "p2p", &(coll_comm_options){.tuning = "daemon_lane_gpu=1000000000"}));
}

/* Only the simulator tells, and these of its machines have device plans. */
static bool device_plans_are_counted(unsigned *count, bool on_channels)
{
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    unsigned (*ask)(bool) = driver ? dlsym(driver, "simulated_device_plans_run") : NULL;
    *count = ask ? ask(on_channels) : 0;
    return ask && !suite_setting("COLLD_TEST_HIP_EVERY", 0) &&
           (device.concurrent || suite_setting("COLLD_TEST_ROTATE_GPUS", 0));
}

static void large_run(struct test_rank *self, const struct palette *palette, bool on_channels)
{
    static const enum operation chosen[] = {ALLREDUCE, REDUCE, BROADCAST, REDUCE_SCATTER,
                                            ALLTOALLV};
    for (size_t i = 0; i < ARRAY_SIZE(chosen); i++) {
        size_t blocks = operations[chosen[i]].per_rank[SEND] ? (size_t)self->size : 1;
        struct recipe recipe = {chosen[i], i % 2 ? COLL_FLOAT32 : COLL_INT64, .root = 1};
        recipe.count = LARGE_BYTES / blocks / dtype_size(recipe.dtype) + 3;
        recipe_vary(&recipe, self, palette);
        unsigned before, after;
        device_plans_are_counted(&before, on_channels);
        trial_run(self, &recipe);
        /* No rank knows the size of an alltoallv, so a daemon beside them takes it. */
        if (device_plans_are_counted(&after, on_channels) && chosen[i] != ALLTOALLV)
            CHECK(after - before == (palette == &has_device_plan));
    }
}

static void test_device_plans(struct test_rank *self)
{
    const size_t bytes[] = {1000, 300 * KIB / (size_t)self->size};
    p2p_buffers_join(self);
    sweep_operations(self, &has_device_plan, bytes, ARRAY_SIZE(bytes));
    sweep_sizes(self, &has_device_plan, ALLREDUCE, 256 * KIB);
    sweep_arithmetic(self, &has_device_plan, 4 * KIB);
}

/* Sums of these types have a loop of their own, for operands that are aligned. */
static void test_quick_sums(struct test_rank *self)
{
    static const coll_dtype dtypes[] = {COLL_FLOAT32, COLL_FLOAT16, COLL_BFLOAT16};
    p2p_buffers_join(self);
    for (size_t i = 0; i < 4 * ARRAY_SIZE(dtypes); i++)
        trial_run(self, &(struct recipe){ALLREDUCE, dtypes[i / 4], i % 2 ? COLL_AVG : COLL_SUM,
                                         .count = i % 4 < 2 ? 9001 : 200001, .mode = &mode_stream,
                                         .memory = {&memory_device, &memory_device},
                                         .in_place = i % 3 == 0});
}

/* With the most ranks, pushing makes the longest device plan. */
static void test_longest_device_plan(struct test_rank *self)
{
    p2p_buffers_join(self);
    trial_run(self, &(struct recipe){ALLREDUCE, COLL_INT32, .count = 120000, .mode = &mode_stream,
                                     .memory = {&memory_device, &memory_device}});
}

/* The root's kernel ends first, and its p2p buffer must outlast the others' kernels. */
static void test_root_leaves_at_once(struct test_rank *self)
{
    struct trial trial;
    p2p_buffers_join(self);
    trial_prepare(&trial, self,
                  &(struct recipe){BROADCAST, COLL_UINT8, .count = 4 * MIB, .mode = &mode_stream,
                                   .memory = {&memory_device, &memory_device}});
    CHECK_OK(trial_start(&trial));
    rank_leave(self);
    CHECK_GPU(device.driver->stream_synchronize(trial.stream));
    trial_check(&trial);
    trial_release(&trial);
}

static void test_large_device_plans(struct test_rank *self)
{
    p2p_buffers_join(self);
    large_run(self, &has_device_plan, true);
}

static void test_device_plans_beside_a_blocking_rank(struct test_rank *self)
{
    const struct palette blocking = {has_device_plan.memories, MODES(&mode_blocking)};
    p2p_buffers_join(self);
    large_run(self, self->rank == 1 ? &blocking : &has_device_plan, false);
}

/* Each call's channels find the counters that other sizes, and replays, have left. */
static void test_sizes_in_turn(struct test_rank *self)
{
    enum { CALLS = 24 };
    CLEANUP(free_pointer) struct trial *trials = trials_allocate(CALLS);
    struct graph graph;
    p2p_buffers_join(self);
    struct recipe recipes[] = {recipe_random(self, &has_device_plan, ALLREDUCE, 100),
                               recipe_random(self, &has_device_plan, ALLREDUCE, 400 * KIB)};
    graph_capture(&graph, self, recipes, ARRAY_SIZE(recipes), false);
    for (int round = 0; round < 2; round++) {
        graph_refill(&graph);
        for (size_t i = 0; i < CALLS; i++) {
            struct recipe recipe = recipe_any(self, &has_device_plan, 300 * KIB);
            trial_prepare(&trials[i], self, &recipe);
        }
        graph_launch(&graph);
        trials_run(trials, CALLS, false);
        graph_check(&graph);
    }
    graph_destroy(&graph);
}

const struct test p2p_buffer_tests[] = {
    {"device-plans-small", test_device_plans, "aaa aaaaa", TEST_UNJOINED},
    {"device-plans-longest", test_longest_device_plan, "aaaaaaaa", TEST_UNJOINED},
    {"device-plans-root-leaves-at-once", test_root_leaves_at_once, "aaa", TEST_UNJOINED},
    {"device-plans-quick-sums", test_quick_sums, "aa aaa", TEST_UNJOINED},
    {"p2p-buffers-large", test_large_device_plans, "aa aaa", TEST_UNJOINED},
    {"device-plans-beside-a-blocking-rank", test_device_plans_beside_a_blocking_rank, "aa",
     TEST_UNJOINED},
    {"device-plans-in-turn", test_sizes_in_turn, "aa aaaa", TEST_UNJOINED},
    {0},
};
