/* One thread drives a rank on each of two GPUs, or two ranks on the only one. */
#include "gpu/gpu.h"
#include "tests/libclient/nccl/fixture.h"

#include <string.h>
#include <sys/mman.h>

#define RANKS 2
#define COUNT 1000

struct rank {
    ncclComm_t comm;
    int device;
    void *stream;
    int *values, *factor;
    ncclRedOp_t op;
};

static const struct gpu_driver *driver;

#define ON_DEVICE(rank, call)                                                                      \
    do {                                                                                           \
        struct gpu_scope scope;                                                                    \
        CHECK(!driver->enter((rank)->device, &scope));                                             \
        CHECK(!(call));                                                                            \
        driver->leave(&scope);                                                                     \
    } while (0)

static void ranks_open(struct test_rank *self, struct rank ranks[RANKS])
{
    struct error err;
    int count, devices[RANKS];
    ncclComm_t comms[RANKS];
    if (!(driver = gpu_driver_load(GPU_CUDA, &err)))
        check_skip(err.text);
    fixture_connect(self);
    CHECK(!driver->device_count(&count));
    CHECK_GIVES(ncclCommInitAll(comms, 2, (int[]){0, count}), ncclInvalidArgument, "not exist");
    for (int i = 0; i < RANKS; i++)
        devices[i] = (i + 1) % count;
    CHECK_NCCL(ncclCommInitAll(comms, RANKS, devices));
    for (int i = 0; i < RANKS; i++) {
        struct rank *rank = &ranks[i];
        rank->comm = comms[i];
        CHECK(!ncclCommCuDevice(rank->comm, &rank->device) && rank->device == devices[i]);
        ON_DEVICE(rank, driver->stream_create(&rank->stream));
        ON_DEVICE(rank, ncclMemAlloc((void **)&rank->values, (COUNT + 1) * sizeof(int)));
        struct gpu_pointer where;
        driver->pointer_describe(rank->values, &where);
        CHECK(where.memory == GPU_MEMORY_DEVICE && where.device == rank->device);
        rank->factor = rank->values + COUNT;
        CHECK_NCCL(ncclRedOpCreatePreMulSum(&rank->op, rank->factor, ncclInt32, ncclScalarDevice,
                                            rank->comm));
    }
}

static void ranks_close(struct rank ranks[RANKS])
{
    for (int i = 0; i < RANKS; i++) {
        CHECK_NCCL(ncclCommFinalize(ranks[i].comm));
        CHECK_NCCL(ncclCommDestroy(ranks[i].comm));
        CHECK_NCCL(ncclMemFree(ranks[i].values));
    }
    CHECK_EVENTUALLY(!fixture_is_connected());
}

static void rank_copy(struct rank *rank, void *to, const void *from, size_t bytes)
{
    ON_DEVICE(rank, driver->stream_copy(rank->stream, to, from, bytes) ||
                        driver->stream_synchronize(rank->stream));
}

static void ranks_fill(struct test_rank *self, struct rank ranks[RANKS], int expected[COUNT])
{
    memset(expected, 0, COUNT * sizeof *expected);
    for (int i = 0; i < RANKS; i++) {
        int values[COUNT + 1];
        for (int j = 0; j <= COUNT; j++)
            values[j] = (int)random_below(&self->own, 1000);
        for (int j = 0; j < COUNT; j++)
            expected[j] += values[j] * values[COUNT];
        rank_copy(&ranks[i], ranks[i].values, values, sizeof values);
    }
}

static void ranks_reduce(struct rank ranks[RANKS], bool on_default_stream)
{
    CHECK_NCCL(ncclGroupStart());
    for (struct rank *rank = ranks; rank < ranks + RANKS; rank++)
        CHECK_NCCL(ncclAllReduce(rank->values, rank->values, COUNT, ncclInt32, rank->op, rank->comm,
                                 on_default_stream ? NULL : rank->stream));
    CHECK_NCCL(ncclGroupEnd());
}

static void ranks_check(struct rank ranks[RANKS], const int expected[COUNT])
{
    for (int i = 0; i < RANKS; i++) {
        int values[COUNT];
        rank_copy(&ranks[i], values, ranks[i].values, sizeof values);
        CHECK(!memcmp(values, expected, sizeof values));
    }
}

static void test_streams(struct test_rank *self)
{
    struct rank ranks[RANKS];
    int expected[COUNT];
    for (int on_default_stream = 0; on_default_stream < 2; on_default_stream++) {
        ranks_open(self, ranks); /* the second time, on a new connection */
        check_case("on %s", on_default_stream ? "default streams" : "streams");
        ranks_fill(self, ranks, expected);
        struct gpu_scope current; /* The communicator's device counts, not the thread's. */
        CHECK(!driver->enter(0, &current));
        ranks_reduce(ranks, on_default_stream);
        driver->leave(&current);
        for (int i = 0; on_default_stream && i < RANKS; i++)
            ON_DEVICE(&ranks[i], driver->stream_synchronize(NULL));
        ranks_check(ranks, expected);
        ranks_close(ranks);
    }
}

static void test_graphs(struct test_rank *self)
{
    struct rank ranks[RANKS];
    int expected[COUNT];
    void *graphs[RANKS];
    ranks_open(self, ranks);
    for (int i = 0; i < RANKS; i++)
        ON_DEVICE(&ranks[i], driver->capture_begin(ranks[i].stream));
    ranks_reduce(ranks, false);
    for (int i = 0; i < RANKS; i++)
        ON_DEVICE(&ranks[i], driver->capture_end(ranks[i].stream, &graphs[i]));
    for (int replay = 0; replay < 3; replay++) {
        for (int resumes = 0; replay == 2 && resumes < 2; resumes++) {
            CHECK_NCCL(ncclGroupStart());
            for (int i = 0; i < RANKS; i++)
                CHECK_NCCL(resumes ? ncclCommResume(ranks[i].comm)
                                   : ncclCommSuspend(ranks[i].comm, NCCL_SUSPEND_MEM));
            CHECK_NCCL(ncclGroupEnd());
        }
        ranks_fill(self, ranks, expected);
        for (int i = 0; i < RANKS; i++)
            ON_DEVICE(&ranks[i], driver->graph_launch(graphs[i], ranks[i].stream));
        ranks_check(ranks, expected);
    }
    for (int i = 0; i < RANKS; i++)
        ON_DEVICE(&ranks[i], driver->graph_destroy(graphs[i]));
    ranks_close(ranks);
}

/* The last abort disconnects, which waits for the GPU's streams, so it must have released them. */
static void test_abort_with_a_waiting_stream(struct test_rank *self)
{
    struct error err;
    if (!(driver = gpu_driver_load(GPU_CUDA, &err)))
        check_skip(err.text);
    struct rank rank = {0};
    ON_DEVICE(&rank, driver->stream_create(&rank.stream));
    ON_DEVICE(&rank, driver->memory_alloc(COUNT * sizeof(int), (void **)&rank.values));
    for (int peer_dies = 0; peer_dies < 2; peer_dies++) {
        check_case("the peer %s", peer_dies ? "dies" : "is late");
        ncclComm_t comm = fixture_join(self);
        rank_meet(self);
        if (!self->rank)
            CHECK_NCCL(ncclAllReduce(rank.values, rank.values, COUNT, ncclInt32, ncclSum, comm,
                                     rank.stream));
        rank_meet(self);
        if (self->rank && peer_dies)
            rank_die(self);
        if (self->rank || peer_dies) {
            CHECK_EVENTUALLY(fixture_await(comm) == ncclRemoteError);
            CHECK(strstr(ncclGetLastError(comm), self->rank ? "rank 0" : "rank 1"));
        }
        if (peer_dies) {
            usleep(50 * 1000);
            ON_DEVICE(&rank, driver->stream_query(rank.stream) != GPU_NOT_READY);
        }
        CHECK_NCCL(ncclCommAbort(comm));
        CHECK_EVENTUALLY(!fixture_is_connected());
        ON_DEVICE(&rank, driver->stream_synchronize(rank.stream));
    }
}

static size_t verdicts_count(int log)
{
    char text[4096] = "";
    size_t count = 0;
    CHECK(pread(log, text, sizeof text - 1, 0) >= 0);
    for (const char *at = text; (at = strstr(at, "rank 1")); at++)
        count++;
    return count;
}

/* The program only replays, and never asks for the error. */
static void test_replay_after_a_death(struct test_rank *self)
{
    struct error err;
    if (!(driver = gpu_driver_load(GPU_CUDA, &err)))
        check_skip(err.text);
    struct rank rank = {0};
    void *graph;
    ON_DEVICE(&rank, driver->stream_create(&rank.stream));
    ON_DEVICE(&rank, driver->memory_alloc(COUNT * sizeof(int), (void **)&rank.values));
    ncclComm_t comm = fixture_join(self);
    ON_DEVICE(&rank, driver->capture_begin(rank.stream));
    CHECK_NCCL(
        ncclAllReduce(rank.values, rank.values, COUNT, ncclInt32, ncclSum, comm, rank.stream));
    ON_DEVICE(&rank, driver->capture_end(rank.stream, &graph));
    ON_DEVICE(&rank,
              driver->graph_launch(graph, rank.stream) || driver->stream_synchronize(rank.stream));
    int log = memfd_create("log", 0), errors = dup(STDERR_FILENO);
    CHECK(dup2(log, STDERR_FILENO) >= 0);
    rank_meet(self);
    if (self->rank)
        rank_die(self);
    for (uint64_t end = clock_now() + EVENTUALLY_WITHIN; !verdicts_count(log) && clock_now() < end;)
        usleep(1000);
    ON_DEVICE(&rank, driver->graph_launch(graph, rank.stream));
    usleep(500 * 1000);
    ncclResult_t state = fixture_await(comm);
    CHECK(dup2(errors, STDERR_FILENO) >= 0);
    CHECK(state == ncclRemoteError && verdicts_count(log) == 1);
    ON_DEVICE(&rank, driver->stream_query(rank.stream) != GPU_NOT_READY);
    CHECK_NCCL(ncclCommRevoke(comm, 0));
    ON_DEVICE(&rank, driver->stream_synchronize(rank.stream) || driver->graph_destroy(graph));
    CHECK_NCCL(ncclCommDestroy(comm));
}

static void test_planned_shrink_to_half(struct test_rank *self)
{
    struct error err;
    ncclComm_t comms[4], halves[2];
    if (!(driver = gpu_driver_load(GPU_CUDA, &err)))
        check_skip(err.text);
    int count;
    CHECK(!driver->device_count(&count));
    fixture_connect(self);
    CHECK_NCCL(ncclCommInitAll(comms, 4, (int[]){0, 0, 0, 1 % count}));
    CHECK_NCCL(ncclGroupStart());
    for (int i = 0; i < 2; i++)
        CHECK_NCCL(ncclCommShrink(comms[2 + i], (int[]){0, 1}, 2, &halves[i], NULL, 0));
    CHECK_NCCL(ncclGroupEnd());
    for (int i = 0; i < 2; i++)
        CHECK_NCCL(fixture_await(halves[i]));
    for (int i = 0; i < 2; i++)
        CHECK_NCCL(ncclCommDestroy(halves[i]));
    for (int i = 0; i < 4; i++)
        CHECK_NCCL(ncclCommDestroy(comms[i]));
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        {"streams", test_streams, "a", TEST_UNJOINED},
        {"graphs", test_graphs, "a", TEST_UNJOINED},
        {"planned-shrink-to-half", test_planned_shrink_to_half, "a", TEST_UNJOINED},
        {"abort-with-a-waiting-stream", test_abort_with_a_waiting_stream, "aa ab", 0},
        {"replay-after-a-death", test_replay_after_a_death, "aa ab", 0},
        {0},
    };
    return tests_main(tests, argc, argv);
}
