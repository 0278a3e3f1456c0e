/* Calls in which the gpu-direct lane's kernels use their peers' buffers. */
#include "tests/libclient/gpu/graph.h"

#include <collclient_private.h>
#include <pthread.h>
#include <signal.h>

static bool kernels_use_exports(void)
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

static bool zero_copy_has_work(enum operation operation, bool is_root, int size)
{
    if (operation == BROADCAST || operation == REDUCE)
        return is_root == (size == 2);
    return operation == GATHER ? !is_root : operation != SCATTER || is_root;
}

/* A capture waits until the peers have mapped its buffers. The last rank may have other memory. */
static void test_zero_copy(struct test_rank *self)
{
    static const enum operation chosen[] = {
        ALLREDUCE, ALLREDUCE, BROADCAST, REDUCE_SCATTER, ALLGATHERV, ALLTOALL,  SHIFT,    SHIFT,
        REDUCE,    ALLGATHER, BROADCAST, GATHER,         SCATTER,    ALLREDUCE, ALLREDUCE};
    kernels_join(self);
    for (size_t i = 0; i < ARRAY_SIZE(chosen); i++) {
        bool per_rank =
            operations[chosen[i]].per_rank[SEND] || operations[chosen[i]].per_rank[RECV];
        bool all = i + 1 < ARRAY_SIZE(chosen);
        const struct memory *memory =
            all || self->rank + 1 < self->size ? &memory_shared_gpu : &memory_device;
        struct recipe recipe = {
            chosen[i],
            i % 2 ? COLL_INT32 : COLL_FLOAT32,
            .count = (per_rank ? 5 * MIB / (size_t)self->size : 8 * MIB) / 4 + i,
            .root = i != 7,
            .mode = &mode_stream,
            .memory = {memory, memory},
            .in_place = i < 3,
            .misalignment = {i == 3 ? 4 * (unsigned)self->rank : 0,
                             i == 10 || i == 13 ? 4 * (unsigned)self->rank : 0}};
        struct graph graph;
        long before = simulator_count(self, "simulated_imports_read");
        graph_prepare(&graph, self, &recipe, 1);
        graph_record_together(&graph, self);
        graph_launch(&graph);
        graph_check(&graph);
        bool borrows = all && (kernels_use_exports() || !recipe.root) &&
                       zero_copy_has_work(chosen[i], self->rank == recipe.root, self->size);
        CHECK(before < 0 || chosen[i] == ALLGATHERV ||
              (simulator_count(self, "simulated_imports_read") > before) == borrows);
        graph_destroy(&graph);
    }
}

static struct recipe recipe_large(struct test_rank *self, const struct palette *palette)
{
    enum operation operation = (enum operation)random_below(&self->common, OPERATION_COUNT);
    bool per_rank = operations[operation].per_rank[SEND] || operations[operation].per_rank[RECV];
    size_t bytes = 4 * MIB + random_below(&self->common, 6 * MIB);
    return recipe_random(self, palette, operation, bytes / (per_rank ? (size_t)self->size : 1));
}

/* COLLD_TEST_STRESS makes them more. Two ranks have one channel, which takes several rounds. */
static void test_random_calls(struct test_rank *self)
{
    const struct palette exported = {MEMORIES(&memory_shared_gpu), MODES(&mode_stream)};
    kernels_join_with(self, self->size == 2 ? 1U << COMM_CHANNELS_SHIFT : 0);
    for (uint64_t round = 0; round < suite_setting("COLLD_TEST_STRESS", 1); round++) {
        struct recipe recipes[5];
        struct graph graph;
        for (size_t i = 0; i < ARRAY_SIZE(recipes); i++)
            recipes[i] = i % 2 ? recipe_any(self, &exported, MIB) : recipe_large(self, &exported);
        graph_prepare(&graph, self, recipes, ARRAY_SIZE(recipes));
        rank_meet(self);
        graph_record(&graph, round % 2);
        stream_delay(device.streams[0], (unsigned)random_below(&self->own, 3));
        graph_launch(&graph);
        graph_check(&graph);
        graph_destroy(&graph);
    }
}

/* Offered sends take one chunk, and the ring's other messages must still find theirs. */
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
              (simulator_count(self, "simulated_imports_read") > before) == kernels_use_exports());
        CHECK_OK(trial_start(&trial));
        CHECK_OK(round ? trial_wait(&trial) : COLL_OK);
        colld_comm_deregister(self->comm, trial_pointer(&trial, SEND));
        trial_finish(&trial);
    }
    graph_destroy(&graph);
}

/* Returns whether the call read its peers' buffers. */
static bool call_uses_peers(struct test_rank *self, struct trial *trial, bool deregisters)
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
    if (simulator_count(self, "simulated_imports_read") >= 0 && kernels_use_exports())
        CHECK_EVENTUALLY(call_uses_peers(self, &trial, false));
    call_uses_peers(self, &trial, true);
    CHECK(!call_uses_peers(self, &trial, false));
    trial_release(&trial);
}

static void zero_copy_capture(struct graph *graph, struct test_rank *self, enum operation operation,
                              uint32_t flags)
{
    kernels_join_with(self, flags);
    graph_prepare(graph, self,
                  &(struct recipe){operation, COLL_INT32, .count = 2 * MIB,
                                   .root = operation == SHIFT, .mode = &mode_stream,
                                   .memory = {&memory_shared_gpu, &memory_shared_gpu}},
                  1);
    graph_record_together(graph, self);
}

/* Rank 1's kernel starts when rank 0's has given up. It is held, so no poison hides what it did.
 */
static void test_late_kernel_touches_nothing(struct test_rank *self)
{
    static const enum operation chosen[] = {BROADCAST, ALLREDUCE, SHIFT};
    for (size_t i = 0; i < ARRAY_SIZE(chosen); i++) {
        struct graph graph;
        zero_copy_capture(&graph, self, chosen[i], COLL_HOLD_STREAMS);
        bool lends = kernels_run_calls(self) && kernels_use_exports();
        for (int turn = 0; lends && turn < 2; turn++) {
            if (self->rank == turn) {
                graph_launch(&graph);
                usleep(50 * 1000);
                CHECK(device.driver->stream_query(device.streams[0]) == GPU_NOT_READY);
                coll_comm_abort(self->comm);
                CHECK_GPU(device.driver->stream_synchronize(device.streams[0]));
            }
            rank_meet(self);
        }
        trial_check_untouched(graph.trials);
        graph_destroy(&graph);
        rank_leave(self);
    }
}

/* Rank 1 leaves the count of a kernel that was killed in its peers' buffers, and then aborts. */
static bool borrower_stall(struct test_rank *self, struct graph *graph)
{
    rank_connect_impatiently(self, "300");
    zero_copy_capture(graph, self, ALLREDUCE, 0);
    bool lends = kernels_run_calls(self) && kernels_use_exports();
    if (lends && self->rank == 1) {
        CHECK_GPU(device.driver->memory_fill(rank_borrowers(self), 1, 1, device.own_stream));
        CHECK_GPU(device.driver->stream_synchronize(device.own_stream));
    }
    if (lends && self->rank == 0)
        graph_launch(graph);
    rank_meet(self);
    if (lends && self->rank == 1) {
        if (self->size > 2)
            rank_kill_daemon(self, SIGKILL);
        coll_comm_abort(self->comm);
        usleep(50 * 1000);
    }
    rank_meet(self);
    if (lends && self->rank == 0)
        CHECK(device.driver->stream_query(device.streams[0]) == GPU_NOT_READY);
    rank_meet(self);
    return lends;
}

static void test_borrower_dies(struct test_rank *self)
{
    struct graph graph;
    bool lends = borrower_stall(self, &graph);
    if (self->rank == 1)
        rank_die(self);
    if (lends && self->rank == 0) {
        CHECK_GPU(device.driver->stream_synchronize(device.streams[0]));
        trial_check_poisoned(graph.trials);
    }
    rank_meet(self);
    graph_destroy(&graph);
}

static void test_borrower_dies_during_a_leave(struct test_rank *self)
{
    struct graph graph;
    bool lends = borrower_stall(self, &graph);
    if (self->rank == 1) {
        usleep(200 * 1000);
        rank_die(self);
    }
    rank_leave(self);
    CHECK_GPU(device.driver->stream_synchronize(device.streams[0]));
    if (lends)
        trial_check_poisoned(graph.trials);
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

/* Gives each rank an import. Returns how many this one had before, or -1 if that is unknown. */
static long import_make(struct buffer *buffer, struct test_rank *self, const struct memory *memory)
{
    buffer_allocate(buffer, memory, self->client, 4 * MIB);
    long before = kernels_use_exports() ? simulator_count(self, "simulated_open_imports") : -1;
    rank_meet(self);
    colld_comm_register(self->comm, buffer->base);
    CHECK_EVENTUALLY(before < 0 || simulator_count(self, "simulated_open_imports") == before + 1);
    return before;
}

static void import_drop(struct buffer *buffer, struct test_rank *self, int rank)
{
    rank_meet(self);
    if (self->rank == rank) {
        colld_comm_deregister(self->comm, buffer->base);
        buffer_release(buffer);
    }
    rank_meet(self);
}

static bool import_is_closed(const struct test_rank *self, long before)
{
    return before < 0 || simulator_count(self, "simulated_open_imports") == before;
}

/*
 * Rank 1 frees zero-copy memory while rank 0 has a receive waiting. That needs rank 0's next send,
 * which closing an IPC handle would hold up. So only virtual memory goes before they are done.
 */
static void free_beside_a_waiting_receive(struct test_rank *self, coll_comm *comm,
                                          const struct memory *memory)
{
    coll_call first = {sizeof first, COLL_ON_STREAM, .stream = device.streams[0]};
    coll_call second = {sizeof second, COLL_ON_STREAM, .stream = device.streams[1]};
    struct buffer buffer, shown;
    check_case("%s%s", memory->name, comm == self->comm ? "" : ", of another client");
    buffer_allocate(&buffer, &memory_device, self->client, 2);
    long imports = import_make(&shown, self, memory);
    if (self->rank == 0)
        CHECK_OK(coll_recv(comm, buffer.base, 1, COLL_UINT8, 1, &first));
    import_drop(&shown, self, 1);
    if (self->rank == 0 && memory != &memory_device)
        CHECK_EVENTUALLY(import_is_closed(self, imports));
    if (self->rank == 1)
        CHECK_OK(coll_recv(comm, buffer.base, 1, COLL_UINT8, 0, &second));
    CHECK_OK(coll_send(comm, buffer.base + 1, 1, COLL_UINT8, !self->rank, &second));
    CHECK_OK(coll_comm_flush(comm));
    import_drop(&shown, self, 0);
    CHECK_EVENTUALLY(import_is_closed(self, imports));
    buffer_release(&buffer);
}

static void test_free_beside_a_waiting_receive(struct test_rank *self)
{
    struct test_rank other = *self;
    kernels_join(self);
    free_beside_a_waiting_receive(self, self->comm, &memory_shared_gpu);
    free_beside_a_waiting_receive(self, self->comm, &memory_virtual);
    free_beside_a_waiting_receive(self, self->comm, &memory_device);
    CHECK_OK(coll_connect(rank_daemon(self)->socket, &other.client));
    CHECK_OK(rank_join(&other, "other", &(coll_comm_options){.tuning = ONLY_KERNELS}));
    free_beside_a_waiting_receive(self, other.comm, &memory_device);
    coll_disconnect(other.client);
}

static void group_with_itself(coll_comm *const comms[2], uint8_t *memory)
{
    coll_call call = {sizeof call, COLL_ON_STREAM, .stream = device.streams[0]};
    CHECK_OK(coll_group_start());
    for (int i = 0; i < 2; i++) {
        CHECK_OK(coll_send(comms[i], memory, 1, COLL_UINT8, 0, &call));
        CHECK_OK(coll_recv(comms[i], memory + 1 + i, 1, COLL_UINT8, 0, &call));
    }
    CHECK_OK(coll_group_end());
    CHECK_GPU(device.driver->stream_synchronize(call.stream));
}

/* Rank 0 could launch its graph just as a handle is closed, unless it is in a call meanwhile. */
static void test_free_beside_a_graph(struct test_rank *self)
{
    struct graph graph;
    struct buffer buffer, shown;
    kernels_join(self);
    coll_comm *comms[2] = {self->comm};
    CHECK_OK(coll_comm_split(self->comm, 0, 0, NULL, &comms[1]));
    buffer_allocate(&buffer, &memory_device, self->client, 3);
    graph_capture(&graph, self,
                  &(struct recipe){ALLREDUCE, COLL_INT32, .count = 1,
                                   .memory = {&memory_device, &memory_device}},
                  1, false);
    long imports = import_make(&shown, self, &memory_shared_gpu);
    import_drop(&shown, self, 0);
    import_drop(&shown, self, 1);
    CHECK_EVENTUALLY(import_is_closed(self, imports));

    imports = import_make(&shown, self, &memory_device);
    import_drop(&shown, self, 1);
    CHECK(self->rank == 1 || imports < 0 || !import_is_closed(self, imports));
    if (self->rank == 0)
        CHECK_EVENTUALLY((group_with_itself(comms, buffer.base), import_is_closed(self, imports)));
    rank_meet(self);
    CHECK_OK(coll_comm_leave(comms[1]));
    if (self->rank == 0)
        buffer_release(&shown);
    graph_destroy(&graph);
    buffer_release(&buffer);
}

static void test_free_waits_for_streams(struct test_rank *self)
{
    void *memory;
    CHECK_OK(coll_mem_alloc(self->client, 2 * MIB, device.ordinal, &memory));
    stream_delay(device.streams[0], 50);
    CHECK_GPU(device.driver->memory_fill(memory, 1, 2 * MIB, device.streams[0]));
    CHECK_OK(coll_mem_free(self->client, memory));
    CHECK_GPU(device.driver->stream_query(device.streams[0]));
}

const struct test zero_copy_tests[] = {
    {"kernels-zero-copy-freed-beside-a-receive", test_free_beside_a_waiting_receive, "aa",
     TEST_UNJOINED},
    {"kernels-zero-copy-freed-beside-a-graph", test_free_beside_a_graph, "aa", TEST_UNJOINED},
    {"free-waits-for-streams", test_free_waits_for_streams, "a", TEST_UNJOINED},
    {"kernels-zero-copy", test_zero_copy, "aa aaa", TEST_UNJOINED},
    {"kernels-zero-copy-late", test_late_kernel_touches_nothing, "aa", TEST_UNJOINED},
    {"kernels-zero-copy-borrower-dies", test_borrower_dies, "aa aaa", TEST_UNJOINED},
    {"kernels-zero-copy-leave", test_borrower_dies_during_a_leave, "aa", TEST_UNJOINED},
    {"kernels-zero-copy-among-messages", test_offers_among_messages, "aa", TEST_UNJOINED},
    {"kernels-registered", test_registered, "aa aaaa", TEST_UNJOINED},
    {"kernels-deregistered-during-a-call", test_deregistered_during_a_call, "aa", TEST_UNJOINED},
    {"kernels-threads", test_threads, "aa", TEST_UNJOINED},
    {"kernels-zero-copy-random", test_random_calls, "aa aaa aaaaa", TEST_UNJOINED},
    {0},
};
