/* A process for each rank, on a GPU of its own if there are enough. All must hold in any lane. */
#include "gpu/gpu.h"
#include "tests/libclient/nccl/fixture.h"
#include "tests/support/simulated_gpu/cuda_extra.h"

#include <signal.h>
#include <string.h>

/* The second is more than travels as lines. */
#define SMALL 100
#define LARGE 200000

static const struct gpu_driver *driver;
static struct cuda_api api;
static struct cuda_extra cuda;
static int gpus;
static void *streams[2];
static int *values[2];

static void gpu_open(int rank)
{
    struct error err;
    api_context context;
    if (!(driver = gpu_driver_load(GPU_CUDA, &err)))
        check_skip(err.text);
    CHECK(cuda_extra_load(&api, &cuda) && !driver->device_count(&gpus));
    CHECK(!api.context_retain(&context, rank % gpus) && !api.context_set(context));
    for (int i = 0; i < 2; i++)
        CHECK(!driver->stream_create(&streams[i]) &&
              !driver->memory_alloc(LARGE * sizeof(int), (void **)&values[i]));
}

static uint64_t statistic(ncclComm_t comm, ncclCommMemStat_t which)
{
    uint64_t value;
    CHECK_NCCL(ncclCommMemStats(comm, which, &value));
    return value;
}

/* Whether kernels run its calls. They must, where each rank has a GPU and nothing forbids it. */
static bool has_inbox(const struct test_rank *self, ncclComm_t comm)
{
    bool has = statistic(comm, ncclStatGpuMemSuspend);
    CHECK(has || gpus < self->size || strspn(world->layout, "a") < strlen(world->layout));
    return has;
}

static void values_set(int *to, int count, int first)
{
    static int host[LARGE];
    for (int i = 0; i < count; i++)
        host[i] = first + i;
    CHECK(!driver->stream_copy(streams[0], to, host, (size_t)count * sizeof *host) &&
          !driver->stream_synchronize(streams[0]));
}

static void values_check(const int *from, int count, int first, int step)
{
    static int host[LARGE];
    CHECK(!driver->stream_copy(streams[0], host, from, (size_t)count * sizeof *host) &&
          !driver->stream_synchronize(streams[0]));
    for (int i = 0; i < count; i++)
        CHECK_THAT(host[i] == first + i * step, "element %d is %d", i, host[i]);
}

static void sum_start(ncclComm_t comm, int which, int count)
{
    CHECK_NCCL(ncclAllReduce(values[which], values[which], (size_t)count, ncclInt32, ncclSum, comm,
                             streams[which]));
}

/* With a graph, that replaces the call. */
static void sum_check(ncclComm_t comm, int count, void *graph)
{
    static int first;
    int rank, size;
    CHECK(!ncclCommUserRank(comm, &rank) && !ncclCommCount(comm, &size));
    values_set(values[0], count, ++first + rank);
    if (graph)
        CHECK(!driver->graph_launch(graph, streams[0]));
    else
        sum_start(comm, 0, count);
    values_check(values[0], count, size * first + size * (size - 1) / 2, size);
}

static void *sum_capture(ncclComm_t comm, int count)
{
    void *graph;
    CHECK(!driver->capture_begin(streams[0]));
    sum_start(comm, 0, count);
    CHECK(!driver->capture_end(streams[0], &graph));
    return graph;
}

static size_t memory_free_now(const struct test_rank *self)
{
    size_t free;
    rank_meet(self);
    CHECK(!driver->memory_available(&free));
    rank_meet(self);
    return free;
}

static void test_suspend(struct test_rank *self)
{
    ncclComm_t comm = fixture_join(self), part;
    void *graph = sum_capture(comm, LARGE);
    uint64_t bytes = has_inbox(self, comm) ? statistic(comm, ncclStatGpuMemSuspend) : 0;
    CHECK(statistic(comm, ncclStatGpuMemTotal) == bytes + statistic(comm, ncclStatGpuMemPersist));
    CHECK_GIVES(ncclCommResume(comm), ncclInvalidUsage, "not suspended");
    for (int round = 0; round < 3; round++) {
        sum_check(comm, SMALL, NULL);
        sum_check(comm, LARGE, graph);
        size_t before = memory_free_now(self);
        CHECK_NCCL(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
        CHECK(!bytes || memory_free_now(self) >= before + bytes);
        CHECK(statistic(comm, ncclStatGpuMemSuspended) == 1);
        CHECK_GIVES(ncclBcast(values[0], 1, ncclInt8, 0, comm, NULL), ncclInvalidUsage,
                    "suspended");
        CHECK_GIVES(ncclCommSplit(comm, 0, 0, &part, NULL), ncclInvalidUsage, "suspended");
        CHECK_GIVES(ncclCommSuspend(comm, NCCL_SUSPEND_MEM), ncclInvalidUsage, "suspended");
        if (round < 2)
            CHECK(!ncclCommResume(comm) && !statistic(comm, ncclStatGpuMemSuspended));
    }
    CHECK(!driver->graph_destroy(graph));
    CHECK_NCCL(self->rank ? ncclCommAbort(comm) : ncclCommDestroy(comm));
}

/* Only the simulator's memory is small enough to fill. */
static void test_resume_without_memory(struct test_rank *self)
{
    ncclComm_t comm = fixture_join(self);
    void *blocks[64];
    size_t taken = 0;
    bool runs_out = getenv("SIMULATED_MEMORY_MIB") && has_inbox(self, comm);
    CHECK_NCCL(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
    while (runs_out && self->rank && !driver->memory_alloc(2 * MIB, &blocks[taken]))
        CHECK(++taken < ARRAY_SIZE(blocks));
    if (runs_out)
        CHECK_GIVES(ncclCommResume(comm), ncclSystemError, "rank 1 could not get its inbox back");
    while (taken)
        CHECK(!driver->memory_free(blocks[--taken]));
    CHECK_NCCL(ncclCommResume(comm));
    sum_check(comm, LARGE, NULL);
    CHECK_NCCL(ncclCommDestroy(comm));
}

/* Returns the size of its inbox, which has a part for each block. Destroys the communicator. */
static uint64_t inbox_measure(ncclComm_t comm)
{
    uint64_t bytes = statistic(comm, ncclStatGpuMemSuspend);
    values_set(values[0], LARGE, 0);
    sum_start(comm, 0, LARGE);
    int size;
    CHECK_NCCL(ncclCommCount(comm, &size));
    values_check(values[0], LARGE, 0, size);
    CHECK_NCCL(ncclCommDestroy(comm));
    return bytes;
}

/* The inboxes of two ranks that split, shrink and grow give, in that order. */
static void children_measure(struct test_rank *self, ncclConfig_t *parents, ncclConfig_t *config,
                             uint64_t bytes[3])
{
    ncclComm_t all = fixture_join_some(self, 3, parents), one = fixture_join_some(self, 1, parents);
    ncclComm_t child;
    ncclUniqueId id = fixture_grow_id(self, one, 0);
    CHECK_NCCL(ncclCommSplit(all, self->rank < 2 ? 0 : NCCL_SPLIT_NOCOLOR, 0, &child, config));
    if (child) {
        bytes[0] = inbox_measure(child);
        CHECK_NCCL(ncclCommShrink(all, &(int){2}, 1, &child, config, 0));
        bytes[1] = inbox_measure(child);
        CHECK_NCCL(ncclCommGrow(one, 2, &id, one ? -1 : 1, &child, config));
        bytes[2] = inbox_measure(child);
    }
    rank_meet(self);
    CHECK(!ncclCommDestroy(all) && !ncclCommDestroy(one));
}

static void children_check(struct test_rank *self, ncclConfig_t *parents, ncclConfig_t *config,
                           uint64_t expected)
{
    uint64_t bytes[3] = {expected, expected, expected};
    children_measure(self, parents, config, bytes);
    for (int i = 0; i < 3; i++)
        CHECK_THAT(bytes[i] == expected, "child %d has an inbox of %zu bytes, not %zu", i,
                   (size_t)bytes[i], (size_t)expected);
}

static void test_limits(struct test_rank *self)
{
    uint64_t whole = 0, narrow = 0;
    ncclComm_t plain = fixture_join_some(self, 2, NULL);
    ncclComm_t limited = fixture_join_some(self, 2, CONFIG_WITH(1, 2));
    if (plain) {
        bool kernels = has_inbox(self, plain);
        whole = inbox_measure(plain);
        narrow = inbox_measure(limited);
        CHECK(!kernels || narrow < whole);
    }
    check_case("inherited");
    children_check(self, CONFIG_WITH(1, 2), NULL, narrow);
    check_case("a config of its own");
    children_check(self, NULL, CONFIG_WITH(1, 2), narrow);
    children_check(self, CONFIG_WITH(1, 2), CONFIG(1), whole);
    check_case("NCCL_MAX_CTAS");
    setenv("NCCL_MAX_CTAS", "2", 1);
    children_check(self, NULL, CONFIG_WITH(1, 16), narrow);
    check_case("NCCL_P2P_DISABLE");
    setenv("NCCL_P2P_DISABLE", "1", 1);
    children_check(self, NULL, NULL, 0);
}

/* Rank 1 never makes the calls. It keeps its communicators until rank 0 is done. */
static void test_aborts(struct test_rank *self)
{
    for (int way = 0; way < 3; way++) {
        bool grouped = way == 0, replays = way == 2;
        check_case("%s", grouped ? "in a group" : replays ? "of a replay" : "one by one");
        ncclComm_t comms[] = {fixture_join(self), fixture_join(self), fixture_join(self)};
        void *graph = replays ? sum_capture(comms[0], SMALL) : NULL;
        sum_check(comms[0], SMALL, graph);
        sum_check(comms[1], SMALL, NULL);
        rank_meet(self);
        if (!self->rank) {
            if (graph)
                CHECK(!driver->graph_launch(graph, streams[0]));
            else
                sum_start(comms[0], 0, SMALL);
            sum_start(comms[1], 1, SMALL);
            CHECK_NCCL(grouped ? ncclGroupStart() : ncclSuccess);
            CHECK(!ncclCommAbort(comms[2]) && !ncclCommAbort(comms[0]));
            CHECK(driver->stream_query(streams[1]) == GPU_NOT_READY);
            CHECK_NCCL(ncclCommAbort(comms[1]));
            CHECK_NCCL(grouped ? ncclGroupEnd() : ncclSuccess);
            CHECK(!driver->stream_synchronize(streams[0]) &&
                  !driver->stream_synchronize(streams[1]));
        }
        rank_meet(self);
        for (int i = 0; self->rank && i < 2; i++)
            CHECK_EVENTUALLY(fixture_await(comms[i]) == ncclRemoteError);
        for (int i = 0; self->rank && i < 3; i++)
            CHECK_NCCL(ncclCommAbort(comms[i]));
        CHECK(!graph || !driver->graph_destroy(graph));
        CHECK_EVENTUALLY(!fixture_is_connected());
    }
}

static void gate_wait(void *is_open)
{
    while (!atomic_load((atomic_bool *)is_open))
        usleep(1000);
}

/* The aborted kernel is behind other work, which ends only after another communicator's call. */
static void test_abort_holds_up_no_other(struct test_rank *self)
{
    ncclComm_t aborted = fixture_join(self), healthy = fixture_join(self);
    atomic_bool is_open = false;
    sum_check(healthy, SMALL, NULL);
    if (has_inbox(self, aborted)) {
        CHECK(!api.stream_call(streams[1], gate_wait, &is_open));
        sum_start(aborted, 1, SMALL);
        rank_meet(self);
    }
    CHECK_NCCL(ncclCommAbort(aborted));
    sum_check(healthy, SMALL, NULL);
    is_open = true;
    CHECK(!driver->stream_synchronize(streams[1]));
    CHECK_NCCL(ncclCommDestroy(healthy));
    CHECK_EVENTUALLY(!fixture_is_connected());
}

/* The process makes no further call, and the other's graph could be launched at any time. */
static void test_abort_frees_beside_a_graph(struct test_rank *self)
{
    ncclComm_t healthy = fixture_join(self);
    void *graph = sum_capture(healthy, SMALL);
    sum_check(healthy, SMALL, graph);
    ncclComm_t aborted = fixture_join(self);
    uint64_t bytes = statistic(aborted, ncclStatGpuMemSuspend);
    size_t before = memory_free_now(self), after;
    CHECK_NCCL(ncclCommAbort(aborted));
    CHECK_EVENTUALLY(!bytes || (!driver->memory_available(&after) && after >= before + bytes));
    sum_check(healthy, SMALL, graph);
    CHECK(!driver->graph_destroy(graph));
    CHECK_NCCL(ncclCommDestroy(healthy));
}

/* Where a send need not wait, the receive starts only after the sender has gone. */
static void test_finished_rank_ends(struct test_rank *self)
{
    for (int exits = 0; exits < 2; exits++) {
        check_case("it %s", exits ? "exits" : "aborts");
        ncclComm_t comm = fixture_join(self);
        bool buffered = has_inbox(self, comm);
        values_set(values[0], SMALL, 7 * self->rank);
        if (self->rank) {
            CHECK_NCCL(ncclSend(values[0], SMALL, ncclInt32, 0, comm, streams[0]));
            CHECK(!driver->stream_synchronize(streams[0]));
            if (exits)
                rank_exit_well(self);
            CHECK_NCCL(ncclCommAbort(comm));
            rank_meet(self);
            continue;
        }
        if (buffered)
            rank_meet(self);
        CHECK_NCCL(ncclRecv(values[0], SMALL, ncclInt32, 1, comm, streams[0]));
        values_check(values[0], SMALL, 7, 1);
        if (!buffered)
            rank_meet(self);
        usleep(100 * 1000); /* for an error to show, if there were one */
        CHECK_NCCL(fixture_await(comm));
        ncclAllReduce(values[0], values[0], SMALL, ncclInt32, ncclSum, comm, streams[0]);
        CHECK_EVENTUALLY(fixture_await(comm) == ncclRemoteError);
        CHECK(strstr(ncclGetLastError(comm), "rank 1"));
        CHECK(!ncclCommAbort(comm) && !driver->stream_synchronize(streams[0]));
        CHECK_EVENTUALLY(!fixture_is_connected());
    }
}

/* In one of the two orders, the group's differs from that of the communicators' ids. */
static void test_group_beside_plain_calls(struct test_rank *self)
{
    ncclComm_t comms[] = {fixture_join(self), fixture_join(self)};
    for (int first = 0; first < 2; first++) {
        values_set(values[0], SMALL, 0);
        CHECK_NCCL(self->rank ? ncclGroupStart() : ncclSuccess);
        sum_start(comms[first], 0, SMALL / 2);
        int *rest = values[0] + SMALL / 2;
        CHECK_NCCL(
            ncclAllReduce(rest, rest, SMALL / 2, ncclInt32, ncclSum, comms[!first], streams[0]));
        CHECK_NCCL(self->rank ? ncclGroupEnd() : ncclSuccess);
        values_check(values[0], SMALL, 0, self->size);
    }
    CHECK(!ncclCommDestroy(comms[0]) && !ncclCommDestroy(comms[1]));
}

static void test_one_rank_needs_no_daemon(struct test_rank *self)
{
    ncclComm_t comm = fixture_join(self);
    process_stop(rank_daemon(self)->pid);
    sum_check(comm, SMALL, NULL);
    sum_check(comm, LARGE, NULL);
    CHECK(!kill(rank_daemon(self)->pid, SIGCONT));
    CHECK_NCCL(ncclCommDestroy(comm));
}

static void test_memory_is_imported_on_demand(struct test_rank *self)
{
    fixture_connect(self);
    CHECK_NCCL(ncclMemAlloc((void **)&values[0], LARGE * sizeof(int)));
    json_auto_t *status = daemon_status(rank_daemon(self));
    CHECK(status && !json_array_size(json_object_get(status, "gpus")));
    rank_meet(self);
    ncclComm_t comm = fixture_join(self);
    sum_check(comm, LARGE, NULL);
    int64_t imported = daemon_memory(rank_daemon(self), "gpu_bytes");
    CHECK(imported >= self->size * LARGE * (int64_t)sizeof(int));
    rank_meet(self);
    CHECK_NCCL(ncclMemFree(values[0]));
    CHECK_EVENTUALLY(daemon_memory(rank_daemon(self), "gpu_bytes") <=
                     imported - self->size * LARGE * (int64_t)sizeof(int));
    CHECK_NCCL(ncclCommDestroy(comm));
}

/* The program could not allocate it again after a free, if the daemon kept its import. */
static void test_most_of_the_gpu_is_not_kept(struct test_rank *self)
{
    ncclComm_t comm = fixture_join(self);
    size_t bytes = max_u64(memory_free_now(self) / 5 * 3 / (2 * MIB) * (2 * MIB), 64 * MIB);
    void *memory = values[0];
    CHECK(self->rank || !driver->memory_alloc(bytes, &memory));
    for (int call = 0; call < 4; call++) {
        CHECK_NCCL(ncclAllReduce(memory, memory, SMALL, ncclInt32, ncclSum, comm, streams[0]));
        CHECK(!driver->stream_synchronize(streams[0]));
        CHECK(daemon_memory(rank_daemon(self), "gpu_bytes") < (int64_t)bytes || self->rank);
        rank_meet(self);
    }
    CHECK(self->rank || !driver->memory_free(memory));
    CHECK_NCCL(ncclCommDestroy(comm));
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        {"suspend", test_suspend, "aaa AA ab", 0},
        {"resume-without-memory", test_resume_without_memory, "aa", 0},
        {"limits", test_limits, "aaa", 0},
        {"aborts", test_aborts, "aa AA ab", 0},
        {"abort-holds-up-no-other", test_abort_holds_up_no_other, "aa", 0},
        {"abort-frees-beside-a-graph", test_abort_frees_beside_a_graph, "aa", 0},
        {"finished-rank-ends", test_finished_rank_ends, "aa AA ab", 0},
        {"group-beside-plain-calls", test_group_beside_plain_calls, "aa AA", 0},
        {"one-rank-needs-no-daemon", test_one_rank_needs_no_daemon, "a", 0},
        {"memory-is-imported-on-demand", test_memory_is_imported_on_demand, "AA",
         TEST_FRESH_DAEMONS},
        {"most-of-the-gpu-is-not-kept", test_most_of_the_gpu_is_not_kept, "AA", TEST_FRESH_DAEMONS},
        {0},
    };
    return suite_main(
        &(struct suite){.lists = (const struct test *const[]){tests, NULL}, .prepare = gpu_open},
        argc, argv);
}
