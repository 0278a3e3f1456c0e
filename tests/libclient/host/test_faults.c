/* Ranks that disagree, stall, leave or die, and daemons that die. Nobody may hang or be misled. */
#include "tests/support/suite.h"
#include "tests/support/sweep.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>

#define SHORT_TIMEOUT_MS 150
/* Long enough for a rank that has made its call to fall asleep in it. */
#define DOZE_US (30 * 1000)

static const struct recipe small = {ALLREDUCE, COLL_FLOAT32, .count = 10};
static const struct recipe large = {ALLREDUCE, COLL_FLOAT32, .count = 500000};

static void check_sticky(struct team *team, coll_status status, const char *word)
{
    CHECK_FAILS(coll_comm_error(team->comm), status, word);
    CHECK_FAILS(trial_attempt(team, &small), status, word);
}

struct disagreement {
    struct recipe first, others;
    const char *words[2];
};

#define FLOATS(operation, n) operation, COLL_FLOAT32, .count = (n)

static const struct disagreement disagreements[] = {
    {{FLOATS(ALLREDUCE, 256000)}, {FLOATS(ALLREDUCE, 512000)}, {"256000", "512000"}},
    {{FLOATS(ALLREDUCE, 17)}, {FLOATS(ALLREDUCE, 512000)}, {"17 ", "512000"}},
    {{FLOATS(ALLREDUCE, 0)}, {FLOATS(ALLREDUCE, 19)}, {" 0 ", "19"}},
    {{FLOATS(ALLREDUCE, 99)}, {ALLREDUCE, COLL_BFLOAT16, .count = 99}, {"float32", "bfloat16"}},
    {{FLOATS(ALLREDUCE, 99)}, {FLOATS(ALLREDUCE, 99), .op = COLL_MAX}, {"sum", "max"}},
    {{FLOATS(ALLGATHER, 99)}, {FLOATS(ALLTOALL, 99)}, {"allgather", "alltoall"}},
    {{FLOATS(BARRIER, 0)}, {FLOATS(ALLREDUCE, 99000)}, {"barrier", "allreduce"}},
    {{FLOATS(BROADCAST, 98)}, {FLOATS(BROADCAST, 99)}, {"98", "99"}},
    {{FLOATS(BROADCAST, 9)}, {FLOATS(BROADCAST, 9), .root = 1}, {"root 0", "root 1"}},
    {{FLOATS(REDUCE, 98000)}, {FLOATS(REDUCE, 99000)}, {"98000", "99000"}},
    {{FLOATS(SHIFT, 98), .root = 1}, {FLOATS(SHIFT, 99), .root = 1}, {"98", "99"}},
};

static void test_mismatch(struct team *team)
{
    for (size_t i = 0; i < ARRAY_SIZE(disagreements); i++) {
        const struct disagreement *row = &disagreements[i];
        /* Transfers between other ranks match, and may succeed. */
        if (row->first.operation == SHIFT && team->size > 2)
            continue;
        CHECK_OK(team_join(team, (char[]){(char)('a' + i), '\0'}, NULL));
        struct recipe recipe = team->rank == 0 ? row->first : row->others;
        recipe_vary(&recipe, team, &host_palette);
        CHECK_FAILS(trial_attempt(team, &recipe), COLL_ERR_MISMATCH, row->words[0], row->words[1],
                    "rank 0");
        check_sticky(team, COLL_ERR_MISMATCH, row->words[1]);
        team_leave(team);
    }
}

static coll_status varying_call(struct team *team, enum operation operation)
{
    float send[MAX_TEAM * 8] = {0};
    float recv[MAX_TEAM * 8];
    size_t agreed[MAX_TEAM];
    size_t counts[MAX_TEAM];
    for (int rank = 0; rank < MAX_TEAM; rank++)
        agreed[rank] = counts[rank] = rank == 0 ? 8 : 5;
    counts[1] -= team->rank == 0;
    check_case("%s, where rank 0 has another count for rank 1", operations[operation].name);
    coll_comm *comm = team->comm;
    size_t own = agreed[team->rank];
    if (operation == ALLGATHERV)
        return coll_allgatherv(comm, send, recv, counts, NULL, COLL_FLOAT32, NULL);
    if (operation == GATHERV)
        return coll_gatherv(comm, send, own, recv, counts, NULL, COLL_FLOAT32, 0, NULL);
    if (operation == SCATTERV)
        return coll_scatterv(comm, send, counts, NULL, recv, own, COLL_FLOAT32, 0, NULL);
    for (int rank = 0; rank < MAX_TEAM; rank++)
        agreed[rank] = own;
    return coll_alltoallv(comm, send, counts, NULL, recv, agreed, NULL, COLL_FLOAT32, NULL);
}

static void test_mismatched_arrays(struct team *team)
{
    static const enum operation choices[] = {ALLGATHERV, GATHERV, SCATTERV, ALLTOALLV};
    for (size_t i = 0; i < ARRAY_SIZE(choices); i++) {
        CHECK_OK(team_join(team, operations[choices[i]].name, NULL));
        CHECK_FAILS(varying_call(team, choices[i]), COLL_ERR_MISMATCH, operations[choices[i]].name);
        team_leave(team);
    }
}

/* Rank 1's next call looks just like the one that it missed. */
static void test_refused_on_one_rank(struct team *team)
{
    float value = 1;
    if (team->rank == 1)
        CHECK_FAILS(coll_allreduce(team->comm, NULL, &value, 10, COLL_FLOAT32, COLL_SUM, NULL),
                    COLL_ERR_INVALID, "send");
    CHECK_FAILS(trial_attempt(team, &small), COLL_ERR_MISMATCH, "rank 1", "refused");
}

static void test_skipped_call(struct team *team)
{
    for (int turn = 0; turn < 2; turn++) {
        CHECK_OK(team_join(team, turn ? "request" : "blocking", NULL));
        trial_run(team, &small);
        struct recipe recipe = turn ? large : small;
        recipe.mode = turn ? &mode_request : &mode_blocking;
        struct trial trial;
        trial_prepare(&trial, team, &recipe);
        trial.timeout_ms = SHORT_TIMEOUT_MS;
        team_meet(team);
        if (team->rank != 1) {
            coll_status status = trial_start(&trial);
            CHECK_FAILS(status ? status : trial_wait(&trial), COLL_ERR_TIMEOUT, "rank 1");
        }
        trial_release(&trial);
        CHECK_EVENTUALLY(coll_comm_error(team->comm));
        check_sticky(team, COLL_ERR_TIMEOUT, "rank 1");
        team_leave(team);
    }
}

static void test_unmatched_send(struct team *team)
{
    coll_call call = {.size = sizeof call, .timeout_ms = SHORT_TIMEOUT_MS};
    if (team->rank == 0)
        CHECK_FAILS(coll_send(team->comm, "x", 1, COLL_UINT8, 1, &call), COLL_ERR_TIMEOUT,
                    "rank 1");
    team_meet(team);
}

static void test_join_times_out(struct team *team)
{
    setenv("COLL_TIMEOUT_MS", "400", 1);
    team_meet(team);
    if (team->rank != 1)
        CHECK_FAILS(team_join(team, "incomplete", NULL), COLL_ERR_TIMEOUT, "rank 1");
    team_meet(team);
    CHECK_OK(team_join(team, "incomplete", &(coll_comm_options){.timeout_ms = 15000}));
    trial_run(team, &small);
}

static void *die_soon(void *team)
{
    usleep(DOZE_US);
    team_die(team);
}

/* Rank 1 dies at whatever point of a call it has reached. */
static void test_killed_rank(struct team *team)
{
    pthread_t thread;
    struct recipe recipe = recipe_random(team, &host_palette, ALLREDUCE, 2 * MIB);
    struct trial trial;
    trial_prepare(&trial, team, &recipe);
    team_meet(team);
    if (team->rank == 1)
        CHECK(pthread_create(&thread, NULL, die_soon, team) == 0);
    coll_status status = COLL_OK;
    while (!status)
        status = (status = trial_start(&trial)) ? status : trial_wait(&trial);
    CHECK_FAILS(status, COLL_ERR_PEER_LOST, "rank 1");
    trial_release(&trial);
    team_meet(team);
    coll_comm_abort(team->comm);
    check_sticky(team, COLL_ERR_PEER_LOST, "rank 1");
}

static void test_rank_exits_early(struct team *team)
{
    team_meet(team);
    if (team->rank == 1) {
        usleep(DOZE_US);
        team_exit(team);
    }
    CHECK_FAILS(trial_attempt(team, &small), COLL_ERR_PEER_LOST, "rank 1");
}

static void test_rank_leaves_early(struct team *team)
{
    for (int turn = 0; turn < 2; turn++) {
        CHECK_OK(team_join(team, turn ? "during" : "before", NULL));
        team_meet(team);
        usleep((team->rank == 1) == turn ? DOZE_US : 0);
        if (team->rank != 1)
            CHECK_FAILS(trial_attempt(team, &large), COLL_ERR_PEER_LOST, "rank 1");
        team_leave(team);
        team_meet(team);
    }
}

static void *abort_soon(void *comm)
{
    usleep(DOZE_US);
    CHECK_OK(coll_comm_abort(comm));
    return NULL;
}

/* All but rank 1 wait, and a second thread of rank 0 aborts. */
static void test_abort(struct team *team)
{
    pthread_t thread;
    struct team bystander = team_another(team, "bystander", NULL);
    bool aborts = team->rank == 0;
    if (aborts)
        CHECK(pthread_create(&thread, NULL, abort_soon, team->comm) == 0);
    if (team->rank != 1)
        CHECK_FAILS(trial_attempt(team, &large), COLL_ERR_ABORTED, "rank 0");
    if (aborts)
        CHECK(pthread_join(thread, NULL) == 0);
    CHECK_EVENTUALLY(coll_comm_error(team->comm));
    check_sticky(team, COLL_ERR_ABORTED, "rank 0");
    trial_run(&bystander, &large);
    team_leave(&bystander);
}

/* The peer is the one to wake the daemon, and only once abort has returned. */
static void test_abort_waits_for_nobody(struct team *team)
{
    team_meet(team);
    if (team->rank == 0) {
        CHECK(kill(team_daemon(team)->pid, SIGSTOP) == 0);
        CHECK_OK(coll_comm_abort(team->comm));
    }
    team_meet(team);
    if (team->rank == 1)
        CHECK(kill(team_daemon(team)->pid, SIGCONT) == 0);
    CHECK_FAILS(trial_attempt(team, &small), COLL_ERR_ABORTED, "abort");
}

/* Rank 1's mappings, or descriptors, run out. The others learn of it by their first call. */
static void starved_join(struct team *team, int resource, const char *label)
{
    struct rlimit usual;
    CHECK(getrlimit(resource, &usual) == 0);
    if (team->rank == 1)
        CHECK(setrlimit(resource, &(struct rlimit){0, usual.rlim_max}) == 0);
    coll_status status = team_join(team, label, NULL);
    CHECK(setrlimit(resource, &usual) == 0);
    if (team->rank == 1) {
        CHECK_FAILS(status, COLL_ERR_NO_MEMORY, "memory|descriptor|files");
    } else {
        status = status ? status : coll_barrier(team->comm, NULL);
        CHECK_FAILS(status, status == COLL_ERR_NO_MEMORY ? status : COLL_ERR_PEER_LOST, "rank 1");
    }
    team_meet(team);
    team_leave(team);
}

static void test_starved_while_joining(struct team *team)
{
#ifndef COLLD_SANITIZED /* The sanitizers' own allocators end the process when mmap() fails. */
    starved_join(team, RLIMIT_AS, "memory");
#endif
    starved_join(team, RLIMIT_NOFILE, "descriptors");
    CHECK_OK(team_join(team, "fed", NULL));
    trial_run(team, &small);
}

/* The last rank ends its daemon while the others wait for it, odd ones with a request. */
static void daemon_loss_check(struct team *team, int signal_number)
{
    int last = team->size - 1;
    struct recipe recipe = large;
    recipe.mode = team->rank % 2 ? &mode_request_polled : &mode_blocking;
    team_meet(team);
    if (team->rank == last) {
        usleep(DOZE_US);
        team_kill_daemon(team, signal_number);
        CHECK_EVENTUALLY(coll_comm_error(team->comm));
    }
    bool local = team->nodes[team->rank] == team->nodes[last];
    coll_status expected = local ? COLL_ERR_DAEMON : COLL_ERR_PEER_LOST;
    CHECK_FAILS(trial_attempt(team, &recipe), expected, local ? "colld" : "rank");
    check_sticky(team, expected, local ? "colld" : "rank");
    void *memory = NULL;
    if (local && signal_number == SIGKILL)
        CHECK_FAILS(coll_mem_alloc(team->client, 1, COLL_HOST, &memory), COLL_ERR_DAEMON, "colld");
    team_meet(team);
}

static void test_daemon_killed(struct team *team)
{
    daemon_loss_check(team, SIGKILL);
}

static void test_daemon_stopped(struct team *team)
{
    daemon_loss_check(team, SIGTERM);
}

static void connect_impatiently(struct team *team)
{
    setenv("COLL_DAEMON_TIMEOUT_MS", "600", 1);
    coll_disconnect(team->client);
    team_connect(team, team->rank);
}

/* Rank 0 freezes the daemon while the others wait: in a call, behind a request, and in a join. */
static void test_daemon_frozen(struct team *team)
{
    connect_impatiently(team);
    CHECK_OK(team_join(team, "frozen", NULL));
    struct recipe recipe = large;
    recipe.mode = team->rank == 1 ? &mode_blocking : &mode_request_polled;
    coll_comm *other;
    team_meet(team);
    if (team->rank == 0) {
        coll_client *late;
        usleep(DOZE_US);
        CHECK(kill(team_daemon(team)->pid, SIGSTOP) == 0);
        CHECK_FAILS(coll_connect(team_daemon(team)->socket, &late), COLL_ERR_DAEMON,
                    "stopped answering");
    } else if (team->rank == 3) {
        CHECK_FAILS(coll_comm_join(team->client, "alone", 0, 2, NULL, &other), COLL_ERR_DAEMON,
                    "stopped answering");
    } else {
        CHECK_FAILS(trial_attempt(team, &recipe), COLL_ERR_DAEMON, "stopped answering");
    }
    team_meet(team);
    if (team->rank == 0)
        CHECK(kill(team_daemon(team)->pid, SIGCONT) == 0);
    team_leave(team);
    team_meet(team);
    unsetenv("COLL_DAEMON_TIMEOUT_MS");
    coll_disconnect(team->client);
    team_connect(team, team->rank);
    CHECK_OK(team_join(team, "thawed", NULL));
    trial_run(team, &large);
}

/* Neither a long wait nor a pause of the client itself is the daemon's fault. */
static void test_patient_client(struct team *team)
{
    connect_impatiently(team);
    CHECK_OK(team_join(team, "patient", NULL));
    if (team->rank == 1) {
        usleep(400 * 1000);
        CHECK(kill(world->ranks[0].pid, SIGSTOP) == 0);
        usleep(700 * 1000);
        CHECK(kill(world->ranks[0].pid, SIGCONT) == 0);
        usleep(400 * 1000);
    }
    trial_run(team, &small);
}

static bool process_is_stopped(pid_t pid)
{
    char line[512];
    snprintf(line, sizeof line, "/proc/%d/stat", pid);
    FILE *file = fopen(line, "re");
    CHECK(file && fgets(line, sizeof line, file));
    fclose(file);
    return strstr(line, ") T ");
}

static void test_stopped_rank_times_out(struct team *team)
{
    coll_call call = {.size = sizeof call, .timeout_ms = SHORT_TIMEOUT_MS};
    char byte;
    CHECK_OK(coll_barrier(team->comm, NULL));
    team_meet(team);
    if (team->rank == 1)
        raise(SIGSTOP);
    if (team->rank != 0)
        return;
    CHECK_EVENTUALLY(process_is_stopped(world->ranks[1].pid));
    coll_status status = coll_recv(team->comm, &byte, 1, COLL_UINT8, 1, &call);
    CHECK(kill(world->ranks[1].pid, SIGCONT) == 0);
    CHECK_FAILS(status, COLL_ERR_TIMEOUT, "rank 1 never arrived", "is stopped", "barrier #1");
}

static void test_pending_transfers_fail(struct team *team)
{
    char byte = 0;
    CHECK_EVENTUALLY(world->ranks[1].pid);
    pid_t victim = world->ranks[1].pid;
    team_meet(team);
    if (team->rank == 1) {
        usleep(DOZE_US);
        team_die(team);
    }
    /* Rank 3 waits for a rank that lives. */
    coll_status status = team->rank == 0
                             ? coll_send(team->comm, &byte, 1, COLL_UINT8, 1, NULL)
                             : coll_recv(team->comm, &byte, 1, COLL_UINT8, team->rank - 1, NULL);
    char pid[32];
    snprintf(pid, sizeof pid, "pid %d", victim);
    CHECK_FAILS(status, COLL_ERR_PEER_LOST, "rank 1 (node ", pid);
    team_meet(team);
}

/* The last rank takes the first half of a split, or none of a grow, and dies. */
static void test_parent_fails_meanwhile(struct team *team)
{
    char name[TEAM_NAME_SIZE];
    coll_comm *child;
    struct team second = team_another(team, "second", NULL);
    if (team->rank == team->size - 1) {
        int32_t choices[MAX_TEAM][2];
        CHECK_OK(coll_allgather(team->comm, (int32_t[]){0, 0}, choices, 2, COLL_INT32, NULL));
        usleep(DOZE_US);
        team_die(team);
    }
    CHECK_FAILS(coll_comm_split(team->comm, 0, 0, NULL, &child), COLL_ERR_PEER_LOST, "rank 2");
    CHECK_FAILS(coll_comm_grow(second.comm, team_name(name, "more"), 1, NULL, &child),
                COLL_ERR_PEER_LOST, "rank 2");
    team_meet(team);
}

static void test_forked_child(struct team *team)
{
    struct trial trial;
    struct recipe recipe = large;
    recipe.mode = &mode_request;
    trial_prepare(&trial, team, &recipe);
    CHECK_OK(trial_start(&trial));
    pid_t child = process_fork();
    if (!child) {
        CHECK_FAILS(coll_barrier(team->comm, NULL), COLL_ERR_INVALID, "fork");
        coll_comm_leave(team->comm);
        coll_disconnect(team->client);
        _exit(EXIT_SUCCESS);
    }
    int status = process_wait(child, 10 * SECOND);
    CHECK_THAT(status == 0, "the child %s", process_fate(status));
    trial_finish(&trial);
    trial_run(team, &large);
}

/* The child keeps its parent's socket open until the survivor has had its error. */
static void test_child_outlives_rank(struct team *team)
{
    team_meet(team);
    if (team->rank == 1 && _Fork() != 0)
        team_die(team);
    if (team->rank == 1) {
        uint64_t deadline = clock_now() + 20 * SECOND;
        while (atomic_load(&world->ranks[0].meetings) == 1 && clock_now() < deadline)
            usleep(1000);
        _exit(EXIT_SUCCESS);
    }
    CHECK_FAILS(trial_attempt(team, &small), COLL_ERR_PEER_LOST, "rank 1");
    team_meet(team);
}

static const struct test tests[] = {
    {"mismatch", test_mismatch, "aa aaa AA aAa ab aabb abc", TEST_UNJOINED},
    {"mismatched-arrays", test_mismatched_arrays, "aaa AAA aab abc", TEST_UNJOINED},
    {"refused-on-one-rank", test_refused_on_one_rank, "aaa AAA aba aab", 0},
    {"skipped-call", test_skipped_call, "aaa AAA aba aab", TEST_UNJOINED},
    {"unmatched-send", test_unmatched_send, "aa AA ab", 0},
    {"join-times-out", test_join_times_out, "aaa aab", TEST_UNJOINED},
    {"killed-rank", test_killed_rank, "aa aaaa AAA ab aab abcb", 0},
    {"rank-exits-early", test_rank_exits_early, "aaa AA aba", 0},
    {"rank-leaves-early", test_rank_leaves_early, "aaa AA aba aab", TEST_UNJOINED},
    {"abort", test_abort, "aaa AAA abb", 0},
    {"abort-waits-for-nobody", test_abort_waits_for_nobody, "aa AA", 0},
    {"starved-while-joining", test_starved_while_joining, "aaa aba", TEST_UNJOINED},
    {"forked-child", test_forked_child, "aa AA", 0},
    {"child-outlives-rank", test_child_outlives_rank, "aa ab", 0},
    {"daemon-killed", test_daemon_killed, "aabb bbaa aaa AAA", 0},
    {"daemon-stopped", test_daemon_stopped, "aaa aab", 0},
    {"daemon-frozen", test_daemon_frozen, "aaaa AAAA", TEST_UNJOINED},
    {"patient-client", test_patient_client, "aa", TEST_UNJOINED},
    {"stopped-rank-times-out", test_stopped_rank_times_out, "aa ab", 0},
    {"pending-transfers-fail", test_pending_transfers_fail, "aaaa AAAA abca", 0},
    {"parent-fails-meanwhile", test_parent_fails_meanwhile, "aaa abc", 0},
    {0},
};

int main(int argc, char **argv)
{
    return tests_main(tests, argc, argv);
}
