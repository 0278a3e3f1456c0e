/* Calls that could block what they wait for: in a shared hardware queue, or in the copy queue. */
#include "tests/libclient/gpu/device.h"

#define MESSAGE_BYTES (9 * MIB)   /* more than a transfer's ring holds */
#define LARGE_SUM_BYTES (5 * MIB) /* which the daemon reduces under MPS too */
#define TIMEOUT_MS 10000

static const struct memory *const off_gpu[] = {&memory_pinned, &memory_managed, &memory_heap};

static void prepare(struct trial *trial, struct test_rank *self, enum operation operation,
                    size_t bytes, const struct memory *input, const struct memory *output)
{
    trial_prepare(trial, self,
                  &(struct recipe){operation, COLL_INT64, .count = bytes / 8,
                                   .root = operation == SHIFT, .mode = &mode_stream,
                                   .memory = {input, output}});
    trial->timeout_ms = TIMEOUT_MS;
    trial->stream = device.streams[0];
}

static coll_call call_on(void *stream)
{
    return (coll_call){sizeof(coll_call), COLL_ON_STREAM, .stream = stream,
                       .timeout_ms = TIMEOUT_MS};
}

static void half_start(struct trial *shift, enum role role)
{
    coll_call call = call_on(shift->stream);
    const struct test_rank *self = shift->self;
    void *buffer = trial_pointer(shift, role);
    size_t count = shift->recipe.count;
    int peer = (self->rank + (role == SEND ? 1 : self->size - 1)) % self->size;
    CHECK_OK(role == SEND ? coll_send(self->comm, buffer, count, COLL_INT64, peer, &call)
                          : coll_recv(self->comm, buffer, count, COLL_INT64, peer, &call));
}

enum { SHIFTED, LARGE_SUM, SMALL_SUM, PARTS };

/* Each letter is a step: the send, the receive, or both collectives. */
static void steps_start(struct trial parts[PARTS], const char *steps, bool grouped)
{
    CHECK_OK(grouped ? coll_group_start() : COLL_OK);
    for (; *steps; steps++) {
        if (*steps != 'c')
            half_start(&parts[SHIFTED], *steps == 's' ? SEND : RECV);
        for (int part = LARGE_SUM; *steps == 'c' && part < PARTS; part++)
            CHECK_OK(trial_start(&parts[part]));
    }
    CHECK_OK(grouped ? coll_group_end() : COLL_OK);
}

/* Rank 0 groups its steps, or replays such a group. Rank 1 makes them one after another. */
static void orders_meet_group(struct test_rank *self, const struct memory *memory, bool captures)
{
    static const char *const orders[] = {"src", "rcs", "csr"};
    struct trial parts[PARTS];
    void *executable = NULL;
    prepare(&parts[SHIFTED], self, SHIFT, MESSAGE_BYTES, memory, memory);
    prepare(&parts[LARGE_SUM], self, ALLREDUCE, LARGE_SUM_BYTES, &memory_pooled, memory);
    prepare(&parts[SMALL_SUM], self, ALLREDUCE, 32 * KIB, memory, &memory_device);
    if (captures && self->rank == 0) {
        CHECK_GPU(device.driver->capture_begin(device.streams[0]));
        steps_start(parts, "src", true);
        CHECK_GPU(device.driver->capture_end(device.streams[0], &executable));
    }
    for (size_t i = 0; i < ARRAY_SIZE(orders); i++) {
        if (executable)
            CHECK_GPU(device.driver->graph_launch(executable, device.streams[0]));
        else
            steps_start(parts, self->rank ? orders[i] : "src", self->rank == 0);
        for (int part = 0; part < PARTS; part++) {
            CHECK_OK(trial_wait(&parts[part]));
            trial_check(&parts[part]);
            trial_refill(&parts[part]);
        }
    }
    CHECK_GPU(executable ? device.driver->graph_destroy(executable) : 0);
    for (int part = 0; part < PARTS; part++)
        trial_release(&parts[part]);
}

static void test_group_meets_any_order(struct test_rank *self)
{
    orders_meet_group(self, &memory_pooled, false);
    orders_meet_group(self, &memory_managed, false);
}

static void test_replay_meets_any_order(struct test_rank *self)
{
    orders_meet_group(self, &memory_pooled, true);
    orders_meet_group(self, &memory_heap, true);
}

static void buffer_set(struct buffer *buffer, struct test_rank *self, const struct memory *memory,
                       int value)
{
    buffer_allocate(buffer, memory, self->client, MESSAGE_BYTES);
    buffer_begin_writing(buffer);
    memset(buffer->image, value, MESSAGE_BYTES);
    buffer_end_writing(buffer);
}

static void buffer_finish(struct buffer *buffer, int value)
{
    buffer_read(buffer);
    const uint8_t *got = buffer->image;
    CHECK(*got == value && !memcmp(got, got + 1, MESSAGE_BYTES - 1));
    buffer_release(buffer);
}

static void message_start(struct test_rank *self, enum role role, struct buffer *buffer, int peer,
                          void *stream)
{
    coll_call call = call_on(stream);
    CHECK_OK(role == SEND
                 ? coll_send(self->comm, buffer->base, MESSAGE_BYTES, COLL_UINT8, peer, &call)
                 : coll_recv(self->comm, buffer->base, MESSAGE_BYTES, COLL_UINT8, peer, &call));
}

/* Rank 0 sends to two ranks in a group. The first receives only when the second has its message. */
static void test_receivers_depend_on_each_other(struct test_rank *self)
{
    struct buffer buffer;
    buffer_set(&buffer, self, &memory_pooled, self->rank ? 0 : 7);
    if (self->rank == 1)
        rank_meet(self);
    CHECK_OK(coll_group_start());
    for (int peer = 1; self->rank == 0 && peer <= 2; peer++)
        message_start(self, SEND, &buffer, peer, device.streams[0]);
    if (self->rank)
        message_start(self, RECV, &buffer, 0, device.streams[0]);
    CHECK_OK(coll_group_end());
    if (self->rank)
        CHECK_OK(coll_comm_flush(self->comm));
    if (self->rank != 1)
        rank_meet(self);
    CHECK_OK(coll_comm_flush(self->comm));
    buffer_finish(&buffer, 7);
}

/*
 * Rank 0's first group is stuck at its send while its second, on another stream, is enqueued. That
 * must neither replace the first message, nor get its own before the first group's is in place.
 */
static void test_groups_keep_their_order(struct test_rank *self)
{
    struct buffer sent[2], got[2];
    for (int i = 0; i < 2; i++) {
        buffer_set(&sent[i], self, &memory_pooled, 1 + i);
        buffer_set(&got[i], self, &memory_pooled, 0);
    }
    rank_meet(self);
    for (int i = 0; self->rank == 0 && i < 2; i++) {
        CHECK_OK(coll_group_start());
        message_start(self, SEND, &sent[i], 1, device.streams[i]);
        message_start(self, RECV, &got[0], 1, device.streams[i]);
        CHECK_OK(coll_group_end());
    }
    usleep(self->rank ? 100 * 1000 : 0);
    for (int i = 0; self->rank == 1 && i < 2; i++) {
        message_start(self, SEND, &sent[i], 0, device.streams[0]);
        message_start(self, RECV, &got[i], 0, device.streams[0]);
    }
    CHECK_OK(coll_comm_flush(self->comm));
    for (int i = 0; i < 2; i++) {
        buffer_finish(&sent[i], 1 + i);
        buffer_finish(&got[i], self->rank ? 1 + i : i ? 0 : 2);
    }
}

/*
 * The same buffer gets a receive in a group, and then a request. The group's stream is late to copy
 * the message out, since it first waits for its send.
 */
static void test_request_follows_a_group(struct test_rank *self)
{
    struct buffer first, second;
    coll_request *request;
    coll_call later = {sizeof later, .request = &request, .timeout_ms = TIMEOUT_MS};
    buffer_set(&first, self, self->rank ? &memory_heap : &memory_pooled, 1);
    buffer_set(&second, self, self->rank ? &memory_heap : &memory_pooled, self->rank ? 2 : 0);
    rank_meet(self);
    if (self->rank == 0) {
        CHECK_OK(coll_group_start());
        message_start(self, SEND, &first, 1, device.streams[0]);
        message_start(self, RECV, &second, 1, device.streams[0]);
        CHECK_OK(coll_group_end());
        CHECK_OK(coll_recv(self->comm, second.base, MESSAGE_BYTES, COLL_UINT8, 1, &later));
    } else {
        CHECK_OK(coll_send(self->comm, first.base, MESSAGE_BYTES, COLL_UINT8, 0, NULL));
        CHECK_OK(coll_send(self->comm, second.base, MESSAGE_BYTES, COLL_UINT8, 0, &later));
        usleep(200 * 1000);
        CHECK_OK(coll_recv(self->comm, first.base, MESSAGE_BYTES, COLL_UINT8, 0, NULL));
    }
    CHECK_OK(coll_request_wait(request));
    CHECK_OK(coll_comm_flush(self->comm));
    buffer_finish(&first, 1);
    buffer_finish(&second, 2);
}

/* The stream waits until rank 0's request, which ends with a copy to the host, is done. */
static void request_passes(struct test_rank *self, struct test_rank *other, void *stream,
                           const struct memory *memory)
{
    struct trial request, call;
    prepare(&request, other, ALLREDUCE, 64 * KIB, &memory_pooled, &memory_heap);
    request.recipe.mode = &mode_request;
    trial_prepare(&call, self,
                  &(struct recipe){ALLREDUCE, COLL_FLOAT32, COLL_PREMUL_SUM, 3000,
                                   .mode = &mode_default_stream, .memory = {&memory_pooled, memory},
                                   .factor_memory = &memory_device});
    call.timeout_ms = TIMEOUT_MS;
    call.stream = stream;
    CHECK_OK(trial_start(&call)); /* The first of its kind allocates, and may wait for the GPU. */
    CHECK_OK(trial_wait(&call));
    CHECK_OK(trial_start(&request));
    CHECK_OK(trial_wait(&request));
    trial_refill(&call);
    trial_refill(&request);
    if (self->rank)
        rank_meet(self);
    CHECK_OK(trial_start(&request));
    if (self->rank == 0) {
        CHECK_OK(trial_start(&call));
        rank_meet(self);
    }
    CHECK_OK(trial_wait(&request));
    rank_meet(self);
    CHECK_OK(self->rank ? trial_start(&call) : COLL_OK);
    trial_check(&request);
    trial_release(&request);
    trial_finish(&call);
}

/* The stream is made just before the library's own, so that they get different hardware queues. */
static void test_request_passes_a_stream(struct test_rank *self)
{
    void *stream;
    CHECK_GPU(device.driver->stream_create(&stream));
    CHECK_OK(rank_join(self, "first", NULL));
    struct test_rank other = rank_join_another(self, "other", NULL);
    for (size_t i = 0; i < ARRAY_SIZE(off_gpu); i++)
        request_passes(self, &other, stream, off_gpu[i]);
    rank_leave(&other);
    CHECK_GPU(device.driver->stream_destroy(stream));
}

/* Two communicators, in opposite orders. The first round has one order, since it allocates. */
static void streams_pass(struct test_rank *ranks[2], const struct memory *memory)
{
    for (int round = 0; round < 2; round++) {
        struct trial trials[2];
        for (int i = 0; i < 2; i++) {
            int place = (i + round * ranks[0]->rank) % 2;
            struct trial *trial = &trials[place];
            prepare(trial, ranks[i], ALLTOALL, 64 * KIB, place ? memory : &memory_pooled,
                    place ? &memory_pooled : memory);
            trial->recipe.mode = i ? &mode_second_stream : &mode_stream;
        }
        trials_run(trials, 2, false);
    }
}

static void test_streams_pass_each_other(struct test_rank *self)
{
    struct test_rank other = rank_join_another(self, "other", NULL);
    for (size_t i = 0; i < ARRAY_SIZE(off_gpu); i++)
        streams_pass((struct test_rank *[]){self, &other}, off_gpu[i]);
    rank_leave(&other);
}

/* The group allocates its staging memory while an earlier call holds the stream. */
static void test_first_group_returns(struct test_rank *self)
{
    struct trial sum, shift;
    prepare(&sum, self, ALLREDUCE, 800, &memory_device, &memory_device);
    prepare(&shift, self, SHIFT, 64 * KIB, &memory_pooled, &memory_pooled);
    if (self->rank)
        rank_meet(self);
    CHECK_OK(trial_start(&sum));
    CHECK_OK(trial_start(&shift));
    if (self->rank == 0)
        rank_meet(self);
    trial_finish(&sum);
    trial_finish(&shift);
}

/* Only the simulator's memory is small enough to fill. */
static void test_no_room_for_a_group(struct test_rank *self)
{
    enum { CALLS = 8 };
    struct buffer buffer;
    coll_call call = call_on(device.streams[0]);
    bool runs_out = getenv("SIMULATED_MEMORY_MIB");
    buffer_set(&buffer, self, &memory_pooled, self->rank ? 0 : 7);
    rank_meet(self);
    CHECK_OK(coll_group_start());
    for (int i = 0; i < CALLS && (self->rank == 0 || !runs_out); i++)
        message_start(self, self->rank ? RECV : SEND, &buffer, !self->rank, call.stream);
    CHECK_OK(self->rank && runs_out ? COLL_OK : coll_barrier(self->comm, &call));
    if (runs_out && self->rank == 0)
        CHECK_FAILS(coll_group_end(), COLL_ERR_NO_MEMORY, "staged whole");
    else
        CHECK_OK(coll_group_end());
    CHECK_GPU(device.driver->stream_synchronize(call.stream));
    rank_meet(self);
    buffer_finish(&buffer, runs_out && self->rank ? 0 : 7);
}

/* The simulator's small GPU has room for the staging of two such graphs, at most. */
static void test_graphs_share_their_staging(struct test_rank *self)
{
    struct trial shift;
    prepare(&shift, self, SHIFT, MESSAGE_BYTES, &memory_pooled, &memory_pooled);
    for (int i = 0; i < 6; i++) {
        void *executable;
        CHECK_GPU(device.driver->capture_begin(shift.stream));
        CHECK_OK(trial_start(&shift));
        CHECK_GPU(device.driver->capture_end(shift.stream, &executable));
        CHECK_GPU(device.driver->graph_launch(executable, shift.stream));
        CHECK_OK(trial_wait(&shift));
        trial_check(&shift);
        trial_refill(&shift);
        CHECK_GPU(device.driver->graph_destroy(executable));
    }
    trial_release(&shift);
}

static void byte_check(const uint8_t *address, uint8_t expected)
{
    uint8_t found = 0;
    memory_pooled.copy(&found, address, 1);
    CHECK_THAT(found == expected, "a byte is %d, not %d", found, expected);
}

/* The receives follow on another stream. A real queue's kernels overlap, so there the sends may
 * wait. */
static void test_crossed_sends(struct test_rank *self)
{
    const size_t bytes = gpu_is_simulated() ? 4 : 32 * MIB;
    coll_call first = {sizeof first, COLL_ON_STREAM, .stream = device.streams[0]};
    coll_call second = {sizeof second, COLL_ON_STREAM, .stream = device.streams[1]};
    struct buffer buffer;
    buffer_allocate(&buffer, &memory_device, self->client, 2 * bytes);
    CHECK_GPU(
        device.driver->memory_fill(buffer.base, (uint8_t)(1 + self->rank), bytes, first.stream));
    CHECK_GPU(device.driver->stream_synchronize(first.stream));
    CHECK_OK(coll_send(self->comm, buffer.base, bytes, COLL_UINT8, self->rank ^ 1, &first));
    CHECK_OK(
        coll_recv(self->comm, buffer.base + bytes, bytes, COLL_UINT8, self->rank ^ 1, &second));
    CHECK_OK(coll_comm_flush(self->comm));
    byte_check(buffer.base + 2 * bytes - 1, (uint8_t)(1 + (self->rank ^ 1)));
    buffer_release(&buffer);
}

/* The receive comes only once the send has returned. Each 16 MiB of the message are alike. */
static void test_long_send_returns(struct test_rank *self)
{
    const size_t piece = 16 * MIB;
    size_t pieces = suite_setting("SIMULATED_QUEUE_DEPTH", 0) ? 17 : gpu_is_simulated() ? 1 : 256;
    coll_call call = {sizeof call, COLL_ON_STREAM, .stream = device.streams[0]};
    struct buffer buffer;
    buffer_allocate(&buffer, &memory_pooled, self->client, pieces * piece);
    for (size_t i = 0; self->rank == 0 && i < pieces; i++)
        CHECK_GPU(
            device.driver->memory_fill(buffer.base + i * piece, (uint8_t)i, piece, call.stream));
    if (self->rank == 0)
        CHECK_OK(coll_send(self->comm, buffer.base, buffer.bytes, COLL_UINT8, 1, &call));
    rank_meet(self);
    if (self->rank == 1)
        CHECK_OK(coll_recv(self->comm, buffer.base, buffer.bytes, COLL_UINT8, 0, &call));
    CHECK_OK(coll_comm_flush(self->comm));
    for (size_t i = 0; i < pieces; i++) {
        byte_check(buffer.base + i * piece, (uint8_t)i);
        byte_check(buffer.base + (i + 1) * piece - 1, (uint8_t)i);
    }
    buffer_release(&buffer);
}

const struct test queue_tests[] = {
    {"queue-group-meets-any-order", test_group_meets_any_order, "aa AA AB", 0},
    {"queue-replay-meets-any-order", test_replay_meets_any_order, "aa AA", 0},
    {"queue-receivers-depend-on-each-other", test_receivers_depend_on_each_other, "AAA", 0},
    {"queue-groups-keep-their-order", test_groups_keep_their_order, "AA", 0},
    {"queue-first-group-returns", test_first_group_returns, "AA", 0},
    {"queue-group-needs-room", test_no_room_for_a_group, "AA", 0},
    {"queue-graphs-share-room", test_graphs_share_their_staging, "AA", 0},
    {"queue-crossed-sends", test_crossed_sends, "aa aaaaaaaa", 0},
    {"queue-long-send-returns", test_long_send_returns, "aa", 0},
    {"copies-request-follows-a-group", test_request_follows_a_group, "AA", 0},
    {"copies-request-passes-a-stream", test_request_passes_a_stream, "AA", TEST_UNJOINED},
    {"copies-streams-pass-each-other", test_streams_pass_each_other, "AA", 0},
    {0},
};
