/* The gpu-direct lane. Where the placement has no such lane, the daemon makes these calls. */
#include "kernels/reduce.h"
#include "tests/libclient/gpu/graph.h"
#include "tests/support/ctl.h"
#include "tests/support/process.h"

#include <collclient_private.h>
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>

/* More than an inbox holds. */
#define LARGE_BYTES (15 * MIB)

static const struct palette on_streams = {MEMORIES(&memory_device, &memory_pooled, &memory_mapped),
                                          MODES(&mode_stream)};

#define ONLY_KERNELS "daemon_lane_gpu=1125899906842624" /* that means never */

static void kernels_join(struct test_rank *self)
{
    CHECK_OK(rank_join(self, "kernels", &(coll_comm_options){.tuning = ONLY_KERNELS}));
}

/* Only the simulator counts. Returns -1 elsewhere, and where the daemon makes the calls. */
static long simulator_count(const struct test_rank *self, const char *function)
{
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    unsigned (*ask)(void) = driver ? dlsym(driver, function) : NULL;
    return ask && kernels_run_calls(self) ? (long)ask() : -1;
}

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

static bool kernels_read_peers(void)
{
    return suite_setting("SIMULATED_PEER_ACCESS", 1) && !suite_setting("COLLD_TEST_HIP_EVERY", 0);
}

/* A capture waits only briefly for its peers, and they start mapping at their own first call. */
static void graph_record_together(struct graph *graph, const struct test_rank *self)
{
    rank_meet(self);
    graph_record(graph, false);
    trial_check_untouched(graph->trials);
}

/* A capture waits until the peers have mapped its buffers. The last rank may have other memory. */
static void test_zero_copy(struct test_rank *self)
{
    static const enum operation chosen[] = {ALLREDUCE,  ALLREDUCE, BROADCAST, REDUCE_SCATTER,
                                            ALLGATHERV, ALLTOALL,  SHIFT,     SHIFT,
                                            REDUCE,     ALLREDUCE};
    kernels_join(self);
    for (size_t i = 0; i < ARRAY_SIZE(chosen); i++) {
        bool per_rank =
            operations[chosen[i]].per_rank[SEND] || operations[chosen[i]].per_rank[RECV];
        bool all = i + 1 < ARRAY_SIZE(chosen);
        const struct memory *memory =
            all || self->rank + 1 < self->size ? &memory_shared_gpu : &memory_device;
        struct recipe recipe = {chosen[i],
                                i % 2 ? COLL_INT32 : COLL_FLOAT32,
                                .count =
                                    (per_rank ? 5 * MIB / (size_t)self->size : 8 * MIB) / 4 + i,
                                .root = i != 7,
                                .mode = &mode_stream,
                                .memory = {memory, memory},
                                .in_place = i < 3,
                                .misalignment = {i == 3 ? 4 * (unsigned)self->rank : 0}};
        struct graph graph;
        long before = simulator_count(self, "simulated_imports_read");
        graph_prepare(&graph, self, &recipe, 1);
        graph_record_together(&graph, self);
        graph_launch(&graph);
        graph_check(&graph);
        bool is_passive = chosen[i] == BROADCAST || (chosen[i] == REDUCE && self->size > 2);
        bool reads = all && (kernels_read_peers() || !recipe.root) &&
                     !(is_passive && self->rank == recipe.root) &&
                     (chosen[i] != REDUCE || self->size > 2 || self->rank == recipe.root);
        CHECK(before < 0 || chosen[i] == ALLGATHERV ||
              (simulator_count(self, "simulated_imports_read") > before) == reads);
        graph_destroy(&graph);
    }
}

/* Offered sends take two chunks, and the ring's other messages must still find theirs. */
static void test_offers_among_messages(struct test_rank *self)
{
    static const size_t bytes[] = {100, 4 * MIB, 300 * KIB, 4 * MIB + 4, 5 * MIB, 4 * MIB, 0};
    struct recipe recipes[ARRAY_SIZE(bytes)];
    struct graph graph;
    kernels_join(self);
    for (size_t i = 0; i < ARRAY_SIZE(bytes); i++)
        recipes[i] = (struct recipe){
            SHIFT,
            COLL_INT32,
            .count = bytes[i] / 4,
            .root = 1,
            .mode = &mode_stream,
            .memory = {i == 4 ? &memory_device : &memory_shared_gpu, &memory_device}};
    graph_capture(&graph, self, recipes, ARRAY_SIZE(recipes), true);
    for (int round = 0; round < 2; round++) {
        graph_refill(&graph);
        graph_launch(&graph);
        graph_check(&graph);
    }
    graph_destroy(&graph);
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

/* A graph goes on working when its memory is deregistered, and the entries of others are reused. */
static void test_registered(struct test_rank *self)
{
    struct recipe recipe = {ALLREDUCE,
                            COLL_FLOAT32,
                            .count = MIB + 1,
                            .mode = &mode_stream,
                            .memory = {&memory_device, &memory_device},
                            .in_place = true};
    struct graph graph;
    kernels_join(self);
    graph_prepare(&graph, self, &recipe, 1);
    colld_comm_register(self->comm, trial_pointer(graph.trials, SEND));
    graph_record_together(&graph, self);
    colld_comm_deregister(self->comm, trial_pointer(graph.trials, SEND));
    for (int round = 0; round < 3; round++) {
        struct trial trial;
        trial_prepare(&trial, self, &recipe);
        colld_comm_register(self->comm, trial_pointer(&trial, SEND));
        long before = simulator_count(self, "simulated_imports_read");
        graph_refill(&graph);
        graph_launch(&graph);
        graph_check(&graph);
        CHECK(before < 0 ||
              (simulator_count(self, "simulated_imports_read") > before) == kernels_read_peers());
        CHECK_OK(trial_start(&trial));
        CHECK_OK(round ? trial_wait(&trial) : COLL_OK);
        colld_comm_deregister(self->comm, trial_pointer(&trial, SEND));
        trial_finish(&trial);
    }
    graph_destroy(&graph);
}

/* Returns whether the call read its peers' buffers. */
static bool call_reads_peers(struct test_rank *self, struct trial *trial, bool deregisters)
{
    long before = simulator_count(self, "simulated_imports_read");
    trial_refill(trial);
    stream_delay(device.streams[0], deregisters ? 50 : 0);
    CHECK_OK(trial_start(trial));
    if (deregisters)
        colld_comm_deregister(self->comm, trial_pointer(trial, SEND));
    CHECK_OK(trial_wait(trial));
    trial_check(trial);
    return simulator_count(self, "simulated_imports_read") > before;
}

static void test_deregistered_during_a_call(struct test_rank *self)
{
    struct trial trial;
    kernels_join(self);
    trial_prepare(&trial, self,
                  &(struct recipe){ALLREDUCE, COLL_INT32, .count = MIB, .mode = &mode_stream,
                                   .memory = {&memory_device, &memory_device}, .in_place = true});
    colld_comm_register(self->comm, trial_pointer(&trial, SEND));
    if (simulator_count(self, "simulated_imports_read") >= 0 && kernels_read_peers())
        CHECK_EVENTUALLY(call_reads_peers(self, &trial, false));
    call_reads_peers(self, &trial, true);
    CHECK(!call_reads_peers(self, &trial, false));
    trial_release(&trial);
}

static void zero_copy_capture(struct graph *graph, struct test_rank *self, enum operation operation,
                              uint32_t flags)
{
    CHECK_OK(rank_join(self, "lent", &(coll_comm_options){.flags = flags, .tuning = ONLY_KERNELS}));
    graph_prepare(graph, self,
                  &(struct recipe){operation, COLL_INT32, .count = 2 * MIB,
                                   .root = operation == SHIFT, .mode = &mode_stream,
                                   .memory = {&memory_shared_gpu, &memory_shared_gpu}},
                  1);
    graph_record_together(graph, self);
}

/* Rank 1's kernel starts when rank 0's has given up. It is held, so no poison hides what it read.
 */
static void test_late_kernel_reads_nothing(struct test_rank *self)
{
    static const enum operation chosen[] = {BROADCAST, ALLREDUCE, SHIFT};
    for (size_t i = 0; i < ARRAY_SIZE(chosen); i++) {
        struct graph graph;
        zero_copy_capture(&graph, self, chosen[i], COLL_HOLD_STREAMS);
        bool lends = kernels_run_calls(self) && kernels_read_peers();
        for (int turn = 0; lends && turn < 2; turn++) {
            if (self->rank == turn) {
                graph_launch(&graph);
                usleep(50 * 1000);
                CHECK(device.driver->stream_query(device.streams[0]) == GPU_NOT_READY);
                coll_comm_abort(self->comm);
                CHECK_GPU(device.driver->stream_synchronize(device.streams[0]));
                trial_check_untouched(graph.trials);
            }
            rank_meet(self);
        }
        graph_destroy(&graph);
        rank_leave(self);
    }
}

/* Rank 1 dies in the call, for which rank 2 never comes. That may harm a real GPU under MPS. */
static void test_borrower_dies(struct test_rank *self)
{
    struct graph graph;
    bool kills_daemon = self->size > 3;
    rank_connect_impatiently(self, "300");
    zero_copy_capture(&graph, self, ALLREDUCE, 0);
    bool simulated = simulator_count(self, "simulated_imports_read") >= 0;
    if (!simulated && self->rank == 0)
        puts("skipped: only a simulated kernel is killed");
    if (simulated && self->rank < 2)
        graph_launch(&graph);
    rank_meet(self);
    if (simulated && self->rank == 1) {
        usleep(50 * 1000);
        if (kills_daemon)
            rank_kill_daemon(self, SIGKILL);
        rank_die(self);
    }
    if (simulated && self->rank == 0) {
        CHECK_GPU(device.driver->stream_synchronize(device.streams[0]));
        CHECK(coll_comm_error(self->comm) != COLL_OK);
        trial_check_poisoned(graph.trials);
    }
    rank_meet(self);
    graph_destroy(&graph);
}

struct churn {
    coll_client *client;
    _Atomic bool ends;
};

static void *churn_run(void *argument)
{
    for (struct churn *churn = argument; !churn->ends; usleep(500)) {
        void *memory;
        CHECK_OK(coll_mem_alloc(churn->client, KIB, device.ordinal, &memory));
        CHECK_OK(coll_mem_free(churn->client, memory));
    }
    return NULL;
}

/* Communicators come and go with their import threads, while another thread frees memory. */
static void test_threads(struct test_rank *self)
{
    struct churn churn = {.client = self->client};
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, churn_run, &churn) == 0);
    for (int round = 0; round < 3; round++) {
        kernels_join(self);
        for (int call = 0; call < 4; call++) {
            struct trial trial;
            trial_prepare(&trial, self,
                          &(struct recipe){ALLREDUCE, COLL_INT32, .count = 4, .mode = &mode_stream,
                                           .memory = {&memory_device, &memory_shared_gpu}});
            colld_comm_register(self->comm, trial_pointer(&trial, SEND));
            colld_comm_register(self->comm, trial_pointer(&trial, RECV));
            CHECK_OK(trial_start(&trial));
            CHECK_OK(trial_wait(&trial));
            if (call % 2)
                colld_comm_deregister(self->comm, trial_pointer(&trial, SEND));
            trial_finish(&trial);
        }
        rank_leave(self);
    }
    churn.ends = true;
    CHECK(pthread_join(thread, NULL) == 0);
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
    {"kernels-one-launch", test_one_launch, "aa aaaa aab", TEST_UNJOINED},
    {"kernels-root-leaves-at-once", test_root_leaves_at_once, "aaa aab", TEST_UNJOINED},
    {"kernels-quick-sums", test_quick_sums, "aa aaaaa aabc", TEST_UNJOINED},
    {"kernels-large", test_large, "aa aaa aab", TEST_UNJOINED},
    {"kernels-zero-copy", test_zero_copy, "aa aaa", TEST_UNJOINED},
    {"kernels-zero-copy-late", test_late_kernel_reads_nothing, "aa", TEST_UNJOINED},
    {"kernels-zero-copy-borrower-dies", test_borrower_dies, "aaa aaaa", TEST_UNJOINED},
    {"kernels-zero-copy-among-messages", test_offers_among_messages, "aa", TEST_UNJOINED},
    {"kernels-long-list", test_long_list, "aa ab", TEST_UNJOINED},
    {"kernels-registered", test_registered, "aa aaaa", TEST_UNJOINED},
    {"kernels-deregistered-during-a-call", test_deregistered_during_a_call, "aa", TEST_UNJOINED},
    {"kernels-threads", test_threads, "aa", TEST_UNJOINED},
    {"kernels-beside-a-blocking-rank", test_beside_a_blocking_rank, "aa", TEST_UNJOINED},
    {"kernels-skew", test_skew, "aa aaa aaaaaaaa aabb", TEST_UNJOINED},
    {"kernels-in-turn", test_sizes_in_turn, "aa aaaa aabb", TEST_UNJOINED},
    {0},
};
