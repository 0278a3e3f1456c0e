/* Whatever fails, a stream that waits is released, and finds the error set. */
#include "tests/gpu/graph.h"

#include <signal.h>

#define DOZE_US (30 * 1000)

static const struct recipe usual = {ALLREDUCE, COLL_FLOAT32, .count = 256000, .way = &way_stream,
                                    .memory = {&memory_device, &memory_device}};

/* An eager call, and behind it a replay with staged memory, which must pass as well. */
struct waiters {
    struct trial eager;
    struct graph graph;
    atomic_int status; /* the communicator's error, as the stream found it after the first call */
};

static void waiters_prepare(struct waiters *waiters, struct team *team, const struct recipe *recipe)
{
    struct recipe staged = usual;
    staged.memory[SEND] = staged.memory[RECV] = &memory_pooled;
    trial_run(team, &usual);
    graph_capture(&waiters->graph, team, &staged, 1, false);
    trial_prepare(&waiters->eager, team, recipe);
    atomic_init(&waiters->status, COLL_OK);
    team_meet(team);
}

static void status_note(void *argument)
{
    struct waiters *waiters = argument;
    atomic_store(&waiters->status, coll_comm_error(waiters->eager.team->comm));
}

/* A peer's failure may get here before the call does, and then the call reports it. */
static void waiters_start(struct waiters *waiters)
{
    coll_status status = trial_start(&waiters->eager);
    CHECK(!status || status == coll_comm_error(waiters->eager.team->comm));
    CHECK_GPU(device.cuda.stream_call(device.streams[0], status_note, waiters));
    graph_launch(&waiters->graph);
}

static void waiters_check(struct waiters *waiters, coll_status expected, const char *word)
{
    CHECK_EVENTUALLY(device.driver->stream_query(device.streams[0]) != GPU_NOT_READY);
    CHECK_GPU(device.driver->stream_synchronize(device.streams[0]));
    CHECK_FAILS(coll_comm_error(waiters->eager.team->comm), expected, word);
    CHECK(atomic_load(&waiters->status) == (int)expected);
    CHECK_FAILS(trial_start(&waiters->eager), expected, word);
}

static void waiters_release(struct waiters *waiters)
{
    graph_destroy(&waiters->graph);
    trial_release(&waiters->eager);
}

static void test_mismatch(struct team *team)
{
    for (size_t count = 256; count <= 256000; count *= 1000) {
        struct recipe recipe = usual;
        recipe.count = team->rank ? 512000 : count;
        struct waiters waiters;
        CHECK_OK(team_join(team, count == 256 ? "small" : "large", NULL));
        waiters_prepare(&waiters, team, &recipe);
        waiters_start(&waiters);
        waiters_check(&waiters, COLL_ERR_MISMATCH, "512000");
        waiters_release(&waiters);
        team_leave(team);
    }
}

static void test_refused_before_a_replay(struct team *team)
{
    struct waiters waiters;
    waiters_prepare(&waiters, team, &usual);
    if (team->rank == 1)
        CHECK_FAILS(coll_allreduce(team->comm, NULL, NULL, 1, COLL_INT32, COLL_SUM, NULL),
                    COLL_ERR_INVALID, "send");
    graph_launch(&waiters.graph);
    CHECK_FAILS(trial_wait(&waiters.graph.trials[0]), COLL_ERR_MISMATCH, "rank 1");
    waiters_release(&waiters);
}

static void test_timeout(struct team *team)
{
    struct waiters waiters;
    waiters_prepare(&waiters, team, &usual);
    waiters.eager.timeout_ms = 100;
    if (team->rank != 1) {
        waiters_start(&waiters);
        waiters_check(&waiters, COLL_ERR_TIMEOUT, "rank 1");
    }
    team_meet(team);
    waiters_release(&waiters);
}

/* Rank 1 does the harm, with no GPU work of its own under way, while the others' streams wait. */
static void harm_check(struct team *team, void (*harm)(struct team *), coll_status expected,
                       const char *word)
{
    struct waiters waiters;
    waiters_prepare(&waiters, team, &usual);
    if (team->rank != 1)
        waiters_start(&waiters);
    team_meet(team);
    if (team->rank == 1) {
        usleep(DOZE_US);
        harm(team);
    } else {
        waiters_check(&waiters, expected, word);
    }
    team_meet(team);
    waiters_release(&waiters);
}

static void harm_abort(struct team *team)
{
    CHECK_OK(coll_comm_abort(team->comm));
}

static void harm_die(struct team *team)
{
    team_die(team);
}

static void harm_daemon(struct team *team)
{
    team_kill_daemon(team, SIGKILL);
}

static void harm_freeze(struct team *team)
{
    CHECK(kill(team_daemon(team)->pid, SIGSTOP) == 0);
    CHECK_EVENTUALLY(atomic_load(&world->ranks[0].meetings) > 2);
    CHECK(kill(team_daemon(team)->pid, SIGCONT) == 0);
}

static void test_abort(struct team *team)
{
    harm_check(team, harm_abort, COLL_ERR_ABORTED, "rank 1");
}

static void test_killed_rank(struct team *team)
{
    harm_check(team, harm_die, COLL_ERR_PEER_LOST, "rank 1");
}

static void test_killed_daemon(struct team *team)
{
    bool local = team->nodes[team->rank] == team->nodes[1];
    harm_check(team, harm_daemon, local ? COLL_ERR_DAEMON : COLL_ERR_PEER_LOST,
               local ? "colld" : "rank");
}

/* No thread of the waiting ranks is in the library: only their streams wait. */
static void test_frozen_daemon(struct team *team)
{
    setenv("COLL_DAEMON_TIMEOUT_MS", "1000", 1);
    coll_disconnect(team->client);
    team_connect(team, team->rank);
    unsetenv("COLL_DAEMON_TIMEOUT_MS");
    CHECK_OK(team_join(team, "frozen", NULL));
    harm_check(team, harm_freeze, COLL_ERR_DAEMON, "stopped answering");
}

const struct test fault_tests[] = {
    {"mismatch", test_mismatch, "aa AAA ab", TEST_UNJOINED},
    {"refused-before-a-replay", test_refused_before_a_replay, "aa", 0},
    {"timeout", test_timeout, "aa aba", 0},
    {"abort", test_abort, "aaa", 0},
    {"killed-rank", test_killed_rank, "aa aab", 0},
    {"killed-daemon", test_killed_daemon, "abb aa", 0},
    {"frozen-daemon", test_frozen_daemon, "aa", TEST_UNJOINED},
    {0},
};
