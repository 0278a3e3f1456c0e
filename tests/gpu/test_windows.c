/*
 * Calls that the ranks' own kernels make, at sizes that go round the windows. Where the placement
 * has no windows, the daemon makes them.
 */
#include "kernels/reduce.h"
#include "tests/gpu/graph.h"

#include <dlfcn.h>

/* More than a window holds. */
#define LARGE_BYTES (15 * MIB)

static const struct palette scripted = {MEMORIES(&memory_device, &memory_pooled, &memory_mapped),
                                        WAYS(&way_stream)};

static void windows_join(struct team *team)
{
    CHECK_OK(
        team_join(team, "windows", &(coll_comm_options){.tuning = "daemon_lane_gpu=1000000000"}));
}

/* Only the simulator tells, and these of its machines have scripts. */
static bool scripts_are_counted(unsigned *count, bool on_channels)
{
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    unsigned (*ask)(bool) = driver ? dlsym(driver, "simulated_scripts_run") : NULL;
    *count = ask ? ask(on_channels) : 0;
    return ask && !suite_setting("COLLD_TEST_HIP_EVERY", 0) &&
           (device.concurrent || suite_setting("COLLD_TEST_ROTATE_GPUS", 0));
}

static void large_run(struct team *team, const struct palette *palette, bool on_channels)
{
    static const enum operation chosen[] = {ALLREDUCE, REDUCE, BROADCAST, REDUCE_SCATTER,
                                            ALLTOALLV};
    for (size_t i = 0; i < ARRAY_SIZE(chosen); i++) {
        size_t blocks = operations[chosen[i]].per_rank[SEND] ? (size_t)team->size : 1;
        struct recipe recipe = {chosen[i], i % 2 ? COLL_FLOAT32 : COLL_INT64, .root = 1};
        recipe.count = LARGE_BYTES / blocks / dtype_size(recipe.dtype) + 3;
        recipe_vary(&recipe, team, palette);
        unsigned before, after;
        scripts_are_counted(&before, on_channels);
        trial_run(team, &recipe);
        /* No rank knows the size of an alltoallv, so a daemon beside them takes it. */
        if (scripts_are_counted(&after, on_channels) && chosen[i] != ALLTOALLV)
            CHECK(after - before == (palette == &scripted));
    }
}

static void test_scripts(struct team *team)
{
    const size_t bytes[] = {1000, 300 * KIB / (size_t)team->size};
    windows_join(team);
    sweep_operations(team, &scripted, bytes, ARRAY_SIZE(bytes));
    sweep_sizes(team, &scripted, ALLREDUCE, 256 * KIB);
    sweep_arithmetic(team, &scripted, 4 * KIB);
}

/* Sums of these types have a loop of their own, for operands that are aligned. */
static void test_quick_sums(struct team *team)
{
    static const coll_dtype dtypes[] = {COLL_FLOAT32, COLL_FLOAT16, COLL_BFLOAT16};
    windows_join(team);
    for (size_t i = 0; i < 4 * ARRAY_SIZE(dtypes); i++)
        trial_run(team, &(struct recipe){ALLREDUCE, dtypes[i / 4], i % 2 ? COLL_AVG : COLL_SUM,
                                         .count = i % 4 < 2 ? 9001 : 200001, .way = &way_stream,
                                         .memory = {&memory_device, &memory_device},
                                         .in_place = i % 3 == 0});
}

/* With the most ranks, pushing makes the longest script. */
static void test_longest_script(struct team *team)
{
    windows_join(team);
    trial_run(team, &(struct recipe){ALLREDUCE, COLL_INT32, .count = 120000, .way = &way_stream,
                                     .memory = {&memory_device, &memory_device}});
}

/* The root's kernel ends first, and its window must outlast the others' kernels. */
static void test_root_leaves_at_once(struct team *team)
{
    struct trial trial;
    windows_join(team);
    trial_prepare(&trial, team,
                  &(struct recipe){BROADCAST, COLL_UINT8, .count = 4 * MIB, .way = &way_stream,
                                   .memory = {&memory_device, &memory_device}});
    CHECK_OK(trial_start(&trial));
    team_leave(team);
    CHECK_GPU(device.driver->stream_synchronize(trial.stream));
    trial_check(&trial);
    trial_release(&trial);
}

static void test_large_scripts(struct team *team)
{
    windows_join(team);
    large_run(team, &scripted, true);
}

static void test_scripts_beside_a_blocking_rank(struct team *team)
{
    const struct palette blocking = {scripted.memories, WAYS(&way_blocking)};
    windows_join(team);
    large_run(team, team->rank == 1 ? &blocking : &scripted, false);
}

/* Each call's channels find the counters that other sizes, and replays, have left. */
static void test_sizes_in_turn(struct team *team)
{
    enum { CALLS = 24 };
    CLEANUP(free_pointer) struct trial *trials = trials_allocate(CALLS);
    struct graph graph;
    windows_join(team);
    struct recipe recipes[] = {recipe_random(team, &scripted, ALLREDUCE, 100),
                               recipe_random(team, &scripted, ALLREDUCE, 400 * KIB)};
    graph_capture(&graph, team, recipes, ARRAY_SIZE(recipes), false);
    for (int turn = 0; turn < 2; turn++) {
        graph_refill(&graph);
        for (size_t i = 0; i < CALLS; i++) {
            struct recipe recipe = recipe_any(team, &scripted, 300 * KIB);
            trial_prepare(&trials[i], team, &recipe);
        }
        graph_launch(&graph);
        trials_run(trials, CALLS, false);
        graph_check(&graph);
    }
    graph_destroy(&graph);
}

const struct test window_tests[] = {
    {"scripts-small", test_scripts, "aaa aaaaa", TEST_UNJOINED},
    {"scripts-longest", test_longest_script, "aaaaaaaa", TEST_UNJOINED},
    {"scripts-root-leaves-at-once", test_root_leaves_at_once, "aaa", TEST_UNJOINED},
    {"scripts-quick-sums", test_quick_sums, "aa aaa", TEST_UNJOINED},
    {"windows-large", test_large_scripts, "aa aaa", TEST_UNJOINED},
    {"scripts-beside-a-blocking-rank", test_scripts_beside_a_blocking_rank, "aa", TEST_UNJOINED},
    {"scripts-in-turn", test_sizes_in_turn, "aa aaaa", TEST_UNJOINED},
    {0},
};
