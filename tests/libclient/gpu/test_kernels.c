/* The gpu-direct lane. Where the placement has no such lane, the daemon makes these calls. */
#include "kernels/reduce.h"
#include "tests/libclient/gpu/graph.h"
#include "tests/support/ctl.h"
#include "tests/support/process.h"

#include <signal.h>

/* More than an inbox holds. */
#define LARGE_BYTES (15 * MIB)

static const struct palette on_streams = {MEMORIES(&memory_device, &memory_pooled, &memory_mapped),
                                          MODES(&mode_stream)};

static void large_run(struct test_rank *self, const struct palette *palette)
{
    static const enum operation chosen[] = {ALLREDUCE,      REDUCE,    BROADCAST,
                                            REDUCE_SCATTER, ALLTOALLV, SHIFT};
    for (size_t i = 0; i < ARRAY_SIZE(chosen); i++) {
        size_t blocks = operations[chosen[i]].per_rank[SEND] ? (size_t)self->size : 1;
        struct recipe recipe = {chosen[i], i % 2 ? COLL_FLOAT32 : COLL_INT64, .root = 1};
        recipe.count = LARGE_BYTES / blocks / dtype_size(recipe.dtype) + 3;
        recipe_vary(&recipe, self, palette);
        trial_run(self, &recipe);
    }
}

static void test_small(struct test_rank *self)
{
    const size_t bytes[] = {1000, 300 * KIB / (size_t)self->size};
    kernels_join(self);
    sweep_operations(self, &on_streams, bytes, ARRAY_SIZE(bytes));
    sweep_sizes(self, &on_streams, ALLREDUCE, 256 * KIB);
    sweep_arithmetic(self, &on_streams, 4 * KIB);
}

/* Each call is one launch, and so is a group of all. The daemon is stopped meanwhile. */
static void test_one_launch(struct test_rank *self)
{
    struct trial *trials = trials_allocate(OPERATION_COUNT);
    kernels_join(self);
    for (int grouped = 0; grouped < 2; grouped++) {
        for (enum operation operation = 0; operation < OPERATION_COUNT; operation++)
            trial_prepare(&trials[operation], self,
                          &(struct recipe){operation, COLL_FLOAT32, COLL_PREMUL_SUM, .count = 3000,
                                           .root = 1, .mode = &mode_stream,
                                           .factor_memory = &memory_device,
                                           .memory = {&memory_device, &memory_pooled}});
        bool stops =
            self->rank == 0 && kernels_run_calls(self) && !layout_spans_nodes(world->layout);
        long before = simulator_count(self, "simulated_direct_launches");
        rank_meet(self);
        if (stops)
            process_stop(rank_daemon(self)->pid);
        rank_meet(self);
        CHECK_OK(grouped ? coll_group_start() : COLL_OK);
        for (enum operation operation = 0; operation < OPERATION_COUNT; operation++)
            CHECK_OK(trial_start(&trials[operation]));
        CHECK_OK(grouped ? coll_group_end() : COLL_OK);
        CHECK_GPU(device.driver->stream_synchronize(device.streams[0]));
        CHECK(before < 0 || simulator_count(self, "simulated_direct_launches") - before ==
                                (grouped ? 1 : OPERATION_COUNT));
        rank_meet(self);
        CHECK(!stops || kill(rank_daemon(self)->pid, SIGCONT) == 0);
        for (enum operation operation = 0; operation < OPERATION_COUNT; operation++)
            trial_finish(&trials[operation]);
    }
    free(trials);
}

/* Sums of these types have a loop of their own, for operands that are aligned. */
static void test_quick_sums(struct test_rank *self)
{
    static const coll_dtype dtypes[] = {COLL_FLOAT32, COLL_FLOAT16, COLL_BFLOAT16};
    kernels_join(self);
    for (size_t i = 0; i < 4 * ARRAY_SIZE(dtypes); i++)
        trial_run(self, &(struct recipe){ALLREDUCE, dtypes[i / 4], i % 2 ? COLL_AVG : COLL_SUM,
                                         .count = i % 4 < 2 ? 9001 : 200001, .mode = &mode_stream,
                                         .memory = {&memory_device, &memory_device},
                                         .in_place = i % 3 == 0});
}

/* The root's kernel ends first, and its inbox must outlast the others' kernels. */
static void test_root_leaves_at_once(struct test_rank *self)
{
    struct trial trial;
    kernels_join(self);
    trial_prepare(&trial, self,
                  &(struct recipe){BROADCAST, COLL_UINT8, .count = 4 * MIB, .mode = &mode_stream,
                                   .memory = {&memory_device, &memory_device}});
    CHECK_OK(trial_start(&trial));
    rank_leave(self);
    CHECK_GPU(device.driver->stream_synchronize(trial.stream));
    trial_check(&trial);
    trial_release(&trial);
}

static void test_large(struct test_rank *self)
{
    kernels_join(self);
    large_run(self, &on_streams);
}

/* Hundreds of calls, of any kind and size, are still one kernel that waits. */
static void test_long_list(struct test_rank *self)
{
    enum { CALLS = 300 };
    static struct recipe recipes[CALLS];
    struct graph graph;
    kernels_join(self);
    for (size_t i = 0; i < CALLS; i++)
        recipes[i] = i % 50 ? (struct recipe){i < 150 ? ALLREDUCE
                                              : i % 2 ? ALLGATHERV
                                                      : SHIFT,
                                              COLL_INT32,
                                              .count = i,
                                              .root = 1,
                                              .mode = &mode_stream,
                                              .memory = {&memory_device, &memory_device}}
                            : recipe_random(self, &on_streams, ALLREDUCE, 100 * KIB);
    graph_capture(&graph, self, recipes, CALLS, true);
    long before = simulator_count(self, "simulated_direct_launches");
    graph_launch(&graph);
    graph_check(&graph);
    CHECK(before < 0 || simulator_count(self, "simulated_direct_launches") == before + 1);
    graph_destroy(&graph);
}

static void test_beside_a_blocking_rank(struct test_rank *self)
{
    const struct palette blocking = {on_streams.memories, MODES(&mode_blocking)};
    kernels_join(self);
    large_run(self, self->rank == 1 ? &blocking : &on_streams);
}

/* Random calls and groups, with ranks that come late. COLLD_TEST_STRESS makes them more, and
 * larger. */
static void test_skew(struct test_rank *self)
{
    enum { MOST_CALLS = 12 };
    uint64_t stress = suite_setting("COLLD_TEST_STRESS", 1);
    CLEANUP(free_pointer) struct trial *trials = trials_allocate(MOST_CALLS);
    kernels_join(self);
    for (uint64_t round = 0; round < 6 * stress; round++) {
        size_t count = 1 + random_below(&self->common, MOST_CALLS);
        for (size_t i = 0; i < count; i++) {
            size_t most = (size_t)64 << random_below(&self->common, stress > 1 ? 17 : 12);
            struct recipe recipe = recipe_any(self, &on_streams, most);
            recipe.mode = random_below(&self->own, 3) ? &mode_stream : &mode_second_stream;
            trial_prepare(&trials[i], self, &recipe);
        }
        if (!random_below(&self->own, 3))
            stream_delay(device.streams[random_below(&self->own, 2)], 1);
        trials_run(trials, count, random_below(&self->common, 2));
    }
}

/* Each call's channels find the counters that other sizes, and replays, have left. */
static void test_sizes_in_turn(struct test_rank *self)
{
    enum { CALLS = 24 };
    CLEANUP(free_pointer) struct trial *trials = trials_allocate(CALLS);
    struct graph graph;
    kernels_join(self);
    struct recipe recipes[] = {recipe_random(self, &on_streams, ALLREDUCE, 100),
                               recipe_random(self, &on_streams, ALLREDUCE, 400 * KIB)};
    graph_capture(&graph, self, recipes, ARRAY_SIZE(recipes), false);
    for (int round = 0; round < 2; round++) {
        graph_refill(&graph);
        for (size_t i = 0; i < CALLS; i++) {
            struct recipe recipe = recipe_any(self, &on_streams, 300 * KIB);
            trial_prepare(&trials[i], self, &recipe);
        }
        graph_launch(&graph);
        trials_run(trials, CALLS, false);
        graph_check(&graph);
    }
    graph_destroy(&graph);
}

/* From plain memory through the ring, and from zero-copy memory. The next is not late. */
static void test_blocks_exit_early(struct test_rank *self)
{
    kernels_join(self);
    for (int i = 0; i < 4; i++) {
        const struct memory *memory = i < 2 ? &memory_device : &memory_shared_gpu;
        struct trial trial;
        trial_prepare(&trial, self,
                      &(struct recipe){SHIFT, COLL_UINT8, .count = 5 * MIB + 3, .root = 1,
                                       .mode = &mode_stream, .memory = {memory, memory}});
        long before = simulator_count(self, "simulated_direct_launches");
        uint8_t *send = trial.homes[SEND]->base + trial.starts[SEND];
        uint8_t *recv = trial.homes[RECV]->base + trial.starts[RECV];
        coll_call call = {sizeof call, COLL_ON_STREAM, .stream = device.streams[0]};
        if (self->rank == 0)
            CHECK_OK(coll_recv(self->comm, recv, trial.recipe.count, COLL_UINT8, 1, &call));
        if (self->rank == 0 && i % 2 == 0) {
            usleep(20000);
            CHECK_EVENTUALLY(before < 0 ||
                             (simulator_count(self, "simulated_direct_launches") > before &&
                              simulator_count(self, "simulated_running_blocks") == 2));
        }
        rank_meet(self);
        CHECK_OK(coll_send(self->comm, send, trial.recipe.count, COLL_UINT8, !self->rank, &call));
        if (self->rank == 1)
            CHECK_OK(coll_recv(self->comm, recv, trial.recipe.count, COLL_UINT8, 0, &call));
        CHECK_GPU(device.driver->stream_synchronize(call.stream));
        CHECK(simulator_count(self, "simulated_granted_blocks") <= 0);
        trial_check(&trial);
        trial_release(&trial);
    }
}

/* Large chunks lie in GPU memory exactly where the daemons' provider reaches that. */
static void test_gpu_pools(struct test_rank *self)
{
    kernels_join(self);
    large_run(self, &on_streams);
    sweep_random(self, &on_streams, 10, MIB);
    CHECK(ctl_run(rank_daemon(self), LIST("topology", "--json")) == 0);
    CHECK(strstr(ctl_output, "\"gpu_pool_bytes\": ") != NULL);
    bool has_none = strstr(ctl_output, "\"gpu_pool_bytes\": 0,");
    CHECK(has_none == !getenv("COLLD_TEST_GPU_POOLS"));
    rank_meet(self);
}

const struct test kernel_tests[] = {
    {"kernels-gpu-pools", test_gpu_pools, "aab", TEST_UNJOINED},
    {"kernels-small", test_small, "aaa aaaaa", TEST_UNJOINED},
    {"kernels-early-exit", test_blocks_exit_early, "aa", TEST_UNJOINED},
    {"kernels-one-launch", test_one_launch, "aa aaaa aab", TEST_UNJOINED},
    {"kernels-root-leaves-at-once", test_root_leaves_at_once, "aaa aab", TEST_UNJOINED},
    {"kernels-quick-sums", test_quick_sums, "aa aaaaa aabc", TEST_UNJOINED},
    {"kernels-large", test_large, "aa aaa aab", TEST_UNJOINED},
    {"kernels-long-list", test_long_list, "aa ab", TEST_UNJOINED},
    {"kernels-beside-a-blocking-rank", test_beside_a_blocking_rank, "aa", TEST_UNJOINED},
    {"kernels-skew", test_skew, "aa aaa aaaaaaaa aabb", TEST_UNJOINED},
    {"kernels-in-turn", test_sizes_in_turn, "aa aaaa aabb", TEST_UNJOINED},
    {0},
};
