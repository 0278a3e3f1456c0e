/* Creating, splitting, shrinking and ending communicators through NCCL's API. */
#include "tests/libclient/nccl/fixture.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

static void test_ranks_in_one_thread(struct test_rank *self)
{
    ncclComm_t comms[3], parts[3][2];
    int values[] = {1, 20, 300};
    fixture_connect(self);
    CHECK_NCCL(ncclCommInitAll(comms, 3, NULL));
    CHECK_NCCL(ncclGroupStart());
    for (int rank = 0; rank < 3; rank++) {
        CHECK_NCCL(ncclCommSplit(comms[rank], 0, -rank, &parts[rank][0], NULL));
        CHECK_NCCL(ncclCommSplit(comms[rank], rank, 0, &parts[rank][1], NULL));
    }
    CHECK_NCCL(ncclGroupEnd());
    CHECK_NCCL(ncclGroupStart());
    for (int rank = 0; rank < 3; rank++)
        CHECK_NCCL(ncclBcast(&values[rank], 1, ncclInt32, 0, parts[rank][0], NULL));
    CHECK_NCCL(ncclGroupEnd());
    for (int rank = 0; rank < 3; rank++) {
        CHECK(values[rank] == 300);
        fixture_check(parts[rank][1], 0, 1);
        CHECK_NCCL(ncclCommFinalize(comms[rank]));
        CHECK_NCCL(ncclCommDestroy(comms[rank]));
        CHECK_NCCL(ncclCommDestroy(parts[rank][0]));
        CHECK_NCCL(ncclCommDestroy(parts[rank][1]));
    }
}

static void test_non_blocking(struct test_rank *self)
{
    ncclComm_t comm, part;
    ncclUniqueId ids[] = {fixture_id(self), fixture_id(self)};
    if (self->rank)
        rank_meet(self);
    CHECK_GIVES(ncclCommInitRankScalable(&comm, self->size, self->rank, 2, ids, CONFIG(0)),
                ncclInProgress, "");
    if (!self->rank) {
        ncclResult_t state;
        CHECK(!ncclCommGetAsyncError(comm, &state) && state == ncclInProgress);
        CHECK_GIVES(ncclBcast(ids, 1, ncclInt8, 0, comm, NULL), ncclInvalidArgument, "not ready");
        rank_meet(self);
    }
    CHECK_NCCL(fixture_await(comm));
    CHECK_GIVES(ncclCommSplit(comm, self->rank ? 7 : NCCL_SPLIT_NOCOLOR, 0, &part, NULL),
                ncclInProgress, "");
    CHECK_NCCL(fixture_await(comm));
    CHECK(!part == !self->rank);
    if (part)
        fixture_check(part, self->rank - 1, self->size - 1);
    CHECK_NCCL(ncclCommDestroy(part));
    CHECK_GIVES(ncclCommFinalize(comm), ncclInProgress, "");
    CHECK_NCCL(fixture_await(comm));
    CHECK_GIVES(ncclBcast(ids, 1, ncclInt8, 0, comm, NULL), ncclInvalidUsage, "finalized");
    CHECK_NCCL(ncclCommDestroy(comm));
}

static void test_failed_joins(struct test_rank *self)
{
    ncclComm_t comm;
    ncclUniqueId id = {{0}};
    char missing[sizeof world->folder + 8] = "";
    snprintf(missing, sizeof missing, "%s/none", world->folder);
    setenv("COLLD_SOCKET", missing, 1);
    CHECK_GIVES(ncclGetUniqueId(&id), ncclSystemError, "colld-run");
    fixture_connect(self);
    CHECK_GIVES(ncclCommInitRank(&comm, 1, id, 0), ncclInvalidArgument, "id is not from");
    CHECK(!comm);
    CHECK_GIVES(ncclCommInitRank(&comm, 2, id, 2), ncclInvalidArgument, "no rank 2");
    CHECK_GIVES(ncclCommInitRankConfig(&comm, 1, id, 0, &(ncclConfig_t){0}), ncclInvalidArgument,
                "NCCL_CONFIG_INITIALIZER");
    CHECK_GIVES(ncclCommInitRankConfig(&comm, 1, id, 0, CONFIG_WITH(1, 0)), ncclInvalidArgument,
                "maxCTAs is 0");

    check_case("nobody else comes");
    setenv("COLL_TIMEOUT_MS", "100", 1);
    ncclConfig_t config = *CONFIG(0);
    config.commName = "experts";
    CHECK_GIVES(ncclCommInitRankConfig(&comm, 2, fixture_id(self), 0, &config), ncclInProgress, "");
    CHECK_GIVES(fixture_await(comm), ncclRemoteError, "\"experts\" timed out after 100 ms: rank 1");
    CHECK_NCCL(ncclCommAbort(comm));
}

static void test_abort_while_joining(struct test_rank *self)
{
    ncclComm_t comm;
    ncclUniqueId id = fixture_id(self);
    if (!self->rank) {
        CHECK_GIVES(ncclCommInitRankConfig(&comm, 2, id, 0, CONFIG(0)), ncclInProgress, "");
        CHECK_NCCL(ncclCommAbort(comm));
    }
    rank_meet(self);
    if (self->rank && !ncclCommInitRank(&comm, 2, id, 1)) {
        CHECK_GIVES(ncclBcast(&id, 1, ncclInt8, 0, comm, NULL), ncclRemoteError, "rank 0");
        CHECK_NCCL(ncclCommAbort(comm));
    }
    rank_meet(self);
}

static void *watchdog_run(void *comm)
{
    usleep(20000);
    CHECK_NCCL(ncclCommAbort(comm));
    return NULL;
}

/* Whichever comes first, the call must end and must not touch a freed communicator. */
static void test_abort_from_a_watchdog(struct test_rank *self)
{
    ncclComm_t comm = fixture_join(self);
    int value = 0;
    if (!self->rank) {
        pthread_t watchdog;
        CHECK(!pthread_create(&watchdog, NULL, watchdog_run, comm));
        CHECK(ncclAllReduce(&value, &value, 1, ncclInt32, ncclSum, comm, NULL) != ncclSuccess);
        pthread_join(watchdog, NULL);
        return;
    }
    CHECK_GIVES(ncclRecv(&value, 1, ncclInt32, 0, comm, NULL), ncclRemoteError, "rank 0");
    CHECK_GIVES(fixture_await(comm), ncclRemoteError, "rank 0");
    CHECK_NCCL(ncclCommAbort(comm));
}

static void test_shrink_after_a_death(struct test_rank *self)
{
    ncclComm_t comm = fixture_join(self), survivors;
    int dead = 1, value = 0;
    rank_meet(self);
    if (self->rank == dead)
        rank_die(self);
    CHECK_GIVES(ncclAllReduce(&value, &value, 1, ncclInt32, ncclSum, comm, NULL), ncclRemoteError,
                "rank 1");
    CHECK_GIVES(fixture_await(comm), ncclRemoteError, "rank 1");
    CHECK_NCCL(ncclCommShrink(comm, &dead, 1, &survivors, NULL, NCCL_SHRINK_ABORT));
    CHECK_NCCL(ncclCommDestroy(comm));
    fixture_check(survivors, self->rank / 2, 2);
    CHECK_NCCL(ncclCommDestroy(survivors));
}

static void test_shrink_and_revoke(struct test_rank *self)
{
    ncclComm_t comm = fixture_join(self), survivors = NULL, part;
    if (self->rank) {
        CHECK_NCCL(ncclCommShrink(comm, &(int){0}, 1, &survivors, NULL, 0));
        fixture_check(survivors, self->rank - 1, 2);
    }
    rank_meet(self);
    CHECK_NCCL(ncclCommDestroy(comm));
    if (!survivors)
        return;
    CHECK_NCCL(ncclCommRevoke(survivors, 0));
    CHECK_NCCL(fixture_await(survivors));
    CHECK_GIVES(ncclBcast(&part, 1, ncclInt8, 0, survivors, NULL), ncclInvalidUsage, "revoked");
    CHECK_GIVES(ncclCommFinalize(survivors), ncclInvalidArgument, "revoked");
    CHECK_NCCL(ncclCommSplit(survivors, 0, -self->rank, &part, NULL));
    fixture_check(part, 2 - self->rank, 2);
    CHECK_NCCL(ncclCommDestroy(part));
    CHECK_NCCL(ncclCommDestroy(survivors));
}

static void test_one_half_goes_on(struct test_rank *self)
{
    ncclComm_t comm = fixture_join(self), half;
    rank_meet(self);
    if (self->rank >= 2)
        CHECK_GIVES(ncclCommShrink(comm, (int[]){0, 1}, 2, &half, NULL, NCCL_SHRINK_ABORT),
                    ncclRemoteError, "may have gone on");
    rank_meet(self);
    if (self->rank < 2) {
        CHECK_NCCL(ncclCommShrink(comm, (int[]){2, 3}, 2, &half, NULL, NCCL_SHRINK_ABORT));
        fixture_check(half, self->rank, 2);
        CHECK_NCCL(ncclCommDestroy(half));
    }
    rank_meet(self);
    CHECK_NCCL(ncclCommDestroy(comm));
}

static void last_rank_goes_on(ncclComm_t comm, int flags)
{
    ncclComm_t alone;
    CHECK_NCCL(ncclCommShrink(comm, (int[]){0, 1}, 2, &alone, NULL, flags));
    fixture_check(alone, 0, 1);
    CHECK_NCCL(ncclCommDestroy(alone));
}

static void test_shrink_to_a_minority(struct test_rank *self)
{
    check_case("planned");
    ncclComm_t comm = fixture_join(self);
    if (self->rank == 2)
        last_rank_goes_on(comm, 0);
    rank_meet(self);

    check_case("the others end only once the shrink has begun");
    if (self->rank == 2)
        last_rank_goes_on(comm, NCCL_SHRINK_ABORT);
    else
        CHECK_EVENTUALLY(fixture_await(comm) == ncclRemoteError);
    if (self->rank == 1)
        rank_die(self);
    CHECK_NCCL(ncclCommAbort(comm));
}

/* To the last rank, the others may be alive behind a broken link. */
static void test_planned_shrink_is_cut_off(struct test_rank *self)
{
    setenv("COLL_TIMEOUT_MS", "1500", 1); /* shortens the waits for a restart of the daemon */
    ncclComm_t comm = fixture_join(self), alone;
    rank_meet(self);
    if (!self->rank)
        rank_kill_daemon(self, SIGSTOP);
    rank_meet(self);
    if (self->rank == 2) {
        CHECK_GIVES(ncclCommShrink(comm, (int[]){0, 1}, 2, &alone, NULL, 0), ncclRemoteError,
                    "may have gone on");
    } else if (!self->rank) {
        usleep(300 * 1000);
        rank_kill_daemon(self, SIGKILL);
    }
    rank_meet(self);
    CHECK_NCCL(ncclCommAbort(comm));
}

static void test_refused_splits(struct test_rank *self)
{
    for (int bad_config = 0; bad_config < 2; bad_config++) {
        ncclComm_t comm = fixture_join(self), part;
        if (!self->rank)
            CHECK_GIVES(ncclCommSplit(comm, 0, 0, bad_config ? &part : NULL, &(ncclConfig_t){0}),
                        ncclInvalidArgument, bad_config ? "NCCL_CONFIG_INITIALIZER" : "newcomm");
        CHECK_GIVES(ncclCommSplit(comm, 0, 0, &part, NULL), ncclInvalidUsage, "rank 0");
        CHECK_NCCL(ncclCommDestroy(comm));
    }
}

static void test_idle_process_lets_go(struct test_rank *self)
{
    ncclComm_t comm, part;
    ncclUniqueId id;
    void *memory;
    fixture_connect(self);
    CHECK_NCCL(ncclGetUniqueId(&id));
    CHECK_GIVES(ncclCommInitRank(&comm, 1, (ncclUniqueId){{0}}, 0), ncclInvalidArgument, "id is");
    CHECK_GIVES(ncclMemAlloc(&memory, SIZE_MAX), ncclSystemError, "cannot allocate");
    CHECK_EVENTUALLY(!fixture_is_connected());

    CHECK_NCCL(ncclCommInitRank(&comm, 1, id, 0));
    CHECK_NCCL(ncclCommSplit(comm, 0, 0, &part, NULL));
    CHECK_NCCL(ncclCommDestroy(comm));
    fixture_check(part, 0, 1);
    CHECK_NCCL(ncclMemAlloc(&memory, 8));
    CHECK_NCCL(ncclCommAbort(part));
    CHECK(fixture_is_connected());
    memset(memory, 1, 8);
    CHECK_NCCL(ncclMemFree(memory));
    CHECK_EVENTUALLY(!fixture_is_connected());
}

/* What is left of the first daemon's time must neither hold up the second's, nor be lost. */
static void test_daemon_restart(UNUSED struct test_rank *self)
{
    struct daemon daemon;
    ncclComm_t old, comm;
    int *kept, *fresh;
    CHECK(daemon_start(&daemon, world->folder, 'r'));
    setenv("COLLD_SOCKET", daemon.socket, 1);
    CHECK_NCCL(ncclCommInitAll(&old, 1, NULL));
    CHECK_NCCL(ncclMemAlloc((void **)&kept, sizeof *kept));
    *kept = 7;
    process_kill(daemon.pid);
    CHECK(daemon_start(&daemon, world->folder, 'r'));
    CHECK_EVENTUALLY(daemon_communicators(&daemon) == 1);
    fixture_check(old, 0, 1);
    CHECK(daemon_stop(&daemon));
    CHECK_GIVES(ncclCommInitAll(&comm, 1, NULL), ncclSystemError, "colld");

    CHECK(daemon_start(&daemon, world->folder, 'r'));
    CHECK_NCCL(ncclCommInitAll(&comm, 1, NULL));
    CHECK_NCCL(ncclMemAlloc((void **)&fresh, sizeof *fresh));
    CHECK_NCCL(ncclAllReduce(kept, fresh, 1, ncclInt32, ncclSum, comm, NULL));
    CHECK(*fresh == 7);
    CHECK_EVENTUALLY(fixture_await(old) == ncclSystemError);
    CHECK_NCCL(ncclCommDestroy(old));
    CHECK_NCCL(ncclMemFree(kept));
    fixture_check(comm, 0, 1);
    CHECK_NCCL(ncclMemFree(fresh));
    CHECK_NCCL(ncclCommDestroy(comm));
    CHECK(daemon_stop(&daemon));
}

const struct test communicator_tests[] = {
    {"ranks-in-one-thread", test_ranks_in_one_thread, "a", 0},
    {"non-blocking", test_non_blocking, "aab", 0},
    {"failed-joins", test_failed_joins, "a", 0},
    {"abort-while-joining", test_abort_while_joining, "aa", 0},
    {"abort-from-a-watchdog", test_abort_from_a_watchdog, "aa", 0},
    {"shrink-after-a-death", test_shrink_after_a_death, "aab", 0},
    {"shrink-and-revoke", test_shrink_and_revoke, "aab", 0},
    {"shrink-one-half-goes-on", test_one_half_goes_on, "aabb", 0},
    {"shrink-to-a-minority", test_shrink_to_a_minority, "aaa aab", 0},
    {"planned-shrink-is-cut-off", test_planned_shrink_is_cut_off, "aab", TEST_FRESH_DAEMONS},
    {"refused-splits", test_refused_splits, "aa", 0},
    {"idle-process-lets-go", test_idle_process_lets_go, "a", TEST_UNJOINED},
    {"daemon-restart", test_daemon_restart, "a", TEST_UNJOINED},
    {0},
};
