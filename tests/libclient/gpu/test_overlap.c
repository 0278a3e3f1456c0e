/* Calls on streams that must run beside each other, and waiting for them. */
#include "tests/libclient/gpu/graph.h"

#include <pthread.h>

/* Several laps of a transfer's ring. */
#define STAGED_BYTES (20 * MIB)

static void staged_prepare(struct trial *trial, struct test_rank *self, enum operation operation,
                           size_t bytes)
{
    trial_prepare(trial, self,
                  &(struct recipe){operation, COLL_INT64, .count = bytes / 8,
                                   .root = operation == SHIFT, .mode = &mode_stream,
                                   .memory = {&memory_pooled, &memory_pooled}});
    trial->stream = device.streams[0];
}

static void half_start(struct trial *shift, enum role role)
{
    coll_call call = {sizeof call, COLL_ON_STREAM, .stream = shift->stream};
    const struct test_rank *self = shift->self;
    void *buffer = trial_pointer(shift, role);
    size_t count = shift->recipe.count;
    CHECK_OK(role == SEND ? coll_send(self->comm, buffer, count, COLL_INT64, !self->rank, &call)
                          : coll_recv(self->comm, buffer, count, COLL_INT64, !self->rank, &call));
}

/* As in a pipeline: rank 0 groups its calls, and rank 1 makes them one after another. */
static void test_group_meets_single_calls(struct test_rank *self)
{
    for (int round = 0; round < 2; round++) {
        struct trial shift, sum;
        staged_prepare(&shift, self, SHIFT, STAGED_BYTES);
        staged_prepare(&sum, self, ALLREDUCE, 800);
        if (self->rank == 0)
            CHECK_OK(coll_group_start());
        if (round)
            CHECK_OK(trial_start(&sum));
        half_start(&shift, round ? SEND : RECV);
        half_start(&shift, round ? RECV : SEND);
        if (self->rank == 0)
            CHECK_OK(coll_group_end());
        CHECK_OK(trial_wait(&shift));
        trial_check(&shift);
        if (round)
            trial_check(&sum);
        trial_release(&shift);
        trial_release(&sum);
    }
}

/* The last call runs in place: on the stream that copies out the fused sums, or on another. */
static void test_group_chains_collectives(struct test_rank *self)
{
    enum { PIECE = 128, BYTES = 50 * PIECE };
    static uint8_t sums[BYTES];
    const uint8_t one = 1;
    void *stream = device.streams[0];
    const coll_call call = {sizeof call, COLL_ON_STREAM, .stream = stream, .factor = &one};
    coll_comm *comm = self->comm;
    char *buffer;
    CHECK_GPU(device.driver->memory_alloc(BYTES, (void **)&buffer));
    for (int round = 0; round < 4; round++) {
        coll_call last = call;
        last.stream = device.streams[round % 2];
        CHECK_GPU(device.driver->memory_fill(buffer, 1, BYTES, stream));
        CHECK_OK(coll_group_start());
        CHECK_OK(coll_allreduce(comm, buffer, buffer, PIECE, COLL_UINT8, COLL_SUM, &call));
        for (char *piece = buffer; piece < buffer + BYTES; piece += PIECE)
            CHECK_OK(coll_allreduce(comm, piece, piece, PIECE, COLL_UINT8, COLL_SUM, &call));
        CHECK_OK(coll_allreduce(comm, buffer, buffer, BYTES, COLL_UINT8, COLL_PREMUL_SUM, &last));
        CHECK_OK(coll_group_end());
        CHECK_GPU(device.driver->stream_copy(last.stream, sums, buffer, BYTES));
        CHECK_GPU(device.driver->stream_synchronize(last.stream));
        for (size_t i = 0; i < BYTES; i++)
            CHECK(sums[i] == self->size * self->size * (i < PIECE ? self->size : 1));
    }
    CHECK_GPU(device.driver->memory_free(buffer));
}

static const struct recipe small = {ALLREDUCE, COLL_FLOAT32, .count = 100, .mode = &mode_stream,
                                    .memory = {&memory_device, &memory_device}};

static void test_flush_outwaits_a_busy_stream(struct test_rank *self)
{
    struct trial trial;
    coll_comm_options options = {.timeout_ms = 50, .join_timeout_ms = 20000};
    CHECK_OK(rank_join(self, "impatient", &options));
    trial_prepare(&trial, self, &small);
    trial.timeout_ms = 20000;
    stream_delay(device.streams[0], 150);
    CHECK_OK(trial_start(&trial));
    CHECK_OK(coll_comm_flush(self->comm));
    trial_check(&trial);
    trial_finish(&trial);
}

static void test_flush_waits_for_a_replay(struct test_rank *self)
{
    struct graph graph;
    graph_capture(&graph, self, &small, 1, false);
    rank_meet(self);
    usleep(self->rank ? 300 * 1000 : 0);
    graph_launch(&graph);
    usleep(150 * 1000);
    CHECK_OK(coll_comm_flush(self->comm));
    trial_check(&graph.trials[0]);
    graph_check(&graph);
    graph_destroy(&graph);
}

static void *twin_join(void *argument)
{
    struct test_rank *twin = argument;
    coll_comm_options options = {.flags = COLL_ON_DEVICE,
                                 .device = (device.ordinal + twin->rank) % device.count};
    CHECK_OK(rank_join(twin, "twins", &options));
    return NULL;
}

/* One thread drives two ranks, on a GPU each if there are two. Then one leaves under the other. */
static void test_two_ranks_in_a_process(struct test_rank *self)
{
    struct test_rank twins[] = {*self, *self};
    void *streams[2], *buffers[2];
    pthread_t thread;
    twins[0].size = twins[1].size = 2;
    twins[1].rank = 1;
    CHECK(pthread_create(&thread, NULL, twin_join, &twins[1]) == 0);
    twin_join(&twins[0]);
    CHECK(pthread_join(thread, NULL) == 0);
    CHECK_OK(coll_group_start());
    for (int rank = 0; rank < 2; rank++) {
        struct gpu_scope scope;
        CHECK_GPU(device.driver->enter((device.ordinal + rank) % device.count, &scope));
        CHECK_GPU(device.driver->stream_create(&streams[rank]));
        CHECK_GPU(device.driver->memory_alloc(KIB, &buffers[rank]));
        CHECK_GPU(device.driver->memory_fill(buffers[rank], 3 + rank, KIB, streams[rank]));
        device.driver->leave(&scope);
        CHECK_OK(coll_allreduce(twins[rank].comm, buffers[rank], buffers[rank], KIB, COLL_UINT8,
                                COLL_SUM,
                                &(coll_call){0, COLL_ON_STREAM, .stream = streams[rank]}));
    }
    CHECK_OK(coll_group_end());
    for (int rank = 0; rank < 2; rank++) {
        uint8_t sums[KIB] = {0};
        CHECK_GPU(device.driver->stream_copy(streams[rank], sums, buffers[rank], KIB));
        CHECK_GPU(device.driver->stream_synchronize(streams[rank]));
        for (size_t i = 0; i < KIB; i++)
            CHECK(sums[i] == 7);
    }
    stream_delay(streams[0], 50);
    CHECK_OK(coll_allreduce(twins[0].comm, buffers[0], buffers[0], KIB, COLL_UINT8, COLL_SUM,
                            &(coll_call){0, COLL_ON_STREAM, .stream = streams[0]}));
    CHECK_OK(coll_comm_abort(twins[1].comm));
    rank_leave(&twins[1]);
    CHECK_GPU(device.driver->stream_synchronize(streams[0]));
    CHECK_FAILS(coll_comm_error(twins[0].comm), COLL_ERR_ABORTED, "rank 1");
    rank_leave(&twins[0]);
    for (int rank = 0; rank < 2; rank++) {
        CHECK_GPU(device.driver->stream_destroy(streams[rank]));
        CHECK_GPU(device.driver->memory_free(buffers[rank]));
    }
}

const struct test overlap_tests[] = {
    {"group-meets-single-calls", test_group_meets_single_calls, "aa ab", 0},
    {"group-chains-collectives", test_group_chains_collectives, "aa ab", 0},
    {"flush-outwaits-a-busy-stream", test_flush_outwaits_a_busy_stream, "aa", TEST_UNJOINED},
    {"flush-waits-for-a-replay", test_flush_waits_for_a_replay, "aa", 0},
    {"two-ranks-in-a-process", test_two_ranks_in_a_process, "a", TEST_UNJOINED},
    {0},
};
