/* ncclCommGrow(). The first two ranks are the old ones. */
#include "tests/libclient/nccl/fixture.h"

#define OLD_RANKS 2

/* The new ranks take their numbers in both orders, so one differs from the order of arrival. */
static void test_grow(struct test_rank *self)
{
    ncclComm_t comm = fixture_join_some(self, OLD_RANKS, NULL), grown;
    for (int round = 0; round < 2; round++) {
        check_case("round %d", round);
        ncclUniqueId id = fixture_grow_id(self, comm, !round);
        int rank = comm || !round ? self->rank : self->size + OLD_RANKS - 1 - self->rank;
        bool passes_id = !comm || (round && !self->rank);
        CHECK_NCCL(ncclCommGrow(comm, self->size, passes_id ? &id : NULL, comm ? -1 : rank, &grown,
                                round ? CONFIG(0) : NULL));
        CHECK_NCCL(fixture_await(grown));
        if (comm)
            fixture_check(comm, self->rank, OLD_RANKS);
        fixture_check(grown, rank, self->size);
        CHECK_NCCL(ncclCommDestroy(grown));
    }
    if (comm)
        CHECK_GIVES(ncclCommGrow(comm, self->size, NULL, -1, &grown, NULL), ncclInvalidArgument,
                    "no rank has an unused id");
    CHECK_NCCL(ncclCommDestroy(comm));
}

static void test_grow_in_one_thread(struct test_rank *self)
{
    ncclComm_t comms[OLD_RANKS + 1] = {NULL}, grown[OLD_RANKS + 1];
    ncclUniqueId id;
    fixture_connect(self);
    CHECK_NCCL(ncclCommInitAll(comms, OLD_RANKS, NULL));
    CHECK_NCCL(ncclCommGetUniqueId(comms[0], &id));
    CHECK_NCCL(ncclGroupStart());
    for (int rank = 0; rank <= OLD_RANKS; rank++)
        CHECK_NCCL(ncclCommGrow(comms[rank], OLD_RANKS + 1, &id, comms[rank] ? -1 : rank,
                                &grown[rank], NULL));
    CHECK_NCCL(ncclGroupEnd());
    for (int rank = 0, own; rank <= OLD_RANKS; rank++) {
        CHECK(!ncclCommUserRank(grown[rank], &own) && own == rank);
        CHECK_NCCL(ncclCommDestroy(comms[rank]));
        CHECK_NCCL(ncclCommDestroy(grown[rank]));
    }
}

static void test_bad_grows(struct test_rank *self)
{
    ncclComm_t comm = fixture_join_some(self, OLD_RANKS, NULL), grown;
    ncclUniqueId id = fixture_grow_id(self, comm, 0);
    if (comm) {
        CHECK_GIVES(ncclCommGrow(comm, 2, &id, -1, &grown, NULL), ncclInvalidArgument,
                    "more than 2");
        CHECK_GIVES(ncclCommGrow(comm, 3, &id, 0, &grown, NULL), ncclInvalidArgument, "rank -1");
    } else {
        CHECK_GIVES(ncclCommGrow(NULL, 3, NULL, 2, &grown, NULL), ncclInvalidArgument,
                    "needs the id");
        CHECK_GIVES(ncclCommGrow(NULL, 3, &id, 3, &grown, NULL), ncclInvalidArgument, "no rank 3");
    }
    CHECK_GIVES(ncclCommGrow(comm, 3, &id, comm ? -1 : 1, &grown, NULL), ncclInvalidUsage,
                "two ranks have the number 1");
    id = fixture_grow_id(self, comm, 0);
    CHECK_GIVES(ncclCommGrow(comm, comm ? 3 : 4, &id, comm ? -1 : 2, &grown, NULL),
                ncclInvalidUsage, "rank 2 passed nRanks 4");
    CHECK(!grown);
    if (comm)
        fixture_check(comm, self->rank, OLD_RANKS);
    CHECK_NCCL(ncclCommDestroy(comm));
}

const struct test grow_tests[] = {
    {"grow", test_grow, "aaaa abba", 0},
    {"grow-in-one-thread", test_grow_in_one_thread, "a", 0},
    {"bad-grows", test_bad_grows, "aab", 0},
    {0},
};
