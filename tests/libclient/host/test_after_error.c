/* A rank that has got its error owns its buffers again, and may leave at once. */
#include "tests/support/process.h"
#include "tests/support/suite.h"
#include "tests/support/sweep.h"

#include <pthread.h>
#include <signal.h>

#define COUNT (256 * KIB)

static int *ones_allocate(const struct test_rank *self)
{
    int *values = NULL;
    CHECK_OK(coll_mem_alloc(self->client, COUNT * sizeof *values, COLL_HOST, (void **)&values));
    for (size_t i = 0; i < COUNT; i++)
        values[i] = 1;
    return values;
}

static coll_request *sum_start(const struct test_rank *self, int *values, size_t count)
{
    coll_request *request = NULL;
    coll_call call = {.size = sizeof call, .request = &request};
    CHECK_OK(coll_allreduce(self->comm, values, values, count, COLL_INT32, COLL_SUM, &call));
    return request;
}

/* Rank 0's daemon sees the request only after the rank has aborted and reused its input. */
static void test_reused_input_reaches_nobody(struct test_rank *self)
{
    int *values = ones_allocate(self);
    CHECK_OK(coll_barrier(self->comm, NULL));
    rank_meet(self);
    if (self->rank == 1) {
        coll_status status = coll_request_wait(sum_start(self, values, 1));
        /* Across nodes, rank 0 has copied its input to a pool before the abort. */
        CHECK(status == COLL_ERR_ABORTED ||
              (!status && values[0] == 2 && layout_spans_nodes(world->layout)));
        return;
    }
    process_stop(rank_daemon(self)->pid);
    coll_request *request = sum_start(self, values, 1);
    CHECK_OK(coll_comm_abort(self->comm));
    CHECK_FAILS(coll_request_wait(request), COLL_ERR_ABORTED, "rank 0");
    values[0] = 1000;
    CHECK(kill(rank_daemon(self)->pid, SIGCONT) == 0);
}

/* Rank 1 has posted its call, and is stopped until rank 0 has given up. */
static void test_late_peer_writes_nothing(struct test_rank *self)
{
    int *values = ones_allocate(self);
    CHECK_OK(coll_request_wait(sum_start(self, values, COUNT)));
    if (self->rank == 1) {
        coll_request *request = sum_start(self, values, COUNT);
        rank_meet(self);
        CHECK_FAILS(coll_request_wait(request), COLL_ERR_TIMEOUT, "timed out");
        rank_meet(self);
        return;
    }
    rank_meet(self);
    process_stop(world->ranks[1].pid);
    CHECK_FAILS(coll_allreduce(self->comm, values, values, COUNT, COLL_INT32, COLL_SUM,
                               &(coll_call){.timeout_ms = 50}),
                COLL_ERR_TIMEOUT, "timed out");
    for (size_t i = 0; i < COUNT; i++)
        values[i] = -5;
    CHECK(kill(world->ranks[1].pid, SIGCONT) == 0);
    rank_meet(self);
    for (size_t i = 0; i < COUNT; i++)
        CHECK(values[i] == -5);
}

/* The same for the root of a broadcast that is pushed. */
static void test_late_root_writes_nothing(struct test_rank *self)
{
    CHECK_OK(rank_join(self, "pushed", &(coll_comm_options){.tuning = "large_output=1"}));
    int *values = ones_allocate(self);
    coll_request *request = NULL;
    coll_call call = {.request = &request, .timeout_ms = self->rank ? 0 : 50};
    CHECK_OK(coll_broadcast(self->comm, values, values, COUNT, COLL_INT32, 1, NULL));
    if (self->rank == 0) {
        rank_meet(self);
        process_stop(world->ranks[1].pid);
    }
    CHECK_OK(coll_broadcast(self->comm, values, values, COUNT, COLL_INT32, 1, &call));
    if (self->rank == 1)
        rank_meet(self);
    CHECK_FAILS(coll_request_wait(request), COLL_ERR_TIMEOUT, "timed out");
    for (size_t i = 0; self->rank == 0 && i < COUNT; i++)
        values[i] = -5;
    CHECK(self->rank || kill(world->ranks[1].pid, SIGCONT) == 0);
    rank_meet(self);
    for (size_t i = 0; i < COUNT; i++)
        CHECK(values[i] == (self->rank ? 1 : -5));
}

/* The last rank never makes the call. */
static void test_outputs_are_poisoned(struct test_rank *self)
{
    for (size_t round = 0; round < 2 * OPERATION_COUNT; round++) {
        struct recipe recipe =
            recipe_random(self, &host_palette, round / 2, round % 2 ? 300 * KIB : 100);
        struct trial trial;
        recipe.mode = &mode_request;
        CHECK_OK(rank_join(self, "poisoned", NULL));
        trial_prepare(&trial, self, &recipe);
        bool calls = self->rank < self->size - 1 && recipe.operation != SHIFT;
        if (calls)
            CHECK_OK(trial_start(&trial));
        rank_meet(self);
        if (self->rank == self->size - 1)
            CHECK_OK(coll_comm_abort(self->comm));
        if (calls) {
            CHECK_FAILS(trial_wait(&trial), COLL_ERR_ABORTED, "aborted");
            trial_check_poisoned(&trial);
        }
        trial_release(&trial);
        rank_leave(self);
    }
}

static void *abort_now(void *comm)
{
    CHECK_OK(coll_comm_abort(comm));
    return NULL;
}

static void test_leave_while_abort_returns(struct test_rank *self)
{
    for (int round = 0; round < 300; round++) {
        pthread_t thread;
        CHECK_OK(rank_join(self, "brief", NULL));
        CHECK(pthread_create(&thread, NULL, abort_now, self->comm) == 0);
        while (!coll_comm_error(self->comm))
            sched_yield();
        rank_leave(self);
        CHECK(pthread_join(thread, NULL) == 0);
    }
}

static const struct test tests[] = {
    {"reused-input-reaches-nobody", test_reused_input_reaches_nobody, "ba", 0},
    {"late-peer-writes-nothing", test_late_peer_writes_nothing, "aa", 0},
    {"late-root-writes-nothing", test_late_root_writes_nothing, "aa", TEST_UNJOINED},
    {"outputs-are-poisoned", test_outputs_are_poisoned, "aaa AAA aab", TEST_UNJOINED},
    {"leave-while-abort-returns", test_leave_while_abort_returns, "a", TEST_UNJOINED},
    {0},
};

int main(int argc, char **argv)
{
    return tests_main(tests, argc, argv);
}
