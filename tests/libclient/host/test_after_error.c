/* A rank that has got its error owns its buffers again, and may leave at once. */
#include "tests/support/process.h"
#include "tests/support/suite.h"
#include "tests/support/sweep.h"

#include <pthread.h>
#include <signal.h>

#define COUNT (256 * KIB)

static int *ones_allocate(const struct team *team)
{
    int *values = NULL;
    CHECK_OK(coll_mem_alloc(team->client, COUNT * sizeof *values, COLL_HOST, (void **)&values));
    for (size_t i = 0; i < COUNT; i++)
        values[i] = 1;
    return values;
}

static coll_request *sum_start(const struct team *team, int *values, size_t count)
{
    coll_request *request = NULL;
    coll_call call = {.size = sizeof call, .request = &request};
    CHECK_OK(coll_allreduce(team->comm, values, values, count, COLL_INT32, COLL_SUM, &call));
    return request;
}

/* Rank 0's daemon sees the request only after the rank has aborted and reused its input. */
static void test_reused_input_reaches_nobody(struct team *team)
{
    int *values = ones_allocate(team);
    CHECK_OK(coll_barrier(team->comm, NULL));
    team_meet(team);
    if (team->rank == 1) {
        CHECK_FAILS(coll_request_wait(sum_start(team, values, 1)), COLL_ERR_ABORTED, "rank 0");
        return;
    }
    process_stop(team_daemon(team)->pid);
    coll_request *request = sum_start(team, values, 1);
    CHECK_OK(coll_comm_abort(team->comm));
    CHECK_FAILS(coll_request_wait(request), COLL_ERR_ABORTED, "rank 0");
    values[0] = 1000;
    CHECK(kill(team_daemon(team)->pid, SIGCONT) == 0);
}

/* Rank 1 has posted its call, and is stopped until rank 0 has given up. */
static void test_late_peer_writes_nothing(struct team *team)
{
    int *values = ones_allocate(team);
    CHECK_OK(coll_request_wait(sum_start(team, values, COUNT)));
    if (team->rank == 1) {
        coll_request *request = sum_start(team, values, COUNT);
        team_meet(team);
        CHECK_FAILS(coll_request_wait(request), COLL_ERR_TIMEOUT, "timed out");
        team_meet(team);
        return;
    }
    team_meet(team);
    process_stop(world->ranks[1].pid);
    CHECK_FAILS(coll_allreduce(team->comm, values, values, COUNT, COLL_INT32, COLL_SUM,
                               &(coll_call){.timeout_ms = 50}),
                COLL_ERR_TIMEOUT, "timed out");
    for (size_t i = 0; i < COUNT; i++)
        values[i] = -5;
    CHECK(kill(world->ranks[1].pid, SIGCONT) == 0);
    team_meet(team);
    for (size_t i = 0; i < COUNT; i++)
        CHECK(values[i] == -5);
}

/* The last rank never makes the call. */
static void test_outputs_are_poisoned(struct team *team)
{
    for (size_t turn = 0; turn < 2 * OPERATION_COUNT; turn++) {
        struct recipe recipe =
            recipe_random(team, &host_palette, turn / 2, turn % 2 ? 300 * KIB : 100);
        struct trial trial;
        recipe.mode = &mode_request;
        CHECK_OK(team_join(team, "poisoned", NULL));
        trial_prepare(&trial, team, &recipe);
        bool calls = team->rank < team->size - 1 && recipe.operation != SHIFT;
        if (calls)
            CHECK_OK(trial_start(&trial));
        team_meet(team);
        if (team->rank == team->size - 1)
            CHECK_OK(coll_comm_abort(team->comm));
        if (calls) {
            CHECK_FAILS(trial_wait(&trial), COLL_ERR_ABORTED, "aborted");
            trial_check_poisoned(&trial);
        }
        trial_release(&trial);
        team_leave(team);
    }
}

static void *abort_now(void *comm)
{
    CHECK_OK(coll_comm_abort(comm));
    return NULL;
}

static void test_leave_while_abort_returns(struct team *team)
{
    for (int turn = 0; turn < 300; turn++) {
        pthread_t thread;
        CHECK_OK(team_join(team, "brief", NULL));
        CHECK(pthread_create(&thread, NULL, abort_now, team->comm) == 0);
        while (!coll_comm_error(team->comm))
            sched_yield();
        team_leave(team);
        CHECK(pthread_join(thread, NULL) == 0);
    }
}

static const struct test tests[] = {
    {"reused-input-reaches-nobody", test_reused_input_reaches_nobody, "ba", 0},
    {"late-peer-writes-nothing", test_late_peer_writes_nothing, "aa", 0},
    {"outputs-are-poisoned", test_outputs_are_poisoned, "aaa AAA aab", TEST_UNJOINED},
    {"leave-while-abort-returns", test_leave_while_abort_returns, "a", TEST_UNJOINED},
    {0},
};

int main(int argc, char **argv)
{
    return tests_main(tests, argc, argv);
}
