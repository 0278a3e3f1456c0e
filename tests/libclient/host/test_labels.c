/* Errors name a communicator by its description, its ranks' global ranks and its job. */
#include "tests/support/suite.h"

#include <string.h>

static const int global_ranks[] = {10, 11, 14, 17};
static const coll_comm_options labelled = {.size = sizeof labelled,
                                           .description = "tensor_parallel",
                                           .job = "4711",
                                           .global_ranks = global_ranks};

/* The last rank of `comm` stays away from a barrier. Rank 0 has the time-out, so it calls last. */
static void check_blame(struct test_rank *self, coll_comm *comm, const char *on, const char *who)
{
    coll_call call = {.size = sizeof call, .timeout_ms = 100};
    coll_request *request = NULL;
    int rank = coll_comm_rank(comm);
    if (rank > 0 && rank < coll_comm_size(comm) - 1)
        CHECK_OK(coll_barrier(comm, &(coll_call){sizeof(coll_call), .request = &request}));
    rank_meet(self);
    if (rank == 0 || request)
        CHECK_FAILS(request ? coll_request_wait(request) : coll_barrier(comm, &call),
                    COLL_ERR_TIMEOUT, on, who, "(job 4711)");
    rank_meet(self);
    coll_comm_leave(comm);
}

static void test_join(struct test_rank *self)
{
    check_blame(self, rank_join_another(self, "x", &labelled).comm, "on \"tensor_parallel\"",
                "global rank 17 never arrived; global rank 17 (node");
}

static void test_missing_ranks(struct test_rank *self)
{
    coll_comm_options options = labelled;
    options.join_timeout_ms = 100;
    if (self->rank == 2)
        CHECK_FAILS(rank_join(self, "x", &options), COLL_ERR_TIMEOUT, "join \"tensor_parallel\"",
                    "global ranks 10-11, 17 of");
}

static void test_join_mismatch(struct test_rank *self)
{
    coll_comm_options options = labelled;
    options.flags = self->rank ? COLL_ORDER_ANY : 0;
    CHECK_FAILS(rank_join(self, "x", &options), COLL_ERR_MISMATCH, "global rank 10 passed flags",
                "global rank 11 passed flags");
}

static void test_roots_and_peers(struct test_rank *self)
{
    float values[2] = {0};
    int peer = 1 - self->rank;
    coll_comm *comm = rank_join_another(self, "x", &labelled).comm;
    coll_group_start();
    coll_recv(comm, values, 2, COLL_FLOAT32, peer, NULL);
    coll_recv(comm, values, 1, COLL_FLOAT32, self->rank, NULL);
    CHECK_FAILS(coll_group_end(), COLL_ERR_INVALID, "from global rank 10", "from global rank 11");
    CHECK_FAILS(coll_reduce(comm, values, values, 1, COLL_FLOAT32, COLL_SUM, self->rank, NULL),
                COLL_ERR_MISMATCH, "root 0 (global rank 10)", "root 1 (global rank 11)");
    coll_comm_leave(comm);
}

static void test_shrink_without_quorum(struct test_rank *self)
{
    coll_comm *survivors;
    coll_shrink_options options = {.size = sizeof options, .timeout_ms = 100};
    CHECK_OK(rank_join(self, "x", &labelled));
    if (self->rank == 2)
        CHECK_FAILS(coll_comm_shrink(self->comm, &options, &survivors), COLL_ERR_NO_QUORUM,
                    "took part (global rank 14)");
    rank_meet(self);
}

static void test_split(struct test_rank *self)
{
    coll_comm *part;
    setenv("SLURM_JOB_ID", "4711", 1);
    CHECK_OK(rank_join(self, "x", &(coll_comm_options){.description = "world"}));
    CHECK_OK(coll_comm_split(self->comm, self->rank ? 5 : COLL_NO_COLOR, -self->rank, NULL, &part));
    coll_comm *piece = NULL;
    coll_comm_options options = {.size = sizeof options, .description = "pipeline"};
    if (part)
        CHECK_OK(coll_comm_split(part, self->rank == 1 ? COLL_NO_COLOR : 0, 0, &options, &piece));
    check_blame(self, piece, "on \"pipeline\"", "global rank 2 never arrived");
    check_blame(self, part, "on \"world/5\"", "global rank 1 never arrived");
}

static void test_shrink_and_grow(struct test_rank *self)
{
    coll_comm *survivors = NULL, *grown;
    char name[COMM_NAME_SIZE];
    CHECK_OK(rank_join(self, "x", &labelled));
    coll_shrink_options options = {
        .size = sizeof options, .exclude = (int[]){0}, .exclude_count = 1};
    comm_name_for(name, "more");
    if (self->rank) {
        CHECK_OK(coll_comm_shrink(self->comm, &options, &survivors));
        CHECK_OK(coll_comm_grow(survivors, name, 1, NULL, &grown));
    } else {
        CHECK_OK(coll_comm_join_spare(self->client, name, &labelled, &grown));
    }
    check_blame(self, survivors, "on \"tensor_parallel\"", "global rank 17 never arrived");
    check_blame(self, grown, "on \"tensor_parallel\"", "global rank 18 never arrived");
}

static void test_bad_labels(struct test_rank *self)
{
    char text[300] = "";
    memset(text, 'x', sizeof text - 1);
    CHECK_FAILS(rank_join(self, "x", &(coll_comm_options){.job = text}), COLL_ERR_INVALID, "255");
    CHECK_FAILS(rank_join(self, "x", &(coll_comm_options){.global_ranks = (int[]){-1}}),
                COLL_ERR_INVALID, "global_ranks[0] is negative");
}

static const struct test tests[] = {
    {"join", test_join, "aaaa aabb", TEST_UNJOINED},
    {"missing-ranks", test_missing_ranks, "aabb", TEST_UNJOINED},
    {"join-mismatch", test_join_mismatch, "ab", TEST_UNJOINED},
    {"roots-and-peers", test_roots_and_peers, "aa ab", TEST_UNJOINED},
    {"shrink-without-quorum", test_shrink_without_quorum, "aabb", TEST_UNJOINED},
    {"split", test_split, "abab", TEST_UNJOINED},
    {"shrink-and-grow", test_shrink_and_grow, "aabb", TEST_UNJOINED},
    {"bad-labels", test_bad_labels, "a", TEST_UNJOINED},
    {0},
};

int main(int argc, char **argv)
{
    return tests_main(tests, argc, argv);
}
