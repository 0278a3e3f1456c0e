/* Whatever fails, a stream that waits is released, and finds the error set and its output poisoned.
 */
#include "proto/shm.h"
#include "tests/libclient/gpu/graph.h"
#include "tests/support/process.h"

#include <collclient_private.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>

#define DOZE_US (30 * 1000)

static const struct recipe usual = {ALLREDUCE, COLL_FLOAT32, .count = 256000, .mode = &mode_stream,
                                    .memory = {&memory_device, &memory_device}};

/* An eager call, and behind it a replay with staged memory, which must pass as well. */
struct waiters {
    struct trial eager;
    struct graph graph;
    bool enqueued;
    atomic_int status; /* the communicator's error, as the stream found it after the first call */
};

static void waiters_prepare(struct waiters *waiters, struct test_rank *self,
                            const struct recipe *recipe)
{
    struct recipe staged = usual;
    staged.memory[SEND] = staged.memory[RECV] = &memory_pooled;
    trial_run(self, &usual);
    graph_capture(&waiters->graph, self, &staged, 1, false);
    trial_prepare(&waiters->eager, self, recipe);
    atomic_init(&waiters->status, COLL_OK);
    rank_meet(self);
}

static void status_note(void *argument)
{
    struct waiters *waiters = argument;
    atomic_store(&waiters->status, coll_comm_error(waiters->eager.self->comm));
}

/* A peer's failure may get here before the call does, and then the call reports it. */
static void waiters_start(struct waiters *waiters)
{
    coll_status status = trial_start(&waiters->eager);
    waiters->enqueued = !status;
    CHECK(!status || status == coll_comm_error(waiters->eager.self->comm));
    CHECK_GPU(device.api.stream_call(device.streams[0], status_note, waiters));
    graph_launch(&waiters->graph);
}

static void waiters_check(struct waiters *waiters, coll_status expected, const char *word)
{
    CHECK_EVENTUALLY(device.driver->stream_query(device.streams[0]) != GPU_NOT_READY);
    CHECK_GPU(device.driver->stream_synchronize(device.streams[0]));
    CHECK_FAILS(coll_comm_error(waiters->eager.self->comm), expected, word);
    CHECK(atomic_load(&waiters->status) == (int)expected);
    if (waiters->enqueued)
        trial_check_poisoned(&waiters->eager);
    CHECK_FAILS(trial_start(&waiters->eager), expected, word);
    for (int replay = 0; replay < 2; replay++) {
        trial_check_poisoned(&waiters->graph.trials[0]);
        graph_refill(&waiters->graph);
        graph_launch(&waiters->graph);
        CHECK_GPU(device.driver->stream_synchronize(device.streams[0]));
    }
}

static void waiters_release(struct waiters *waiters)
{
    graph_destroy(&waiters->graph);
    trial_release(&waiters->eager);
}

static void test_mismatch(struct test_rank *self)
{
    for (size_t count = 256; count <= 256000; count *= 1000) {
        struct recipe recipe = usual;
        recipe.count = self->rank ? 512000 : count;
        struct waiters waiters;
        CHECK_OK(rank_join(self, count == 256 ? "small" : "large", NULL));
        waiters_prepare(&waiters, self, &recipe);
        waiters_start(&waiters);
        waiters_check(&waiters, COLL_ERR_MISMATCH, "512000");
        waiters_release(&waiters);
        rank_leave(self);
    }
}

static void test_refused_before_a_replay(struct test_rank *self)
{
    struct waiters waiters;
    waiters_prepare(&waiters, self, &usual);
    if (self->rank == 1)
        CHECK_FAILS(coll_allreduce(self->comm, NULL, NULL, 1, COLL_INT32, COLL_SUM, NULL),
                    COLL_ERR_INVALID, "send");
    graph_launch(&waiters.graph);
    CHECK_FAILS(trial_wait(&waiters.graph.trials[0]), COLL_ERR_MISMATCH, "rank 1");
    waiters_release(&waiters);
}

static void test_timeout(struct test_rank *self)
{
    struct waiters waiters;
    waiters_prepare(&waiters, self, &usual);
    waiters.eager.timeout_ms = 100;
    if (self->rank != 1) {
        waiters_start(&waiters);
        waiters_check(&waiters, COLL_ERR_TIMEOUT, "rank 1");
    }
    rank_meet(self);
    waiters_release(&waiters);
}

/* Rank 1 does the harm, with no GPU work of its own under way, while the others' streams wait. */
static void harm_check(struct test_rank *self, void (*harm)(struct test_rank *),
                       coll_status expected, const char *word)
{
    struct waiters waiters;
    waiters_prepare(&waiters, self, &usual);
    if (self->rank != 1)
        waiters_start(&waiters);
    rank_meet(self);
    if (self->rank == 1) {
        usleep(DOZE_US);
        harm(self);
    } else {
        waiters_check(&waiters, expected, word);
    }
    rank_meet(self);
    waiters_release(&waiters);
}

static void harm_abort(struct test_rank *self)
{
    CHECK_OK(coll_comm_abort(self->comm));
}

static void harm_die(struct test_rank *self)
{
    rank_die(self);
}

static void harm_daemon(struct test_rank *self)
{
    rank_kill_daemon(self, SIGKILL);
}

/* A daemon that is stopped before it has let go of the last call keeps the streams waiting. */
static void harm_freeze(struct test_rank *self)
{
    CHECK_EVENTUALLY(!rank_lends_gpu(self));
    CHECK(kill(rank_daemon(self)->pid, SIGSTOP) == 0);
    CHECK_EVENTUALLY(atomic_load(&world->ranks[0].meetings) > 2);
    CHECK(kill(rank_daemon(self)->pid, SIGCONT) == 0);
}

static void test_abort(struct test_rank *self)
{
    harm_check(self, harm_abort, COLL_ERR_ABORTED, "rank 1");
}

static void test_killed_rank(struct test_rank *self)
{
    harm_check(self, harm_die, COLL_ERR_PEER_LOST, "rank 1");
}

static void test_killed_daemon(struct test_rank *self)
{
    bool local = self->nodes[self->rank] == self->nodes[1];
    rank_connect_impatiently(self, "1000"); /* Kernels wait that long for the next daemon. */
    CHECK_OK(rank_join(self, "killed", NULL));
    harm_check(self, harm_daemon, local ? COLL_ERR_DAEMON : COLL_ERR_PEER_LOST,
               local ? "colld" : "rank");
}

/* No thread of the waiting ranks is in the library: only their streams wait. */
static void test_frozen_daemon(struct test_rank *self)
{
    rank_connect_impatiently(self, "1000");
    CHECK_OK(rank_join(self, "frozen", NULL));
    harm_check(self, harm_freeze, COLL_ERR_DAEMON, "stopped answering");
}

static void *retire_late(void *head)
{
    usleep(5 * DOZE_US);
    queue_head_release(head, NO_TICKET);
    return NULL;
}

/* The test holds the queue head, as a daemon does that has yet to retire the call. */
static void test_slow_retiring(struct test_rank *self)
{
    pthread_t thread;
    trial_run(self, &usual);
    CHECK_OK(coll_comm_flush(self->comm));
    struct queue_head *head = rank_queue_head(self);
    CHECK(queue_head_acquire(head, NO_TICKET));
    CHECK(!pthread_create(&thread, NULL, retire_late, head));
    CHECK(colld_comm_depart(self->comm, false));
    pthread_join(thread, NULL);
}

static const struct palette unblocking = {
    MEMORIES(&memory_device, &memory_device, &memory_shared_gpu, &memory_pooled, &memory_managed),
    MODES(&mode_stream)};

/* The last rank never makes the calls. The first is late, and its earlier work must not be
 * overtaken. */
static void poison_check(struct test_rank *self, struct recipe *recipes, size_t count, bool grouped)
{
    bool calls = self->rank < self->size - 1;
    struct trial *trials = trials_allocate(count);
    struct graph graph;
    CHECK_OK(rank_join(self, "poisoned", NULL));
    graph_capture(&graph, self, recipes, count, grouped);
    for (size_t i = 0; i < count; i++)
        trial_prepare(&trials[i], self, &recipes[i]);
    if (self->rank == 0)
        stream_delay(device.streams[0], 10);
    CHECK_OK(grouped ? coll_group_start() : COLL_OK);
    for (size_t i = 0; calls && i < count; i++)
        CHECK_OK(trial_start(&trials[i]));
    CHECK_OK(grouped ? coll_group_end() : COLL_OK);
    if (calls)
        graph_launch(&graph);
    rank_meet(self);
    if (!calls)
        CHECK_OK(coll_comm_abort(self->comm));
    for (size_t i = 0; calls && i < count; i++) {
        CHECK_FAILS(trial_wait(&trials[i]), COLL_ERR_ABORTED, "aborted");
        trial_check_poisoned(&trials[i]);
        trial_check_poisoned(&graph.trials[i]);
    }
    for (size_t i = 0; i < count; i++)
        trial_release(&trials[i]);
    free(trials);
    graph_destroy(&graph);
    rank_leave(self);
}

static void test_outputs_are_poisoned(struct test_rank *self)
{
    for (enum operation operation = 0; operation < SHIFT; operation++) {
        struct recipe recipe =
            recipe_random(self, operation % 2 ? &unblocking : &device_palette, operation, 5000);
        recipe.mode = &mode_stream;
        poison_check(self, &recipe, 1, false);
    }
    struct recipe fused[40];
    for (size_t i = 0; i < ARRAY_SIZE(fused); i++)
        fused[i] = (struct recipe){ALLREDUCE, COLL_INT32, .count = 1 + i, .mode = &mode_stream,
                                   .memory = {&memory_device, &memory_device}};
    poison_check(self, fused, ARRAY_SIZE(fused), true);
    poison_check(self,
                 &(struct recipe){ALLGATHER, COLL_INT32, .count = 3000, .mode = &mode_stream,
                                  .memory = {&memory_device, &memory_device}, .in_place = true},
                 1, false);
}

/* The driver may block a copy of host memory until its stream moves, so a time-out ends these. */
static void test_host_memory_is_poisoned(struct test_rank *self)
{
    const struct memory *const pairs[][ROLE_COUNT] = {{&memory_pinned, &memory_pinned},
                                                      {&memory_device, &memory_pinned},
                                                      {&memory_pinned, &memory_device}};
    for (size_t i = 0; i < ARRAY_SIZE(pairs); i++) {
        struct recipe recipe = {ALLREDUCE, COLL_INT32, .count = 3000, .mode = &mode_stream,
                                .memory = {pairs[i][SEND], pairs[i][RECV]}};
        struct graph graph;
        struct trial trial;
        CHECK_OK(rank_join(self, "poisoned", NULL));
        if (self->rank == 0) {
            graph_capture(&graph, self, &recipe, 1, false);
            trial_prepare(&trial, self, &recipe);
            trial.timeout_ms = 100;
            trial_start(&trial);
            graph_launch(&graph);
            CHECK_FAILS(trial_wait(&trial), COLL_ERR_TIMEOUT, "rank 1");
            trial_check_poisoned(&trial);
            trial_check_poisoned(&graph.trials[0]);
            trial_release(&trial);
            graph_destroy(&graph);
        }
        rank_meet(self);
        rank_leave(self);
    }
}

static void elsewhere_allocate(struct buffer *buffer)
{
    CHECK_OK(coll_mem_alloc(buffer->client, buffer->bytes, (device.ordinal + 1) % device.count,
                            (void **)&buffer->base));
}

/* The output lies on the next GPU, if there is one, and the stream on the rank's own. */
static void test_output_elsewhere_is_poisoned(struct test_rank *self)
{
    struct memory elsewhere = memory_shared_gpu;
    struct recipe recipe = usual;
    elsewhere.allocate = elsewhere_allocate;
    recipe.memory[RECV] = &elsewhere;
    poison_check(self, &recipe, 1, false);
}

static void test_requests_are_poisoned(struct test_rank *self)
{
    struct recipe recipe = usual;
    struct trial trial;
    recipe.mode = &mode_request;
    trial_prepare(&trial, self, &recipe);
    if (self->rank == 0)
        CHECK_OK(trial_start(&trial));
    rank_meet(self);
    if (self->rank == 0) {
        CHECK_FAILS(trial_wait(&trial), COLL_ERR_ABORTED, "rank 1");
        trial_check_poisoned(&trial);
    } else {
        CHECK_OK(coll_comm_abort(self->comm));
    }
    trial_release(&trial);
}

/* The failure strikes amid a series of calls. COLLD_TEST_STRESS makes them more, and larger. */
static void test_results_are_whole(struct test_rank *self)
{
    enum { CALLS = 6, ROUNDS = 6 };
    static const enum operation chosen[] = {ALLREDUCE, ALLGATHER, ALLTOALL};
    uint64_t stress = suite_setting("COLLD_TEST_STRESS", 1);
    struct trial *trials = trials_allocate(CALLS);
    for (uint64_t round = 0; round < ROUNDS * stress; round++) {
        CHECK_OK(
            rank_join(self, "whole", &(coll_comm_options){.tuning = "daemon_lane_gpu=1000000000"}));
        for (int i = 0; i < CALLS; i++) {
            const struct memory *memory =
                random_below(&self->own, 5) ? &memory_device : &memory_managed;
            size_t count = 60000 * (1 + random_below(&self->common, stress));
            trial_prepare(&trials[i], self,
                          &(struct recipe){chosen[i % 3], COLL_INT32, .count = count,
                                           .mode = &mode_stream, .memory = {memory, memory},
                                           .in_place = round % 2});
        }
        if (self->rank == 0)
            stream_delay(device.streams[0], 5); /* so that most calls are still to come */
        for (int i = 0; i < CALLS; i++)
            CHECK_OK(trial_start(&trials[i]));
        rank_meet(self);
        if ((uint64_t)self->rank == round % (uint64_t)self->size) {
            usleep((useconds_t)random_below(&self->own, 500U << round % ROUNDS));
            CHECK_OK(coll_comm_abort(self->comm));
        }
        for (int i = 0; i < CALLS; i++) {
            coll_status status = trial_wait(&trials[i]);
            CHECK(trial_check_whole(&trials[i]) || status == COLL_ERR_ABORTED);
            trial_release(&trials[i]);
        }
        rank_meet(self);
        rank_leave(self);
    }
    free(trials);
}

/* Once released, the root's stream stages the second broadcast where the first is being sent. */
static void test_released_stream_spares_a_send(struct test_rank *self)
{
    enum { CALLS = 2, ROUNDS = 200 };
    const struct memory *memory = self->rank ? &memory_shared : &memory_device;
    struct trial *trials = trials_allocate(CALLS);
    for (int round = 0; round < ROUNDS; round++) {
        CHECK_OK(rank_join(self, "sending", NULL));
        CHECK_OK(coll_barrier(self->comm, NULL));
        for (int i = 0; i < CALLS; i++)
            trial_prepare(&trials[i], self,
                          &(struct recipe){BROADCAST, COLL_INT32, .count = 256 * KIB,
                                           .mode = self->rank ? &mode_request : &mode_stream,
                                           .in_place = true, .memory = {memory, memory}});
        CHECK_OK(self->rank ? trial_start(&trials[0]) : COLL_OK);
        rank_meet(self);
        for (int i = 0; !self->rank && i < CALLS; i++)
            CHECK_OK(trial_start(&trials[i]));
        usleep((useconds_t)random_below(&self->own, 1500));
        CHECK_OK(self->rank ? COLL_OK : coll_comm_abort(self->comm));
        trial_wait(&trials[0]);
        trial_check_whole(&trials[0]);
        rank_meet(self);
        for (int i = 0; i < CALLS; i++)
            trial_release(&trials[i]);
        rank_leave(self);
    }
    free(trials);
}

/* The GPU would go on using pages that were revoked. Only shared pages can be removed. */
static void test_pinned_pages_stay(struct test_rank *self)
{
    size_t bytes = 64 * MIB;
    char *data;
    void *mapped;
    coll_request *request;
    CHECK_OK(coll_mem_alloc(self->client, bytes, COLL_HOST, (void **)&data));
    CHECK_GPU(device.driver->host_register(data, bytes, &mapped));
    memset(data, !self->rank, bytes);
    rank_meet(self);
    CHECK_OK(coll_broadcast(self->comm, data, data, bytes, COLL_UINT8, 0,
                            &(coll_call){sizeof(coll_call), .request = &request}));
    if (self->rank) {
        while (!*(volatile char *)data)
            sched_yield();
        process_stop(world->daemons[1].pid);
        CHECK_OK(coll_comm_abort(self->comm));
    }
    coll_request_wait(request);
    if (self->rank)
        kill(world->daemons[1].pid, SIGCONT);
    CHECK_GPU(device.driver->host_unregister(data));
    CHECK(madvise(data, bytes, MADV_REMOVE) == 0);
}

static void test_held_streams(struct test_rank *self)
{
    const struct memory *const memories[] = {&memory_device, &memory_managed, &memory_pinned};
    for (size_t i = 0; i < ARRAY_SIZE(memories); i++) {
        struct recipe recipe = usual;
        struct trial trial;
        recipe.memory[SEND] = recipe.memory[RECV] = memories[i];
        CHECK_OK(rank_join(self, "held", &(coll_comm_options){.flags = COLL_HOLD_STREAMS}));
        trial_run(self, &recipe);
        trial_prepare(&trial, self, &recipe);
        if (self->rank == 0)
            CHECK_OK(trial_start(&trial));
        rank_meet(self);
        if (self->rank == 1)
            CHECK_OK(coll_comm_abort(self->comm));
        CHECK_EVENTUALLY(coll_comm_flush(self->comm) == COLL_ERR_ABORTED);
        usleep(DOZE_US);
        CHECK(device.driver->stream_query(device.streams[0]) == (self->rank ? 0 : GPU_NOT_READY));
        if (i % 2)
            rank_leave(self);
        else
            CHECK_OK(coll_comm_abort(self->comm));
        CHECK_GPU(device.driver->stream_synchronize(device.streams[0]));
        trial_release(&trial);
        rank_leave(self);
    }
}

/* What the stream writes after its calls must stay, wherever the daemon was stopped. */
static void test_daemon_stalls_in_a_call(struct test_rank *self)
{
    enum { CALLS = 20, REUSED = 0x5a };
    struct buffer buffer;
    coll_call call = {sizeof call, COLL_ON_STREAM, .stream = device.streams[0]};
    buffer_allocate(&buffer, &memory_device, self->client, 32 * MIB);
    for (int i = 0; i < CALLS; i++) {
        CHECK_OK(coll_allreduce(self->comm, buffer.base, buffer.base, buffer.bytes, COLL_UINT8,
                                COLL_MIN, &call));
        if (i == 0)
            CHECK_GPU(device.driver->stream_synchronize(call.stream));
    }
    CHECK_GPU(
        device.driver->memory_fill(buffer.base, REUSED + self->rank, buffer.bytes, call.stream));
    rank_meet(self);
    if (self->rank == 0)
        process_stop(rank_daemon(self)->pid);
    rank_meet(self);
    CHECK_OK(coll_comm_abort(self->comm));
    usleep(3 * DOZE_US * (useconds_t)suite_setting("COLLD_TEST_STRESS", 1));
    rank_meet(self);
    if (self->rank == 0)
        CHECK(kill(rank_daemon(self)->pid, SIGCONT) == 0);
    CHECK_GPU(device.driver->stream_synchronize(call.stream));
    usleep(3 * DOZE_US);
    buffer_read(&buffer);
    for (size_t i = 0; i < buffer.bytes; i++)
        CHECK_THAT(buffer.image[i] == REUSED + self->rank, "byte %zu was written late", i);
    buffer_release(&buffer);
}

const struct test fault_tests[] = {
    {"outputs-are-poisoned", test_outputs_are_poisoned, "aa AAA aab", TEST_UNJOINED},
    {"host-memory-is-poisoned", test_host_memory_is_poisoned, "aa AA ab", TEST_UNJOINED},
    {"output-elsewhere-is-poisoned", test_output_elsewhere_is_poisoned, "aa AA", TEST_UNJOINED},
    {"requests-are-poisoned", test_requests_are_poisoned, "aa ab", 0},
    {"results-are-whole", test_results_are_whole, "aaa aab", TEST_UNJOINED},
    {"released-stream-spares-a-send", test_released_stream_spares_a_send, "AB", TEST_UNJOINED},
    {"pinned-pages-stay", test_pinned_pages_stay, "ab", 0},
    {"held-streams", test_held_streams, "aa AA ab", TEST_UNJOINED},
    {"daemon-stalls-in-a-call", test_daemon_stalls_in_a_call, "AA ab", 0},
    {"mismatch", test_mismatch, "aa AAA ab", TEST_UNJOINED},
    {"refused-before-a-replay", test_refused_before_a_replay, "aa", 0},
    {"timeout", test_timeout, "aa aba", 0},
    {"abort", test_abort, "aaa", 0},
    {"killed-rank", test_killed_rank, "aa aab", 0},
    {"killed-daemon", test_killed_daemon, "abb aa", TEST_UNJOINED},
    {"slow-retiring", test_slow_retiring, "AA", 0},
    {"frozen-daemon", test_frozen_daemon, "aa", TEST_UNJOINED},
    {0},
};
