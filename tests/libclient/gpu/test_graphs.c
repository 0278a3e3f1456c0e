/* Calls in captured graphs. */
#include "tests/libclient/gpu/graph.h"

static void graph_replay(struct graph *graph)
{
    graph_refill(graph);
    graph_launch(graph);
    graph_check(graph);
}

/* Both graphs and an eager call between them are in flight together. */
static void graphs_replay_at_once(struct test_rank *self, const struct palette *palette,
                                  struct graph *first, struct graph *second)
{
    struct recipe recipe = recipe_random(self, palette, ALLREDUCE, 1000);
    recipe.mode = &mode_stream;
    struct trial eager;
    trial_prepare(&eager, self, &recipe);
    graph_refill(first);
    graph_refill(second);
    graph_launch(first);
    CHECK_OK(trial_start(&eager));
    graph_launch(second);
    graph_check(first);
    graph_check(second);
    trial_finish(&eager);
}

static void two_graphs_check(struct test_rank *self, const struct palette *palette)
{
    static const enum operation choices[] = {ALLREDUCE, ALLGATHERV, SHIFT,    BARRIER,
                                             ALLREDUCE, SHIFT,      ALLREDUCE};
    static const size_t bytes[] = {100, 3000, 20 * KIB, 0, 300 * KIB, 100, 100};
    struct recipe recipes[ARRAY_SIZE(choices)];
    for (size_t i = 0; i < ARRAY_SIZE(choices); i++)
        recipes[i] = recipe_random(self, palette, choices[i], bytes[i]);
    struct graph graphs[2];
    graph_capture(&graphs[0], self, recipes, 4, false);
    graph_capture(&graphs[1], self, recipes + 4, 3, true);
    for (int round = 0; round < 2; round++) {
        graph_replay(&graphs[round]);
        graph_replay(&graphs[round]);
        sweep_random(self, palette, 1, 10 * KIB);
        graph_replay(&graphs[!round]);
        graphs_replay_at_once(self, palette, &graphs[round], &graphs[!round]);
    }
    graph_destroy(&graphs[0]);
    graph_destroy(&graphs[1]);
}

static void test_two_graphs(struct test_rank *self)
{
    two_graphs_check(self, &device_palette);
}

static void test_two_graphs_staged(struct test_rank *self)
{
    two_graphs_check(self, &staged_palette);
}

static void test_two_graphs_mixed(struct test_rank *self)
{
    two_graphs_check(self, &mixed_palette);
}

static void test_graphs_made_again(struct test_rank *self)
{
    for (enum operation operation = 0; operation < OPERATION_COUNT; operation++) {
        struct recipe recipe = recipe_random(self, &device_palette, operation, 5000);
        struct graph graph;
        graph_capture(&graph, self, &recipe, 1, false);
        for (unsigned replays = 1 + operation % 2; replays > 0; replays--)
            graph_replay(&graph);
        graph_destroy(&graph);
    }
}

/* Capturing is no call, so only one rank need do it, and its replay pairs with an eager call. */
static void test_replay_meets_eager_call(struct test_rank *self)
{
    struct recipe recipe = {
        ALLREDUCE, COLL_FLOAT32,         .count = 3000,
        .seed = 1, .mode = &mode_stream, .memory = {&memory_device, &memory_device}};
    struct graph graph;
    if (self->rank == 0) {
        graph_capture(&graph, self, &recipe, 1, false);
        graph_destroy(&graph);
        graph_capture(&graph, self, &recipe, 1, false);
        graph_launch(&graph);
        graph_check(&graph);
        graph_destroy(&graph);
    } else {
        trial_run(self, &recipe);
    }
    recipe.seed = 2;
    trial_run(self, &recipe);
}

/*
 * A side stream tells replays of a refusal, which must not happen under a later call's kernel. The
 * library learns of a graph's end only if it has a call in the daemon lane, as this one may.
 */
static void test_refusal_outlives_graph(struct test_rank *self)
{
    struct recipe recipe = {
        ALLREDUCE, COLL_INT32,           .count = 2 * MIB,
        .root = 1, .mode = &mode_stream, .memory = {&memory_device, &memory_device}};
    struct trial trial;
    struct graph graph;
    graph_capture(&graph, self, &recipe, 1, false);
    CHECK(coll_allreduce(self->comm, NULL, NULL, 1, COLL_INT32, COLL_SUM, NULL) ==
          COLL_ERR_INVALID);
    graph_destroy(&graph);
    recipe.count = 100;
    trial_prepare(&trial, self, &recipe);
    usleep(20 * 1000);
    recipe.operation = SHIFT; /* Its capture makes the library notice that the other has gone. */
    graph_capture(&graph, self, &recipe, 1, false);
    long before = simulator_count(self, "simulated_event_waits");
    CHECK_OK(trial_start(&trial));
    CHECK(before < 0 || simulator_count(self, "simulated_event_waits") > before);
    trial_finish(&trial);
    graph_destroy(&graph);
}

/*
 * A replay and another call have the same signature, and are issued in one order. On one rank the
 * first of them is held up, and on the other the second.
 */
static void order_check(struct test_rank *self, struct graph *graph, const struct mode *mode,
                        bool replay_first)
{
    struct recipe recipe = graph->trials[0].recipe;
    struct trial other;
    recipe.seed = 0;
    recipe.mode = mode;
    trial_prepare(&other, self, &recipe);
    graph_refill(graph);
    /* A call that the host drives follows the default stream. */
    void *others_stream = mode == &mode_second_stream ? device.streams[1] : NULL;
    stream_delay(self->rank % 2 ? device.streams[0] : others_stream, 20);
    if (replay_first)
        graph_launch(graph);
    CHECK_OK(trial_start(&other));
    if (!replay_first)
        graph_launch(graph);
    graph_check(graph);
    trial_finish(&other);
}

static void test_order_of_issue(struct test_rank *self)
{
    const struct mode *const modes[] = {&mode_second_stream, &mode_request, &mode_blocking};
    for (int transfers = 0; transfers < 2; transfers++) {
        struct graph graph;
        graph_capture(&graph, self,
                      &(struct recipe){transfers ? SHIFT : ALLREDUCE, COLL_INT32, .count = 3000,
                                       .root = 1, .memory = {&memory_device, &memory_device}},
                      1, false);
        for (size_t i = 0; i < 2 * ARRAY_SIZE(modes); i++)
            order_check(self, &graph, modes[i / 2], i % 2);
        graph_destroy(&graph);
    }
}

static void test_order_of_replays(struct test_rank *self)
{
    struct recipe recipe = {ALLREDUCE, COLL_INT32, .count = 3000, .mode = &mode_second_stream,
                            .memory = {&memory_device, &memory_device}};
    struct graph graphs[2];
    struct trial before;
    trial_run(self, &recipe);
    trial_prepare(&before, self, &recipe);
    graph_prepare(&graphs[0], self, &recipe, 1);
    graph_prepare(&graphs[1], self, &recipe, 1);
    /* This call is issued while no graph exists. */
    stream_delay(device.streams[1], self->rank % 2 * 50);
    CHECK_OK(trial_start(&before));
    graph_record(&graphs[0], false);
    graph_record(&graphs[1], false);
    graph_launch(&graphs[0]);
    graph_check(&graphs[0]);
    trial_finish(&before);

    graph_refill(&graphs[0]);
    stream_delay(device.streams[self->rank % 2], 20);
    graph_launch(&graphs[0]);
    CHECK_GPU(device.driver->graph_launch(graphs[1].executable, device.streams[1]));
    CHECK_GPU(device.driver->stream_synchronize(device.streams[1]));
    for (int i = 0; i < 2; i++) {
        graph_check(&graphs[i]);
        graph_destroy(&graphs[i]);
    }
}

/* Each replay reads a factor in GPU memory anew, and keeps one from the host as it was. */
static void test_factors(struct test_rank *self)
{
    const struct memory *const places[] = {&memory_device, &memory_pooled, &memory_heap};
    struct recipe recipes[ARRAY_SIZE(places)];
    for (size_t i = 0; i < ARRAY_SIZE(places); i++)
        recipes[i] = (struct recipe){ALLREDUCE,
                                     i ? COLL_FLOAT16 : COLL_FLOAT64,
                                     COLL_PREMUL_SUM,
                                     .count = i ? 100 : 50000,
                                     .factor_memory = places[i],
                                     .memory = {&memory_device, &memory_device}};
    struct graph graph;
    graph_capture(&graph, self, recipes, ARRAY_SIZE(recipes), false);
    for (int round = 0; round < 3; round++)
        graph_replay(&graph);
    graph_destroy(&graph);

    recipes[0].mode = &mode_request;
    trial_run(self, &recipes[0]);
    recipes[0].memory[SEND] = recipes[0].memory[RECV] = &memory_heap;
    trial_run(self, &recipes[0]);
}

/* There are more of them than sync points. Every other one goes before the rest have run again. */
static void test_many_graphs(struct test_rank *self)
{
    size_t count = suite_setting("COLLD_TEST_GRAPHS", 4200);
    void **executables = calloc(count, sizeof *executables);
    struct graph graphs[2];
    CHECK(executables);
    for (size_t i = 0; i < 2; i++)
        graph_prepare(&graphs[i], self,
                      &(struct recipe){ALLREDUCE, COLL_INT32, .count = 100 + i,
                                       .memory = {&memory_device, &memory_device}},
                      1);
    for (size_t i = 0; i < count; i++) {
        graph_record(&graphs[i % 2], false);
        executables[i] = graphs[i % 2].executable;
    }
    for (size_t parity = 0; parity < 2; parity++) {
        for (size_t i = parity; i < count; i += 2) {
            graphs[parity].executable = executables[i];
            if (i % 500 < 2)
                graph_replay(&graphs[parity]);
            if (i + 2 < count)
                CHECK_GPU(device.driver->graph_destroy(executables[i]));
        }
        graph_destroy(&graphs[parity]);
        /* A capture makes the library look for graphs that have gone. */
        test_replay_meets_eager_call(self);
    }
    free(executables);
}

/* The graphs share sync points, so the second must not start when only its last stream is done. */
static void test_groups_on_two_streams(struct test_rank *self)
{
    const struct gpu_driver *driver = device.driver;
    struct graph graphs[2];
    void *event;
    CHECK_GPU(driver->event_create(&event));
    for (int i = 0; i < 2; i++) {
        struct recipe recipe = {ALLREDUCE, COLL_INT32, .count = 30000,
                                .memory = {&memory_device, &memory_device}};
        graph_prepare(&graphs[i], self, (struct recipe[]){recipe, recipe}, 2);
        graphs[i].trials[1].recipe.mode = &mode_second_stream;
        CHECK_GPU(driver->capture_begin(device.streams[0]));
        CHECK_GPU(driver->event_record(event, device.streams[0]));
        CHECK_GPU(driver->stream_wait_event(device.streams[1], event));
        CHECK_OK(coll_group_start());
        CHECK_OK(trial_start(&graphs[i].trials[0]));
        CHECK_OK(trial_start(&graphs[i].trials[1]));
        CHECK_OK(coll_group_end());
        CHECK_GPU(driver->event_record(event, device.streams[1]));
        CHECK_GPU(driver->stream_wait_event(device.streams[0], event));
        CHECK_GPU(driver->capture_end(device.streams[0], &graphs[i].executable));
    }
    for (int round = 0; round < 10; round++) {
        for (int i = 0; i < 2; i++)
            graph_refill(&graphs[i]);
        for (int i = 0; i < 2; i++)
            CHECK_GPU(driver->graph_launch(graphs[i].executable, device.streams[i]));
        for (int i = 0; i < 2; i++)
            graph_check(&graphs[i]);
    }
    for (int i = 0; i < 2; i++)
        graph_destroy(&graphs[i]);
    CHECK_GPU(driver->event_destroy(event));
}

const struct test graph_tests[] = {
    {"two-graphs", test_two_graphs, "a aa aaaa AA ab aabc", 0},
    {"two-graphs-staged", test_two_graphs_staged, "aa aab", 0},
    {"two-graphs-mixed", test_two_graphs_mixed, "aaa ab", 0},
    {"graphs-made-again", test_graphs_made_again, "aa aab", 0},
    {"replay-meets-eager-call", test_replay_meets_eager_call, "aa ab", 0},
    {"refusal-outlives-graph", test_refusal_outlives_graph, "aa", 0},
    {"order-of-issue", test_order_of_issue, "aa AA ab", 0},
    {"order-of-replays", test_order_of_replays, "aa ab", 0},
    {"factors", test_factors, "aa aab", 0},
    {"many-graphs", test_many_graphs, "aa", 0},
    {"groups-on-two-streams", test_groups_on_two_streams, "aa AA", 0},
    {0},
};
