/* Kernels' small calls across nodes: scripts, and sends that do not wait. */
#include "tests/libclient/gpu/device.h"

#include <collclient_private.h>

static const struct palette on_streams = {MEMORIES(&memory_device, &memory_pooled, &memory_mapped),
                                          MODES(&mode_stream)};

/* Rank 0 sends and leaves before rank 1 receives. Or the receive differs, and finds that alone. */
static void test_buffered_sends(struct test_rank *self)
{
    coll_comm_options options = {sizeof options, .flags = COMM_BUFFERS_SENDS};
    coll_call call = {sizeof call, COLL_ON_STREAM, .stream = device.streams[0]};
    for (size_t differs = 0; differs < 2; differs++) {
        struct test_rank part = rank_join_another(self, differs ? "differs" : "same", &options);
        struct buffer buffer;
        sweep_transfers(&part, &on_streams, differs ? 300 * KIB : KIB);
        buffer_allocate(&buffer, &memory_device, self->client, 2);
        memory_device.copy(buffer.base, self->rank ? "?" : "!", 1);
        if (self->rank == 0) {
            CHECK_OK(coll_send(part.comm, buffer.base, 1, COLL_UINT8, 1, &call));
            CHECK_OK(coll_comm_flush(part.comm));
            rank_leave(&part);
        }
        rank_meet(self);
        if (self->rank == 1) {
            char got = 0;
            coll_status status =
                coll_recv(part.comm, buffer.base, 1 + differs, COLL_UINT8, 0, &call);
            status = status ? status : coll_comm_flush(part.comm);
            CHECK(status == (differs ? COLL_ERR_MISMATCH : COLL_OK));
            memory_device.copy(&got, buffer.base, 1);
            CHECK(differs || got == '!');
            coll_comm_leave(part.comm);
        }
        buffer_release(&buffer);
    }
}

/*
 * Rank 2 exits while rank 1's messages wait for rank 0. The error comes once those are taken. The
 * daemon lane buffers no send, so ranks without kernels use the host.
 */
static void test_backlog_outlasts_an_exit(struct test_rank *self)
{
    coll_call on_stream = {sizeof on_stream, COLL_ON_STREAM, .stream = device.streams[0]};
    struct buffer buffer;
    kernels_join_with(self, COMM_BUFFERS_SENDS);
    const coll_call *call = rank_has_kernels(self) ? &on_stream : NULL;
    sweep_transfers(self, &on_streams, KIB);
    buffer_allocate(&buffer, call ? &memory_device : &memory_heap, self->client, 2);
    buffer_begin_writing(&buffer);
    memcpy(buffer.image, self->rank ? "ok" : "no", 2);
    buffer_end_writing(&buffer);
    for (int i = 0; self->rank == 1 && i < 2; i++)
        CHECK_OK(coll_send(self->comm, buffer.base + i, 1, COLL_UINT8, 0, call));
    CHECK_OK(coll_comm_flush(self->comm));
    rank_meet(self);
    if (self->rank == 2)
        rank_exit_well(self);
    rank_meet(self);
    for (int i = 0; self->rank == 0 && i < 2; i++) {
        usleep(100 * 1000);
        CHECK_OK(coll_comm_error(self->comm));
        CHECK_OK(coll_recv(self->comm, buffer.base + i, 1, COLL_UINT8, 1, call));
        CHECK_GPU(device.driver->stream_synchronize(on_stream.stream));
    }
    buffer_read(&buffer);
    CHECK(!memcmp(buffer.image, "ok", 2));
    CHECK_EVENTUALLY(coll_comm_error(self->comm) == COLL_ERR_PEER_LOST);
    rank_meet(self);
    buffer_release(&buffer);
}

static bool trial_is_scripted(struct test_rank *self, enum operation operation, size_t count)
{
    long before = simulator_count(self, "simulated_scripted_batches");
    trial_run(self,
              &(struct recipe){operation, COLL_BFLOAT16, .count = count, .root = 1,
                               .mode = &mode_stream, .memory = {&memory_device, &memory_device}});
    return before < 0 || simulator_count(self, "simulated_scripted_batches") > before;
}

/* Across nodes, small calls run scripts: of one round, and of several with a ragged last. */
static void test_scripts(struct test_rank *self)
{
    const size_t bytes[] = {1000, 50 * KIB + 8};
    kernels_join(self);
    for (size_t i = 0; i < ARRAY_SIZE(bytes); i++) {
        CHECK(trial_is_scripted(self, ALLREDUCE, bytes[i] / 2));
        CHECK(trial_is_scripted(self, BROADCAST, bytes[i] / 2));
        CHECK(trial_is_scripted(self, ALLGATHER, bytes[i] / 8));
    }
    sweep_operations(self, &on_streams, bytes, ARRAY_SIZE(bytes));
    sweep_arithmetic(self, &on_streams, KIB);
}

/* The graph never runs. */
static void counts_capture(struct test_rank *self, size_t counts)
{
    coll_call call = {sizeof call, .flags = COLL_ON_STREAM, .stream = device.streams[0]};
    void *graph, *data;
    CHECK_GPU(device.driver->memory_alloc(counts * sizeof(float), &data));
    CHECK_GPU(device.driver->capture_begin(call.stream));
    for (size_t count = 1; count <= counts; count++)
        CHECK_OK(coll_allreduce(self->comm, data, data, count, COLL_FLOAT32, COLL_SUM, &call));
    CHECK_GPU(device.driver->capture_end(call.stream, &graph));
    CHECK_GPU(device.driver->graph_destroy(graph));
    CHECK_GPU(device.driver->memory_free(data));
}

/* A rank that has no room for more scripts runs plans, and meets ranks that still run scripts. */
static void test_scripts_run_out(struct test_rank *self)
{
    enum { KNOWN = 100, FRESH = 200, COUNTS = 2500 };
    kernels_join(self);
    CHECK(trial_is_scripted(self, ALLREDUCE, KNOWN));
    if (self->rank == 0)
        counts_capture(self, COUNTS);
    bool is_simulated = simulator_count(self, "simulated_scripted_batches") >= 0;
    CHECK(trial_is_scripted(self, ALLREDUCE, FRESH) == (self->rank != 0 || !is_simulated));
    CHECK(trial_is_scripted(self, ALLREDUCE, KNOWN));
}

const struct test small_remote_tests[] = {
    {"kernels-scripts", test_scripts, "ab aabb aabc", TEST_UNJOINED},
    {"kernels-scripts-run-out", test_scripts_run_out, "aab", TEST_UNJOINED},
    {"kernels-buffered-sends", test_buffered_sends, "ab", TEST_UNJOINED},
    {"kernels-buffered-sends-outlast-an-exit", test_backlog_outlasts_an_exit, "aaa aab aba abc",
     TEST_UNJOINED},
    {0},
};
