#include "tests/support/job.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>

static volatile sig_atomic_t interrupted;

static void on_interrupt(UNUSED int signal_number)
{
    interrupted = true;
}

void job_catch_interrupts(void)
{
    signal(SIGINT, on_interrupt);
    signal(SIGTERM, on_interrupt);
}

bool job_interrupted(void)
{
    return interrupted;
}

static void rank_run_test(const struct suite *suite, int rank)
{
    struct test_rank self;
    check_case("preparing");
    if (suite->prepare && !(world->test->flags & TEST_UNPREPARED))
        suite->prepare(rank);
    rank_connect(&self, rank);
    if (!(world->test->flags & TEST_UNJOINED))
        CHECK_OK(rank_join(&self, "all", NULL));
    check_case("%s", world->test->name);
    world->test->run(&self);
    check_case("leaving");
    rank_leave(&self);
    coll_disconnect(self.client);
}

static _Noreturn void rank_serve(const struct suite *suite, int rank)
{
    struct world_rank *shared = &world->ranks[rank];
    check_bind(rank, shared->case_text);
    for (;;) {
        if (sem_wait(&shared->go))
            continue;
        if (!world->test)
            exit(EXIT_SUCCESS);
        rank_run_test(suite, rank);
        atomic_store(&shared->done, true);
    }
}

static void job_start(const struct suite *suite, int size)
{
    for (int rank = 0; rank < size; rank++) {
        atomic_store(&world->ranks[rank].done, false);
        atomic_store(&world->ranks[rank].departs, false);
        atomic_store(&world->ranks[rank].meetings, 0);
    }
    for (int rank = 0; rank < size; rank++) {
        struct world_rank *member = &world->ranks[rank];
        if (!member->pid) {
            sem_init(&member->go, 1, 0);
            pid_t pid = process_fork();
            if (!pid)
                rank_serve(suite, rank);
            member->pid = pid;
        }
    }
    for (int rank = 0; rank < size; rank++)
        sem_post(&world->ranks[rank].go);
}

/* Reaps the rank if it has ended, and judges how. */
static enum outcome rank_poll(int rank)
{
    struct world_rank *member = &world->ranks[rank];
    int status = member->pid ? process_wait(member->pid, 0) : PROCESS_RUNNING;
    if (status == PROCESS_RUNNING)
        return OUTCOME_PASSED;
    member->pid = 0;
    atomic_store(&member->meetings, GONE);
    atomic_store(&member->done, true);
    if (atomic_load(&member->departs) && (!status || WTERMSIG(status) == SIGKILL))
        return OUTCOME_PASSED;
    if (WIFEXITED(status) && WEXITSTATUS(status) == EXIT_SKIPPED) {
        printf("skipped: %s\n", member->case_text);
        return OUTCOME_SKIPPED;
    }
    printf("  rank %d %s\n", rank, process_fate(status));
    return OUTCOME_FAILED;
}

static bool daemons_restart(void)
{
    for (int node = 0; node < MAX_NODES; node++) {
        if (!world->daemon_restarts[node])
            continue;
        process_kill(world->daemons[node].pid);
        if (!daemon_restart(&world->daemons[node], world->folder, (char)('a' + node)))
            return false;
        world->daemon_signals[node] = 0;
        world->daemon_restarts[node] = false;
    }
    return true;
}

static enum outcome job_wait(int size, uint64_t timeout)
{
    for (uint64_t deadline = clock_now() + timeout; clock_now() < deadline && !interrupted;) {
        int done = 0;
        usleep(2000);
        if (!daemons_restart())
            return OUTCOME_FAILED;
        for (int rank = 0; rank < size; rank++) {
            enum outcome outcome = rank_poll(rank);
            if (outcome != OUTCOME_PASSED)
                return outcome;
            done += atomic_load(&world->ranks[rank].done);
        }
        if (done == size)
            return OUTCOME_PASSED;
    }
    printf("  %s\n", interrupted ? "interrupted" : "timed out");
    return OUTCOME_FAILED;
}

/* Stops all before it kills any, so that none reports the loss of another. */
static void job_kill(void)
{
    for (int rank = 0; rank < MAX_PROCESSES; rank++)
        if (world->ranks[rank].pid)
            kill(world->ranks[rank].pid, SIGSTOP);
    for (int rank = 0; rank < MAX_PROCESSES; rank++) {
        if (world->ranks[rank].pid)
            process_kill(world->ranks[rank].pid);
        world->ranks[rank].pid = 0;
    }
}

enum outcome job_run(const struct suite *suite, uint64_t timeout)
{
    int size = (int)strlen(world->layout);
    job_start(suite, size);
    enum outcome outcome = job_wait(size, timeout);
    if (outcome != OUTCOME_PASSED)
        job_kill();
    for (int rank = 0; outcome == OUTCOME_FAILED && rank < size; rank++)
        printf("  rank %d was at: %s\n", rank, world->ranks[rank].case_text);
    return outcome;
}

bool job_dismiss(void)
{
    bool clean = true;
    world->test = NULL;
    for (int rank = 0; rank < MAX_PROCESSES; rank++)
        if (world->ranks[rank].pid)
            sem_post(&world->ranks[rank].go);
    for (int rank = 0; rank < MAX_PROCESSES; rank++) {
        struct world_rank *member = &world->ranks[rank];
        int status = member->pid ? process_wait(member->pid, 20 * SECOND) : 0;
        if (status)
            printf("  after its tests, rank %d %s\n", rank, process_fate(status));
        if (status != PROCESS_RUNNING)
            member->pid = 0;
        clean &= !status;
    }
    job_kill();
    return clean;
}
