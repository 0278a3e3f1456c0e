/* Memory from coll_mem_alloc() comes back whole, wherever the process that used it has stalled. */
#include "tests/support/process.h"
#include "tests/support/suite.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#define COUNT (256 * KIB)
#define LONG_COUNT (16 * MIB)
#define SETTLING_US (200 * 1000)
#define REUSED (-5)

static void values_fill(int *values, size_t count, int value)
{
    for (size_t i = 0; i < count; i++)
        values[i] = value;
}

static void values_check(const int *values, size_t count, int value)
{
    for (size_t i = 0; i < count; i++)
        CHECK_THAT(values[i] == value, "element %zu is %d, not %d", i, values[i], value);
}

static int *values_allocate(const struct test_rank *self, size_t count, int value)
{
    int *values = NULL;
    CHECK_OK(coll_mem_alloc(self->client, count * sizeof *values, COLL_HOST, (void **)&values));
    values_fill(values, count, value);
    return values;
}

static bool is_shared(const void *address)
{
    char line[512];
    bool shared = false;
    FILE *maps = fopen("/proc/self/maps", "re");
    CHECK(maps);
    while (fgets(line, sizeof line, maps)) {
        char *rest;
        uintptr_t start = strtoull(line, &rest, 16), end = strtoull(rest + 1, &rest, 16);
        shared |= start <= (uintptr_t)address && (uintptr_t)address < end && rest[4] == 's';
    }
    fclose(maps);
    return shared;
}

static coll_status sum(const struct test_rank *self, int *values, size_t count,
                       const coll_call *call)
{
    return coll_allreduce(self->comm, values, values, count, COLL_INT32, COLL_SUM, call);
}

/* A page fault holds a rank in the middle of a step, for as long as the test likes. */
static struct {
    struct test_rank *self;
    void *page;
    bool dies;
} trap;

// NOLINTBEGIN(bugprone-signal-handler,cert-msc54-cpp,cert-sig30-c): the fault is in a plain copy
static void trap_spring(UNUSED int signal_number)
{
    rank_meet(trap.self);
    if (trap.dies)
        rank_die(trap.self);
    rank_meet(trap.self);
    mprotect(trap.page, 1, PROT_READ | PROT_WRITE);
}
// NOLINTEND(bugprone-signal-handler,cert-msc54-cpp,cert-sig30-c)

static void trap_set(struct test_rank *self, int *values, bool dies)
{
    trap.self = self;
    trap.page = values + COUNT * 3 / 4;
    trap.dies = dies;
    CHECK(signal(SIGSEGV, trap_spring) != SIG_ERR && mprotect(trap.page, 1, PROT_NONE) == 0);
}

/* Rank 0's call fails while rank 1, which has to write the second half of its output, is trapped.
 */
static void sum_fail_in_step(struct test_rank *self, int *values, size_t count, bool peer_dies)
{
    if (self->rank == 1) {
        trap_set(self, values, peer_dies);
        CHECK_FAILS(sum(self, values, count, NULL), COLL_ERR_ABORTED, "rank 0");
        return;
    }
    coll_request *request;
    CHECK_OK(sum(self, values, count, &(coll_call){sizeof(coll_call), .request = &request}));
    rank_meet(self);
    if (!peer_dies)
        CHECK_OK(coll_comm_abort(self->comm));
    CHECK(coll_request_wait(request) == (peer_dies ? COLL_ERR_PEER_LOST : COLL_ERR_ABORTED));
}

static atomic_bool counting;

static void *count_up(void *argument)
{
    volatile int *counter = argument;
    intptr_t added = 0;
    for (; counting; usleep(10), added++)
        ++*counter;
    return (void *)added;
}

/* Another thread writes to the rest of the buffer's last page all the while. */
static void test_rank_stalls_in_a_step(struct test_rank *self)
{
    int *values = values_allocate(self, COUNT, 0);
    pthread_t thread;
    void *added;
    counting = true;
    CHECK(pthread_create(&thread, NULL, count_up, &values[COUNT - 1]) == 0);
    sum_fail_in_step(self, values, COUNT - 1, false);
    values_fill(values, COUNT - 1, REUSED);
    if (self->rank == 0)
        rank_meet(self);
    rank_meet(self);
    counting = false;
    CHECK(pthread_join(thread, &added) == 0 && values[COUNT - 1] == (intptr_t)added);
    values_check(values, COUNT - 1, REUSED);
    CHECK(is_shared(values) == (self->rank == 1));

    rank_leave(self);
    CHECK_OK(rank_join(self, "afterwards", NULL));
    CHECK_OK(sum(self, values, COUNT - 1, NULL));
    values_check(values, COUNT - 1, 2 * REUSED);
    CHECK_OK(coll_mem_free(self->client, values));
}

static void test_rank_dies_in_a_step(struct test_rank *self)
{
    int *values = values_allocate(self, COUNT, 1);
    sum_fail_in_step(self, values, COUNT, true);
    CHECK(is_shared(values));
}

/* The second call's buffer starts in the page where that of the first ends. */
static void test_neighbour_of_a_revoked_buffer(struct test_rank *self)
{
    const size_t first = COUNT - 100, second = COUNT;
    struct test_rank other = rank_join_another(self, "neighbour", NULL);
    int *values = values_allocate(self, first + second, 1);
    coll_request *request;
    coll_call call = {sizeof call, .request = &request};
    if (self->rank == 0)
        CHECK_OK(sum(&other, values + first, second, &call));
    sum_fail_in_step(self, values, first, false);
    if (self->rank == 0)
        rank_meet(self);
    coll_status status =
        self->rank ? sum(&other, values + first, second, NULL) : coll_request_wait(request);
    CHECK_FAILS(status, COLL_ERR_ABORTED, "shares a page");
    rank_leave(&other);
}

/*
 * Rank 0 sends to rank 1. Once the first bytes are there, one rank stops a daemon, and the other
 * gives up and reuses its buffer.
 */
static bool transfer_interrupt(struct test_rank *self, int *values, int stopped, int quitter)
{
    coll_request *request;
    coll_call call = {sizeof call, .request = &request};
    values_fill(values, LONG_COUNT, 7 * (self->rank == 0));
    rank_meet(self);
    CHECK_OK(self->rank ? coll_recv(self->comm, values, LONG_COUNT, COLL_INT32, 0, &call)
                        : coll_send(self->comm, values, LONG_COUNT, COLL_INT32, 1, &call));
    pid_t daemon = world->daemons[self->nodes[stopped]].pid;
    if (self->rank == 1) {
        CHECK_EVENTUALLY(*(volatile int *)values == 7);
        process_stop(daemon);
    }
    rank_meet(self);
    coll_status status = COLL_OK;
    if (self->rank == quitter) {
        CHECK_OK(coll_comm_abort(self->comm));
        status = coll_request_wait(request);
        values_fill(values, LONG_COUNT, REUSED);
        CHECK(kill(daemon, SIGCONT) == 0);
        usleep(SETTLING_US);
        values_check(values, LONG_COUNT, REUSED);
    } else if (!coll_request_wait(request)) {
        values_check(values, LONG_COUNT, 7);
    }
    return status;
}

/* The transfer may be through before the daemon stops, and then it is tried again. */
static void stall_check(struct test_rank *self, int stopped, int quitter)
{
    for (int interrupted = 0, tries = 0; !interrupted; tries++) {
        CHECK(tries < 20);
        struct test_rank brief = rank_join_another(self, "stall", NULL);
        int *values = values_allocate(self, LONG_COUNT, 0);
        /* Only a buffer that was lent to the stopped daemon has to be revoked. */
        bool lends = layout_forces_daemon_lane(world->layout, self->rank) && stopped == quitter;
        interrupted =
            transfer_interrupt(&brief, values, stopped, quitter) && is_shared(values) != lends;
        rank_leave(&brief);
        CHECK_OK(coll_mem_free(self->client, values));
        CHECK_OK(sum(self, &interrupted, 1, NULL));
    }
}

static void test_own_daemon_stalls_while_writing(struct test_rank *self)
{
    stall_check(self, 1, 1);
}

static void test_own_daemon_stalls_while_reading(struct test_rank *self)
{
    stall_check(self, 0, 0);
}

static void test_sending_daemon_stalls(struct test_rank *self)
{
    stall_check(self, 0, 1);
}

/* The allreduce never starts, and its output is what the broadcast is sending. */
static void test_queued_call_spares_an_input(struct test_rank *self)
{
    enum { ROUNDS = 300 };
    for (int round = 0; round < ROUNDS; round++) {
        struct test_rank brief = rank_join_another(self, "queued", NULL);
        coll_request *first, *second;
        int *values = values_allocate(self, COUNT, self->rank ? 0 : 7);
        CHECK_OK(coll_barrier(brief.comm, NULL));
        CHECK_OK(coll_broadcast(brief.comm, values, values, COUNT, COLL_INT32, 0,
                                &(coll_call){sizeof(coll_call), .request = &first}));
        rank_meet(self);
        if (self->rank == 0) {
            CHECK_OK(
                sum(&brief, values, COUNT, &(coll_call){sizeof(coll_call), .request = &second}));
            usleep((useconds_t)random_below(&self->own, 600));
            CHECK_OK(coll_comm_abort(brief.comm));
            CHECK_FAILS(coll_request_wait(second), COLL_ERR_ABORTED, "aborted");
        }
        if (!coll_request_wait(first) && self->rank)
            values_check(values, COUNT, 7);
        rank_meet(self);
        rank_leave(&brief);
        CHECK_OK(coll_mem_free(self->client, values));
    }
}

/* Rank 1 is still copying from rank 0's pool when that rank has left, and their daemon stops. */
static void test_pool_outlasts_its_daemon(struct test_rank *self)
{
    const size_t count = 4 * KIB;
    int *all = values_allocate(self, COUNT, 7 * (self->rank == 2)), *values = all + COUNT * 3 / 4;
    if (self->rank == 1)
        trap_set(self, all, false);
    CHECK_OK(coll_broadcast(self->comm, values, values, count, COLL_INT32, 2, NULL));
    values_check(values, count, 7);
    if (self->rank == 1)
        return;
    rank_meet(self);
    if (self->rank == 0) {
        rank_leave(self);
        values_allocate(self, 1, 0); /* The daemon answers in order. */
        rank_kill_daemon(self, SIGTERM);
        CHECK_EVENTUALLY(process_figure(rank_daemon(self)->pid, "VmRSS") < 0);
    }
    rank_meet(self);
}

static const struct test tests[] = {
    {"queued-call-spares-an-input", test_queued_call_spares_an_input, "ab", 0},
    {"rank-stalls-in-a-step", test_rank_stalls_in_a_step, "aa", 0},
    {"rank-dies-in-a-step", test_rank_dies_in_a_step, "aa", 0},
    {"neighbour-of-a-revoked-buffer", test_neighbour_of_a_revoked_buffer, "aa", 0},
    {"own-daemon-stalls-while-writing", test_own_daemon_stalls_while_writing, "AA ab AB", 0},
    {"own-daemon-stalls-while-reading", test_own_daemon_stalls_while_reading, "ba BA", 0},
    {"sending-daemon-stalls", test_sending_daemon_stalls, "ba BA", 0},
    {"pool-outlasts-its-daemon", test_pool_outlasts_its_daemon, "aab", 0},
    {0},
};

int main(int argc, char **argv)
{
    return tests_main(tests, argc, argv);
}
