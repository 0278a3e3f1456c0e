/*
 * What an operator is told of calls that kernels run, and the daemon only watches. Each case runs
 * with plain calls and with replays. The last rank is the operator.
 */
#include "tests/daemon/gpu/observed.h"
#include "tests/support/ctl.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>

/* A stall is logged after a quarter of this. */
#define TIMEOUT_MS 10000
#define COUNT 256

static bool replays;
static int32_t *memory;

static void job_start(struct test_rank *self)
{
    observed_start(self, NULL);
    CHECK_OK(rank_join(self, "job", &(coll_comm_options){.timeout_ms = TIMEOUT_MS}));
    CHECK_GPU(device.driver->memory_alloc(4 * MIB, (void **)&memory));
}

static void issue_begin(void)
{
    if (replays)
        CHECK_GPU(device.driver->capture_begin(device.streams[0]));
    CHECK_OK(coll_group_start());
}

static void issue_end(void)
{
    void *graph;
    coll_status status = coll_group_end();
    if (status != COLL_ERR_MISMATCH) /* That may be found so soon, and finish() reports it too. */
        CHECK_OK(status);
    if (!replays)
        return;
    CHECK_GPU(device.driver->capture_end(device.streams[0], &graph));
    CHECK_GPU(device.driver->graph_launch(graph, device.streams[0]));
    CHECK_GPU(device.driver->graph_destroy(graph)); /* once the launch has ended */
}

static coll_call on_stream(void)
{
    return (coll_call){sizeof(coll_call), COLL_ON_STREAM, .stream = device.streams[0]};
}

/* As one group. */
static void allreduces(struct test_rank *self, size_t calls, size_t count)
{
    coll_call call = on_stream();
    issue_begin();
    for (int32_t *own = memory; calls--; own += count)
        CHECK_OK(coll_allreduce(self->comm, own, own, count, COLL_INT32, COLL_SUM, &call));
    issue_end();
}

/* From rank 0 to the last. */
static void transfer(struct test_rank *self, size_t count)
{
    coll_call call = on_stream();
    issue_begin();
    if (self->rank == 0)
        CHECK_OK(coll_send(self->comm, memory, count, COLL_INT32, self->size - 1, &call));
    else
        CHECK_OK(coll_recv(self->comm, memory, count, COLL_INT32, 0, &call));
    issue_end();
}

static coll_status finish(struct test_rank *self)
{
    CHECK_GPU(device.driver->stream_synchronize(device.streams[0]));
    return coll_comm_error(self->comm);
}

static void expect(const char *command, const char *const *words)
{
    ctl_expect(&observed, strcmp(command, "doctor") ? LIST(command) : DOCTOR, words);
}

static void expect_metric(const char *name, const char *collective, size_t value)
{
    char line[128];
    snprintf(line, sizeof line, "%s{user=\"%u\",collective=\"%s\"} %zu\n", name, getuid(),
             collective, value);
    expect("metrics", LIST(line));
}

static void expect_last_call(int rank, json_int_t number, bool finished)
{
    ctl_expect(&observed, LIST("history", "--json"), LIST("gpu-direct"));
    json_auto_t *history = json_loads(ctl_output, 0, NULL);
    const json_t *comm = json_array_get(json_object_get(history, "communicators"), 0);
    const json_t *calls =
        json_object_get(json_array_get(json_object_get(comm, "ranks"), (size_t)rank), "calls");
    const json_t *last = json_array_get(calls, json_array_size(calls) - 1);
    CHECK_THAT(json_integer_value(json_object_get(last, "number")) == number &&
                   json_is_true(json_object_get(last, "finished")) == finished,
               "the history is %s", ctl_output);
}

/* The others' group is one launch, of which the late rank has made only the first call. */
static void late_rank(struct test_rank *self)
{
    job_start(self);
    allreduces(self, is_last(self) ? 1 : 3, COUNT);
    if (is_last(self)) {
        CHECK_OK(finish(self));
        expect("doctor", LIST("ranks 0-1 wait in allreduce #2", "for rank 2", "was allreduce #1"));
        expect("status", LIST("gpu-direct", "allreduce #3", "allreduce #1"));
        expect_last_call(0, 3, false);
        expect_last_call(2, 1, true);
        expect_metric("colld_calls_total", "allreduce", 1);
        CHECK_EVENTUALLY(observed_lines("rank 2 has not arrived"));
        CHECK(observed_lines("allreduce #2 on") == 1 && observed_lines("last made allreduce #1"));
        allreduces(self, 2, COUNT);
    }
    CHECK_OK(finish(self));
    if (is_last(self)) {
        expect("doctor", LIST("idle", "Nothing is stuck"));
        expect_metric("colld_calls_total", "allreduce", 9);
        expect_metric("colld_bytes_total", "allreduce", sizeof *memory * 9 * COUNT);
        expect_last_call(0, 3, true);
    }
    observed_stop(self);
}

static void mismatch(struct test_rank *self)
{
    job_start(self);
    allreduces(self, 1, COUNT);
    CHECK_OK(finish(self));
    /* Two ranks are enough for the failure, which would refuse the call of a slow third. */
    if (self->rank != 1)
        allreduces(self, 1, COUNT);
    rank_meet(self);
    if (self->rank == 1)
        allreduces(self, 1, COUNT + 1);
    CHECK_FAILS(finish(self), COLL_ERR_MISMATCH, "allreduce #2", "rank 1", "257 int32",
                "256 int32");
    if (is_last(self)) {
        expect("doctor", LIST("has failed", "257 int32"));
        expect("status", LIST("failed", "257 int32"));
        expect("metrics", LIST("status=\"COLL_ERR_MISMATCH\"} 1"));
        expect_metric("colld_calls_total", "allreduce", 3);
        expect_last_call(1, 2, false);
        CHECK(observed_lines("257 int32") == 1);
    }
    rank_meet(self);
    observed_stop(self);
}

/* The send is larger than the receiver's inbox takes. */
static void missing_receive(struct test_rank *self)
{
    const size_t count = MIB;
    job_start(self);
    if (is_last(self)) {
        expect("doctor", LIST("rank 0 waits in send #1", "for rank 2", "has made no call"));
        expect("status", LIST("gpu-direct", "send #1"));
        expect_last_call(0, 1, false);
        CHECK_EVENTUALLY(observed_lines("rank 2 has not arrived"));
        CHECK(observed_lines("rank 0's send #1 to rank 2") == 1);
    }
    if (self->rank != 1)
        transfer(self, count);
    CHECK_OK(finish(self));
    if (is_last(self))
        expect_metric("colld_bytes_total", "send/recv", 2 * count * sizeof *memory);
    rank_meet(self);
    observed_stop(self);
}

static void dead_rank(struct test_rank *self)
{
    job_start(self);
    allreduces(self, 1, COUNT);
    CHECK_OK(finish(self));
    if (self->rank != 1)
        allreduces(self, 1, COUNT);
    if (is_last(self))
        expect("doctor", LIST("ranks 0, 2 wait in allreduce #2", "for rank 1"));
    rank_meet(self);
    if (self->rank == 1)
        rank_die(self);
    CHECK_FAILS(finish(self), COLL_ERR_PEER_LOST, "rank 1", "killed");
    if (is_last(self)) {
        expect("doctor", LIST("has failed", "rank 1 ("));
        expect("history", LIST(", died"));
        expect("metrics", LIST("status=\"COLL_ERR_PEER_LOST\"} 1"));
        expect_metric("colld_calls_total", "allreduce", 3);
        expect_last_call(0, 2, false);
        expect_last_call(1, 1, true);
    }
    rank_meet(self);
    observed_stop(self);
}

/* The daemon is to give the receiver time for a send that had finished. */
static void test_receive_after_senders_exit(struct test_rank *self)
{
    job_start(self);
    if (self->rank == 0) {
        transfer(self, COUNT);
        CHECK_OK(finish(self));
        rank_exit(self);
    }
    rank_meet(self);
    usleep(50 * 1000); /* for the daemon to hear of it */
    transfer(self, COUNT);
    CHECK_GPU(device.driver->stream_synchronize(device.streams[0]));
    expect_last_call(1, 1, true);
    observed_stop(self);
}

static char trace_path[PATH_MAX];
static atomic_bool trace_has_ended;

static void *trace_take(UNUSED void *argument)
{
    char name[COMM_NAME_SIZE];
    CHECK(ctl_run(&observed, LIST("trace", trace_path, "--time", "1s", "--communicator",
                                  comm_name_for(name, "job"))) == 0);
    trace_has_ended = true;
    return NULL;
}

/* Each rank's calls are there once, at times that count from the trace's start. */
static void trace_check(void)
{
    json_auto_t *trace = json_load_file(trace_path, 0, NULL), *seen = json_object();
    size_t i, waits = 0;
    const json_t *event;
    json_array_foreach(json_object_get(trace, "traceEvents"), i, event) {
        const json_t *details = json_object_get(event, "args");
        const char *name = json_string_value(json_object_get(event, "name"));
        waits += !strcmp(name, "waiting for ranks");
        if (strcmp(name, "allreduce") != 0)
            continue;
        char key[64];
        snprintf(key, sizeof key, "%lld %lld", json_integer_value(json_object_get(event, "tid")),
                 json_integer_value(json_object_get(details, "number")));
        CHECK(!json_object_get(seen, key) && !json_object_set_new(seen, key, json_true()));
        CHECK(!strcmp(json_string_value(json_object_get(details, "lane")), "gpu-direct"));
        CHECK(json_number_value(json_object_get(event, "ts")) < 60e6);
    }
    CHECK(json_object_size(seen) >= 4 && waits);
    unlink(trace_path);
}

static void trace(struct test_rank *self)
{
    pthread_t thread;
    bool operates = is_last(self);
    job_start(self);
    snprintf(trace_path, sizeof trace_path, "%s/trace.json", world->folder);
    struct test_rank on_host =
        rank_join_another(self, "host", &(coll_comm_options){.device = COLL_HOST});
    if (operates)
        CHECK(pthread_create(&thread, NULL, trace_take, NULL) == 0);
    for (int32_t done = 0; !done;) {
        usleep(operates ? 10000 : 0);
        allreduces(self, 2, COUNT);
        CHECK_OK(finish(self));
        done = trace_has_ended;
        CHECK_OK(coll_broadcast(on_host.comm, &done, &done, 1, COLL_INT32, self->size - 1, NULL));
    }
    if (operates) {
        CHECK(pthread_join(thread, NULL) == 0);
        trace_check();
    }
    observed_stop(self);
}

#define BOTH_WAYS(name)                                                                            \
    static void name##_replayed(struct test_rank *self)                                            \
    {                                                                                              \
        replays = true;                                                                            \
        name(self);                                                                                \
    }

BOTH_WAYS(late_rank)
BOTH_WAYS(mismatch)
BOTH_WAYS(missing_receive)
BOTH_WAYS(dead_rank)
BOTH_WAYS(trace)

const struct test watching_tests[] = {
    {"late-rank", late_rank, "aaa", TEST_UNJOINED},
    {"late-rank-replayed", late_rank_replayed, "aaa", TEST_UNJOINED},
    {"mismatch", mismatch, "aaa", TEST_UNJOINED},
    {"mismatch-replayed", mismatch_replayed, "aaa", TEST_UNJOINED},
    {"missing-receive", missing_receive, "aaa", TEST_UNJOINED},
    {"missing-receive-replayed", missing_receive_replayed, "aaa", TEST_UNJOINED},
    {"dead-rank", dead_rank, "aaa", TEST_UNJOINED},
    {"dead-rank-replayed", dead_rank_replayed, "aaa", TEST_UNJOINED},
    {"trace", trace, "aa", TEST_UNJOINED},
    {"trace-replayed", trace_replayed, "aa", TEST_UNJOINED},
    {"receive-after-senders-exit", test_receive_after_senders_exit, "aa", TEST_UNJOINED},
    {0},
};
