/* `colld-ctl doctor`, `history` and `abort` on real jobs. The last rank is the operator. */
#include "tests/support/ctl.h"
#include "tests/support/suite.h"
#include "tests/support/sweep.h"

#include <pthread.h>
#include <signal.h>
#include <string.h>

static const struct recipe small = {ALLREDUCE, COLL_FLOAT32, .count = 10};

static bool is_operator(const struct test_rank *self)
{
    return self->rank == self->size - 1;
}

static const char *short_name(char name[COMM_NAME_SIZE], const char *label)
{
    comm_name_for(name, label);
    name[strcspn(name, "@")] = '\0';
    return name;
}

static void abort_by_label(const struct test_rank *self, const char *label)
{
    char name[COMM_NAME_SIZE];
    ctl_expect(rank_daemon(self), LIST("abort", short_name(name, label)), LIST("Aborted"));
}

static void test_absent_rank(struct test_rank *self)
{
    CHECK_OK(rank_join(self, "late", NULL));
    trial_run(self, &small);
    if (is_operator(self)) {
        const char *const *words = LIST("ranks 0-1 wait in allreduce #2", "for rank 2",
                                        "is busy or blocked elsewhere", "was allreduce #1");
        ctl_expect(&world->daemons[0], DOCTOR, words);
        ctl_expect(rank_daemon(self), LIST("doctor", "--watch=100ms", "--json"), words);
    }
    trial_run(self, &small);
    if (is_operator(self))
        ctl_expect(rank_daemon(self), DOCTOR, LIST("idle", "Nothing is stuck"));
    rank_meet(self);
}

static void test_stopped_rank(struct test_rank *self)
{
    rank_meet(self);
    if (self->rank == 1)
        raise(SIGSTOP);
    if (is_operator(self)) {
        char remedy[32];
        snprintf(remedy, sizeof remedy, "kill -CONT %d", world->ranks[1].pid);
        ctl_expect(rank_daemon(self), DOCTOR, LIST("rank 0 waits", "is stopped", remedy));
        CHECK(kill(world->ranks[1].pid, SIGCONT) == 0);
    }
    trial_run(self, &small);
}

/* Rank r waits on a communicator that it shares with rank r + 1, round the ring of all but one. */
static void test_cycle(struct test_rank *self)
{
    int ring = self->size - 1;
    coll_comm *own = NULL;
    for (int pair = 0; pair < ring && !is_operator(self); pair++) {
        char name[COMM_NAME_SIZE];
        coll_comm *comm;
        if (self->rank != pair && self->rank != (pair + 1) % ring)
            continue;
        CHECK_OK(coll_comm_join(self->client,
                                comm_name_for(name, (char[]){(char)('p' + pair), '\0'}),
                                self->rank != pair, 2, NULL, &comm));
        own = self->rank == pair ? comm : own;
    }
    if (is_operator(self)) {
        ctl_expect(rank_daemon(self), DOCTOR,
                   LIST("deadlock", "between communicators", "on \"p-", "on \"q-"));
        abort_by_label(self, "p");
    } else {
        CHECK_FAILS(coll_barrier(own, NULL), self->rank ? COLL_ERR_PEER_LOST : COLL_ERR_ABORTED,
                    self->rank ? "has left" : "colld-ctl");
    }
}

static void reduce_until_found(struct test_rank *self)
{
    for (int32_t done = 0; !done;) {
        if (self->rank == 1)
            usleep(20 * 1000);
        done = atomic_load(&world->ranks[self->size - 1].meetings) > 0;
        CHECK_OK(coll_allreduce(self->comm, &done, &done, 1, COLL_INT32, COLL_MAX, NULL));
    }
}

static void *straggler_find(void *self)
{
    ctl_expect(rank_daemon(self), LIST("doctor", "--watch", "300ms"),
               LIST("moving", "  rank 1 of", "is always last"));
    atomic_store(&world->ranks[((struct test_rank *)self)->rank].meetings, 1);
    return NULL;
}

static void test_always_last(struct test_rank *self)
{
    pthread_t thread;
    bool operates = is_operator(self);
    if (operates)
        CHECK(pthread_create(&thread, NULL, straggler_find, self) == 0);
    reduce_until_found(self);
    if (operates)
        CHECK(pthread_join(thread, NULL) == 0);
}

static void test_incomplete_join(struct test_rank *self)
{
    if (!is_operator(self)) {
        CHECK_FAILS(rank_join(self, "never", NULL), COLL_ERR_ABORTED, "colld-ctl");
        return;
    }
    ctl_expect(rank_daemon(self), DOCTOR, LIST("the join of \"never-", "waits for rank 2 of 3"));
    abort_by_label(self, "never");
}

static void test_incomplete_shrink(struct test_rank *self)
{
    coll_comm *survivors;
    if (is_operator(self))
        ctl_expect(rank_daemon(self), DOCTOR, LIST("the shrink of \"all-", "for rank 2 of 3"));
    CHECK_OK(coll_comm_shrink(self->comm, NULL, &survivors));
}

static void test_silent_node(struct test_rank *self)
{
    rank_meet(self);
    if (is_operator(self)) {
        CHECK(kill(world->daemons[1].pid, SIGSTOP) == 0);
        int status = ctl_run(rank_daemon(self), DOCTOR);
        CHECK(kill(world->daemons[1].pid, SIGCONT) == 0);
        /* On a slow machine the heartbeat is the first to tell. */
        CHECK_THAT(!status && (ctl_said(LIST("with rank 1 of", "does not answer")) ||
                               ctl_said(LIST("with rank 1", "has stopped answering"))),
                   "colld-ctl said:\n%s", ctl_output);
    }
    rank_meet(self);
}

static void test_history(struct test_rank *self)
{
    char name[COMM_NAME_SIZE];
    short_name(name, "doomed");
    CHECK_OK(rank_join(self, "doomed", NULL));
    for (int i = 0; i < 70; i++)
        CHECK_OK(coll_barrier(self->comm, NULL));
    trial_run(self, &(struct recipe){BROADCAST, COLL_INT16, .count = 4321, .root = 1});
    rank_meet(self);
    if (is_operator(self)) {
        ctl_expect(rank_daemon(self), LIST("history", name, "--calls", "64"),
                   LIST("running", "rank 0 (", "rank 1 (", "barrier #8 ", "broadcast #71", "4321"));
        CHECK(!strstr(ctl_output, "barrier #7 "));
    }
    rank_meet(self);
    if (self->rank == 0)
        rank_die(self);
    CHECK_FAILS(trial_attempt(self, &small), COLL_ERR_PEER_LOST, "rank 0");
    rank_leave(self);
    if (!is_operator(self))
        return;
    /* Jobs that end well do not push it out, and only the last few of them are kept. */
    for (int i = 0; i < 20; i++) {
        coll_comm *comm;
        CHECK_OK(coll_comm_join(self->client, i ? "brief" : "first", 0, 1, NULL, &comm));
        CHECK_OK(coll_comm_leave(comm));
    }
    ctl_expect(&world->daemons[0], LIST("history", name), LIST(" ago", ", died", "broadcast #71"));
    ctl_expect(rank_daemon(self), LIST("history", name, "--json"), LIST("\"failed\"", "killed"));
    ctl_expect(rank_daemon(self), LIST("history", "first"), LIST("No communicators"));
}

static void test_abort_by_id(struct test_rank *self)
{
    CHECK_OK(rank_join(self, "twin", NULL));
    struct test_rank second = rank_join_another(self, "twin", NULL);
    if (is_operator(self)) {
        char name[COMM_NAME_SIZE], id[17];
        CHECK(ctl_run(rank_daemon(self), LIST("abort", "")) == 1);
        CHECK(ctl_run(rank_daemon(self), LIST("abort", "nobody")) == 1);
        CHECK(ctl_run(rank_daemon(self), LIST("doctor", "--watch", "301s")) == 2);
        CHECK(ctl_run(rank_daemon(self), LIST("history", "--calls", "65")) == 2);
        CHECK(ctl_run(rank_daemon(self), LIST("abort", short_name(name, "twin"))) == 1);
        const char *ids = strstr(ctl_output, "give an id: ");
        CHECK_THAT(ids && sscanf(ids, "give an id: %16s", id) == 1, "it said %s", ctl_output);
        ctl_expect(rank_daemon(self), LIST("abort", id, "--json"), LIST(id));
        ctl_expect(rank_daemon(self), LIST("abort", id), LIST("already failed"));
    }
    CHECK_FAILS(trial_attempt(self, &small), COLL_ERR_ABORTED, "colld-ctl");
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
