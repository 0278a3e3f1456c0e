/* `colld-ctl doctor`, `history` and `abort` on real jobs. The last rank is the operator. */
#include "tests/support/suite.h"
#include "tests/support/sweep.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>

#define OUTPUT_SIZE (256 * KIB)

static const struct recipe small = {ALLREDUCE, COLL_FLOAT32, .count = 10};

static char output[OUTPUT_SIZE];

/* Returns the exit status. */
static int ctl_run(const struct daemon *daemon, const char *const *arguments)
{
    char path[PATH_MAX];
    const char *argv[16] = {"colld-ctl", "--socket", daemon->socket};
    for (size_t i = 0; arguments[i]; i++)
        argv[3 + i] = arguments[i];
    int ends[2];
    pid_t pid;
    posix_spawn_file_actions_t actions;
    CHECK(pipe2(ends, O_CLOEXEC) == 0);
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDERR_FILENO);
    CHECK(posix_spawn(&pid, process_locate(path, "bin/colld-ctl"), &actions, NULL, (char **)argv,
                      environ) == 0);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    size_t length = 0;
    for (ssize_t got; (got = read(ends[0], output + length, sizeof output - 1 - length)) > 0;)
        length += (size_t)got;
    output[length] = '\0';
    close(ends[0]);
    int status = process_wait(pid, EVENTUALLY_WITHIN);
    CHECK_THAT(WIFEXITED(status), "colld-ctl %s: %s", process_fate(status), output);
    return WEXITSTATUS(status);
}

#define LIST(...) ((const char *const[]){__VA_ARGS__, NULL})
#define DOCTOR LIST("doctor", "--watch", "100ms")

static bool output_holds(const char *const *words)
{
    for (; *words; words++)
        if (!strstr(output, *words))
            return false;
    return true;
}

/* The other ranks may not have got there yet, so it tries again. */
static void ctl_expect(const struct daemon *daemon, const char *const *arguments,
                       const char *const *words)
{
    uint64_t deadline = clock_now() + EVENTUALLY_WITHIN;
    while (ctl_run(daemon, arguments) || !output_holds(words))
        CHECK_THAT(clock_now() < deadline, "colld-ctl %s said:\n%s", arguments[0], output);
}

static bool is_operator(const struct team *team)
{
    return team->rank == team->size - 1;
}

static const char *short_name(char name[TEAM_NAME_SIZE], const char *label)
{
    team_name(name, label);
    name[strcspn(name, "@")] = '\0';
    return name;
}

static void abort_by_label(const struct team *team, const char *label)
{
    char name[TEAM_NAME_SIZE];
    ctl_expect(team_daemon(team), LIST("abort", short_name(name, label)), LIST("Aborted"));
}

static void test_absent_rank(struct team *team)
{
    CHECK_OK(team_join(team, "late", NULL));
    trial_run(team, &small);
    if (is_operator(team)) {
        const char *const *words = LIST("ranks 0-1 wait in allreduce #2", "for rank 2",
                                        "is busy or blocked elsewhere", "was allreduce #1");
        ctl_expect(&world->daemons[0], DOCTOR, words);
        ctl_expect(team_daemon(team), LIST("doctor", "--watch=100ms", "--json"), words);
    }
    trial_run(team, &small);
    if (is_operator(team))
        ctl_expect(team_daemon(team), DOCTOR, LIST("idle", "Nothing is stuck"));
    team_meet(team);
}

static void test_stopped_rank(struct team *team)
{
    team_meet(team);
    if (team->rank == 1)
        raise(SIGSTOP);
    if (is_operator(team)) {
        char remedy[32];
        snprintf(remedy, sizeof remedy, "kill -CONT %d", world->ranks[1].pid);
        ctl_expect(team_daemon(team), DOCTOR, LIST("rank 0 waits", "is stopped", remedy));
        CHECK(kill(world->ranks[1].pid, SIGCONT) == 0);
    }
    trial_run(team, &small);
}

/* Rank r waits on a communicator that it shares with rank r + 1, round the ring of all but one. */
static void test_cycle(struct team *team)
{
    int ring = team->size - 1;
    coll_comm *own = NULL;
    for (int pair = 0; pair < ring && !is_operator(team); pair++) {
        char name[TEAM_NAME_SIZE];
        coll_comm *comm;
        if (team->rank != pair && team->rank != (pair + 1) % ring)
            continue;
        CHECK_OK(coll_comm_join(team->client, team_name(name, (char[]){(char)('p' + pair), '\0'}),
                                team->rank != pair, 2, NULL, &comm));
        own = team->rank == pair ? comm : own;
    }
    if (is_operator(team)) {
        ctl_expect(team_daemon(team), DOCTOR,
                   LIST("deadlock", "between communicators", "on \"p-", "on \"q-"));
        abort_by_label(team, "p");
    } else {
        CHECK_FAILS(coll_barrier(own, NULL), team->rank ? COLL_ERR_PEER_LOST : COLL_ERR_ABORTED,
                    team->rank ? "has left" : "colld-ctl");
    }
}

static void reduce_until_found(struct team *team)
{
    for (int32_t done = 0; !done;) {
        if (team->rank == 1)
            usleep(20 * 1000);
        done = atomic_load(&world->ranks[team->size - 1].meetings) > 0;
        CHECK_OK(coll_allreduce(team->comm, &done, &done, 1, COLL_INT32, COLL_MAX, NULL));
    }
}

static void *straggler_find(void *team)
{
    ctl_expect(team_daemon(team), LIST("doctor", "--watch", "300ms"),
               LIST("moving", "  rank 1 of", "is always last"));
    atomic_store(&world->ranks[((struct team *)team)->rank].meetings, 1);
    return NULL;
}

static void test_always_last(struct team *team)
{
    pthread_t thread;
    bool operates = is_operator(team);
    if (operates)
        CHECK(pthread_create(&thread, NULL, straggler_find, team) == 0);
    reduce_until_found(team);
    if (operates)
        CHECK(pthread_join(thread, NULL) == 0);
}

static void test_incomplete_join(struct team *team)
{
    if (!is_operator(team)) {
        CHECK_FAILS(team_join(team, "never", NULL), COLL_ERR_ABORTED, "colld-ctl");
        return;
    }
    ctl_expect(team_daemon(team), DOCTOR, LIST("the join of \"never-", "waits for rank 2 of 3"));
    abort_by_label(team, "never");
}

static void test_incomplete_shrink(struct team *team)
{
    coll_comm *survivors;
    if (is_operator(team))
        ctl_expect(team_daemon(team), DOCTOR, LIST("the shrink of \"all-", "for rank 2 of 3"));
    CHECK_OK(coll_comm_shrink(team->comm, NULL, &survivors));
}

static void test_silent_node(struct team *team)
{
    team_meet(team);
    if (is_operator(team)) {
        CHECK(kill(world->daemons[1].pid, SIGSTOP) == 0);
        int status = ctl_run(team_daemon(team), DOCTOR);
        CHECK(kill(world->daemons[1].pid, SIGCONT) == 0);
        /* On a slow machine the heartbeat is the first to tell. */
        CHECK_THAT(!status && (output_holds(LIST("with rank 1 of", "does not answer")) ||
                               output_holds(LIST("with rank 1", "has stopped answering"))),
                   "colld-ctl said:\n%s", output);
    }
    team_meet(team);
}

static void test_history(struct team *team)
{
    char name[TEAM_NAME_SIZE];
    short_name(name, "doomed");
    CHECK_OK(team_join(team, "doomed", NULL));
    for (int i = 0; i < 70; i++)
        CHECK_OK(coll_barrier(team->comm, NULL));
    trial_run(team, &(struct recipe){BROADCAST, COLL_INT16, .count = 4321, .root = 1});
    team_meet(team);
    if (is_operator(team)) {
        ctl_expect(team_daemon(team), LIST("history", name, "--calls", "64"),
                   LIST("running", "rank 0 (", "rank 1 (", "barrier #8 ", "broadcast #71", "4321"));
        CHECK(!strstr(output, "barrier #7 "));
    }
    team_meet(team);
    if (team->rank == 0)
        team_die(team);
    CHECK_FAILS(trial_attempt(team, &small), COLL_ERR_PEER_LOST, "rank 0");
    team_leave(team);
    if (!is_operator(team))
        return;
    /* Jobs that end well do not push it out, and only the last few of them are kept. */
    for (int i = 0; i < 20; i++) {
        coll_comm *comm;
        CHECK_OK(coll_comm_join(team->client, i ? "brief" : "first", 0, 1, NULL, &comm));
        CHECK_OK(coll_comm_leave(comm));
    }
    ctl_expect(&world->daemons[0], LIST("history", name), LIST(" ago", ", died", "broadcast #71"));
    ctl_expect(team_daemon(team), LIST("history", name, "--json"), LIST("\"failed\"", "killed"));
    ctl_expect(team_daemon(team), LIST("history", "first"), LIST("No communicators"));
}

static void test_abort_by_id(struct team *team)
{
    CHECK_OK(team_join(team, "twin", NULL));
    struct team second = team_another(team, "twin", NULL);
    if (is_operator(team)) {
        char name[TEAM_NAME_SIZE], id[17];
        CHECK(ctl_run(team_daemon(team), LIST("abort", "")) == 1);
        CHECK(ctl_run(team_daemon(team), LIST("abort", "nobody")) == 1);
        CHECK(ctl_run(team_daemon(team), LIST("doctor", "--watch", "301s")) == 2);
        CHECK(ctl_run(team_daemon(team), LIST("history", "--calls", "65")) == 2);
        CHECK(ctl_run(team_daemon(team), LIST("abort", short_name(name, "twin"))) == 1);
        const char *ids = strstr(output, "give an id: ");
        CHECK_THAT(ids && sscanf(ids, "give an id: %16s", id) == 1, "it said %s", output);
        ctl_expect(team_daemon(team), LIST("abort", id, "--json"), LIST(id));
        ctl_expect(team_daemon(team), LIST("abort", id), LIST("already failed"));
    }
    CHECK_FAILS(trial_attempt(team, &small), COLL_ERR_ABORTED, "colld-ctl");
    trial_run(&second, &small);
}

static const struct test tests[] = {
    {"absent-rank", test_absent_rank, "aaa ABC", TEST_UNJOINED},
    {"stopped-rank", test_stopped_rank, "AAA abc", 0},
    {"cycle", test_cycle, "aaa abca", TEST_UNJOINED},
    {"always-last", test_always_last, "aaa abc", 0},
    {"incomplete-join", test_incomplete_join, "aaa abb", TEST_UNJOINED},
    {"incomplete-shrink", test_incomplete_shrink, "abb", 0},
    {"silent-node", test_silent_node, "abc", 0},
    {"history", test_history, "aaa abb", TEST_UNJOINED},
    {"abort", test_abort_by_id, "aa abc", TEST_UNJOINED},
    {0},
};

int main(int argc, char **argv)
{
    return tests_main(tests, argc, argv);
}
