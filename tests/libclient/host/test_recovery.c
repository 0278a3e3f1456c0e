/* Shrinking and growing. */
#include "tests/support/suite.h"
#include "tests/support/sweep.h"

#include <signal.h>

#define DOZE_US (30 * 1000)
#define BIT(rank) (1U << (rank))

static const struct recipe small = {ALLREDUCE, COLL_FLOAT32, .count = 10};

/* Checks that comm holds the ranks of self's communicator but for those in `lost`, in their order,
 * and works. */
static struct test_rank survivors_check(const struct test_rank *self, coll_comm *comm,
                                        unsigned lost)
{
    struct test_rank part = {self->client, comm, .common = self->common, .own = self->own};
    int expected[MAX_COMM_SIZE], gathered[MAX_COMM_SIZE];
    for (int rank = 0; rank < self->size; rank++) {
        if (lost & BIT(rank))
            continue;
        part.rank += rank < self->rank;
        expected[part.size] = rank;
        part.nodes[part.size++] = self->nodes[rank];
    }
    CHECK(coll_comm_rank(comm) == part.rank && coll_comm_size(comm) == part.size);
    CHECK_OK(coll_allgather(comm, &self->rank, gathered, 1, COLL_INT32, NULL));
    for (int rank = 0; rank < part.size; rank++)
        CHECK(gathered[rank] == expected[rank]);
    sweep_random(&part, &host_palette, 3, 100 * KIB);
    return part;
}

static void shrink_check(const struct test_rank *self, coll_shrink_options options, unsigned lost)
{
    coll_comm *comm = NULL;
    CHECK_OK(coll_comm_shrink(self->comm, &options, &comm));
    survivors_check(self, comm, lost);
    CHECK_OK(coll_comm_leave(comm));
}

static unsigned ranks_on(const struct test_rank *self, int node)
{
    unsigned ranks = 0;
    for (int rank = 0; rank < self->size; rank++)
        ranks |= self->nodes[rank] == node ? BIT(rank) : 0;
    return ranks;
}

static void test_healthy(struct test_rank *self)
{
    shrink_check(self, (coll_shrink_options){0}, 0);
    if (self->rank != 1)
        shrink_check(self, (coll_shrink_options){.exclude = &(int){1}, .exclude_count = 1}, BIT(1));
    trial_run(self, &small);
}

/* Dead ranks need no majority, down to the last. */
static void test_one_dies_after_another(struct test_rank *self)
{
    struct test_rank part = *self;
    while (part.size > 1) {
        int victim = (int)random_below(&part.common, (uint64_t)part.size);
        rank_meet(self);
        if (part.rank == victim)
            rank_die(self);
        CHECK_FAILS(coll_barrier(part.comm, NULL), COLL_ERR_PEER_LOST, "rank");
        coll_comm *comm = NULL;
        CHECK_OK(coll_comm_shrink(part.comm, NULL, &comm));
        rank_leave(&part);
        part = survivors_check(&part, comm, BIT(victim));
    }
    self->comm = part.comm;
}

static void test_death_meanwhile(struct test_rank *self)
{
    rank_meet(self);
    usleep(self->rank == 2 ? DOZE_US : 0);
    if (self->rank == 1 || self->rank == 2)
        rank_die(self);
    shrink_check(self, (coll_shrink_options){0}, BIT(1) | BIT(2));
}

static void node_loss_check(struct test_rank *self, int node)
{
    unsigned lost = ranks_on(self, node);
    rank_meet(self);
    if (self->rank == __builtin_ctz(lost))
        rank_kill_daemon(self, SIGKILL);
    CHECK_EVENTUALLY(coll_comm_error(self->comm));
    coll_comm *comm = NULL, *part = NULL;
    if (lost & BIT(self->rank)) {
        CHECK_FAILS(coll_comm_shrink(self->comm, NULL, &comm), COLL_ERR_DAEMON, "colld");
        return;
    }
    CHECK_OK(coll_comm_shrink(self->comm, NULL, &comm));
    survivors_check(self, comm, lost);
    CHECK_OK(coll_comm_split(comm, 0, 0, NULL, &part));
    survivors_check(self, part, lost);
    CHECK_OK(coll_comm_leave(part));
    CHECK_OK(coll_comm_leave(comm));
}

static void test_coordinator_dies(struct test_rank *self)
{
    node_loss_check(self, 0);
}

static void test_coordinator_without_ranks_dies(struct test_rank *self)
{
    coll_comm *part = NULL, *comm = NULL;
    rank_meet(self);
    if (!self->rank) {
        world->daemon_signals[0] = SIGKILL;
        CHECK(kill(world->daemons[0].pid, SIGKILL) == 0);
    }
    rank_meet(self);
    CHECK_OK(coll_comm_split(self->comm, 0, 0, NULL, &part));
    survivors_check(self, part, 0);
    CHECK_OK(coll_comm_leave(part));
    trial_run(self, &small);
    rank_meet(self);
    if (self->rank == 1)
        rank_die(self);
    CHECK_FAILS(coll_barrier(self->comm, NULL), COLL_ERR_PEER_LOST, "rank 1");
    CHECK_OK(coll_comm_shrink(self->comm, NULL, &comm));
    survivors_check(self, comm, BIT(1));
    CHECK_OK(coll_comm_leave(comm));
}

/* A join through the coordinator shows that it has passed on rank 0's leave. */
static void test_coordinator_dies_after_its_rank_left(struct test_rank *self)
{
    if (!self->rank) {
        rank_leave(self);
        CHECK_EVENTUALLY(daemon_communicators(rank_daemon(self)) == 0);
    }
    struct test_rank later = rank_join_another(self, "later", NULL);
    rank_leave(&later);
    rank_meet(self);
    if (!self->rank)
        rank_kill_daemon(self, SIGKILL);
    rank_meet(self);
    if (self->rank == 2)
        rank_die(self);
    if (self->rank == 1)
        CHECK_FAILS(coll_recv(self->comm, &(int){0}, 1, COLL_INT32, 2, NULL), COLL_ERR_PEER_LOST,
                    "was killed");
}

static void test_other_node_dies(struct test_rank *self)
{
    node_loss_check(self, 1);
}

/* The evicted rank wakes after the others have left, and must not take them for dead. */
static void eviction_check(struct test_rank *self, coll_shrink_options options)
{
    coll_comm *comm = NULL;
    rank_meet(self);
    if (self->rank != 1) {
        shrink_check(self, options, BIT(1));
        rank_leave(self);
    }
    rank_meet(self);
    if (self->rank != 1)
        return;
    CHECK_FAILS(coll_comm_shrink(self->comm, NULL, &comm), COLL_ERR_NO_QUORUM, "rank 1");
    CHECK(!comm);
    shrink_check(self, (coll_shrink_options){.flags = COLL_ALLOW_MINORITY}, ~BIT(1));
}

static void test_stuck_rank_is_excluded(struct test_rank *self)
{
    eviction_check(self, (coll_shrink_options){.exclude = &(int){1}, .exclude_count = !self->rank});
}

static void test_stuck_rank_is_outwaited(struct test_rank *self)
{
    eviction_check(self, (coll_shrink_options){.timeout_ms = 500});
}

static void test_tie_goes_to_the_lowest(struct test_rank *self)
{
    const int halves[] = {2, 3, 0, 1};
    coll_shrink_options options = {.exclude = halves + self->rank / 2 * 2, .exclude_count = 2};
    coll_comm *comm = NULL;
    if (self->rank >= 2)
        CHECK_FAILS(coll_comm_shrink(self->comm, &options, &comm), COLL_ERR_NO_QUORUM,
                    "2 of the 4");
    rank_meet(self);
    if (self->rank < 2)
        shrink_check(self, options, BIT(2) | BIT(3));
    rank_meet(self);
}

/* Ranks 1 and 2 take rank 3 along, and then go back to the old communicator without it. */
static void test_ranks_that_go_back_are_alive(struct test_rank *self)
{
    coll_comm *first = NULL, *second = NULL;
    if (self->rank) {
        coll_shrink_options options = {.exclude = &(int){0}, .exclude_count = 1};
        CHECK_OK(coll_comm_shrink(self->comm, &options, &first));
    }
    rank_meet(self);
    if (self->rank != 3) {
        CHECK_OK(coll_comm_leave(first));
        shrink_check(self, (coll_shrink_options){.exclude = &(int){3}, .exclude_count = 1}, BIT(3));
    }
    rank_meet(self);
    if (self->rank == 3)
        CHECK_FAILS(coll_comm_shrink(first, NULL, &second), COLL_ERR_NO_QUORUM, "1 of the 3");
}

/* NULL for the ranks from `size` on, which are left out as if they were cut off. */
static coll_comm *shrink_to(coll_comm *comm, int size)
{
    int exclude[MAX_COMM_SIZE];
    coll_shrink_options options = {.exclude = exclude};
    for (int rank = size; rank < coll_comm_size(comm); rank++)
        exclude[options.exclude_count++] = rank;
    coll_comm *next = NULL;
    if (comm && coll_comm_rank(comm) < size)
        CHECK_OK(coll_comm_shrink(comm, &options, &next));
    return next;
}

static void fail_everywhere(const struct test_rank *self, coll_comm *comm)
{
    rank_meet(self);
    if (!self->rank)
        CHECK_OK(coll_comm_abort(comm));
    if (comm)
        CHECK_EVENTUALLY(coll_comm_error(comm));
}

static const int first_two[] = {0, 1};
static const coll_shrink_options without_first_two = {.exclude = first_two, .exclude_count = 2};

/* Five ranks stay five, and then become three and two. The other three are a majority of five. */
static void test_no_second_side_by_going_back(struct test_rank *self)
{
    coll_comm *comm = self->comm, *next = NULL;
    static const int sizes[] = {5, 3, 2};
    for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
        fail_everywhere(self, comm);
        next = shrink_to(comm, sizes[i]);
        if (comm != self->comm)
            CHECK_OK(coll_comm_leave(comm));
        comm = next;
    }
    rank_meet(self);
    if (self->rank >= 2)
        CHECK_FAILS(coll_comm_shrink(self->comm, &without_first_two, &next), COLL_ERR_NO_QUORUM,
                    "earlier shrink");
    rank_meet(self);
}

/* Ranks 1 and 2 go back past the communicator in which rank 0 stays. There they never seem dead. */
static void test_a_majority_may_go_back(struct test_rank *self)
{
    coll_comm *next = NULL;
    fail_everywhere(self, self->comm);
    coll_comm *first = shrink_to(self->comm, 3), *second = shrink_to(first, 3);
    CHECK_OK(coll_comm_leave(first));
    if (self->rank) {
        if (self->rank == 1)
            CHECK_OK(coll_comm_leave(second));
        shrink_check(self, (coll_shrink_options){.exclude = first_two, .exclude_count = 1}, BIT(0));
    }
    rank_meet(self);
    if (self->rank == 2)
        rank_die(self);
    if (!self->rank)
        CHECK_FAILS(coll_comm_shrink(second, NULL, &next), COLL_ERR_NO_QUORUM, "1 of the 3");
}

/* Ranks 0 and 1 go back to where they were two of three, from where they are two of five. */
static void test_no_going_back_past_spares(struct test_rank *self)
{
    char name[COMM_NAME_SIZE];
    struct test_rank core = *self;
    coll_comm *grown = NULL, *next = NULL;
    core.size = 3;
    comm_name_for(name, "spares");
    if (self->rank < core.size)
        CHECK_OK(rank_join(&core, "core", NULL));
    fail_everywhere(self, core.comm);
    CHECK_OK(core.comm ? coll_comm_grow(shrink_to(core.comm, 3), name, 2, NULL, &grown)
                       : coll_comm_join_spare(self->client, name, NULL, &grown));
    const coll_shrink_options options = {.exclude = &(int){2}, .exclude_count = 1};
    if (self->rank < 2)
        CHECK_FAILS(coll_comm_shrink(core.comm, &options, &next), COLL_ERR_NO_QUORUM, "2 of the 5");
    rank_meet(self);
}

/*
 * Ranks 0 and 1 are cut off from the rest. They have the majority of a subset, whether a split or a
 * shrink has made it, and the others have that of the whole. A program that shrinks both gets both.
 */
static void test_a_subset_has_its_own_quorum(struct test_rank *self)
{
    coll_comm *subsets[] = {shrink_to(self->comm, 3), NULL};
    CHECK_OK(coll_comm_split(self->comm, self->rank < 3 ? 0 : COLL_NO_COLOR, 0, NULL, &subsets[1]));
    fail_everywhere(self, self->comm);
    for (size_t i = 0; self->rank < 2 && i < ARRAY_SIZE(subsets); i++)
        survivors_check(self, shrink_to(subsets[i], 2), ~(BIT(0) | BIT(1)));
    usleep(self->rank == 2 ? DOZE_US : 0); /* That it is in a subset is no reason not to wait. */
    if (self->rank >= 2)
        shrink_check(self, without_first_two, BIT(0) | BIT(1));
    rank_meet(self);
    const coll_shrink_options alone = {.exclude = (int[]){2, 3, 4}, .exclude_count = 3};
    if (self->rank < 2)
        CHECK_FAILS(coll_comm_shrink(self->comm, &alone, &subsets[0]), COLL_ERR_NO_QUORUM,
                    "2 of the 5");
    rank_meet(self);
}

static void test_excluded_caller_is_told(struct test_rank *self)
{
    coll_comm *comm = NULL;
    usleep(self->rank == 2 ? 0 : DOZE_US);
    if (self->rank == 2)
        CHECK_FAILS(coll_comm_shrink(self->comm, NULL, &comm), COLL_ERR_NO_QUORUM, "rank 2");
    else
        shrink_check(self, (coll_shrink_options){.exclude = &(int){2}, .exclude_count = 1}, BIT(2));
}

/* So many ranks have left before, one by one, that the news of the last rides on a heartbeat. */
static void test_late_leave_is_told(struct test_rank *self)
{
    for (int rank = 1; rank < self->size; rank++) {
        rank_meet(self);
        if (self->rank == rank)
            rank_leave(self);
        usleep(rank > 3 ? 700 * 1000 : 200 * 1000);
    }
    if (!self->rank)
        CHECK_FAILS(coll_recv(self->comm, &(int){0}, 1, COLL_INT32, self->size - 1, NULL),
                    COLL_ERR_PEER_LOST, "has left");
}

static void test_bad_input(struct test_rank *self)
{
    coll_comm *comm = NULL;
    const int bad[] = {self->rank, -1, self->size};
    for (size_t i = 0; i < ARRAY_SIZE(bad); i++) {
        coll_shrink_options options = {.exclude = &bad[i], .exclude_count = 1};
        CHECK_FAILS(coll_comm_shrink(self->comm, &options, &comm), COLL_ERR_INVALID, "exclude");
    }
    CHECK_FAILS(coll_comm_shrink(self->comm, &(coll_shrink_options){.exclude_count = 1}, &comm),
                COLL_ERR_INVALID, "exclude");
    CHECK_FAILS(coll_comm_shrink(self->comm, &(coll_shrink_options){.flags = 8}, &comm),
                COLL_ERR_INVALID, "flags");
    CHECK_FAILS(coll_comm_shrink(self->comm, NULL, NULL), COLL_ERR_INVALID, "survivors");
    CHECK_FAILS(coll_comm_grow(self->comm, "more", 0, NULL, &comm), COLL_ERR_INVALID, "spares");
    coll_comm_options brief = {.timeout_ms = 50};
    CHECK_FAILS(coll_comm_join_spare(self->client, "nobody", &brief, &comm), COLL_ERR_TIMEOUT,
                "spare");
    rank_meet(self);
    CHECK_FAILS(coll_comm_grow(self->comm, "more", 1, &brief, &comm), COLL_ERR_TIMEOUT,
                "never joined");
    trial_run(self, &small);
}

/* The last two ranks are spares: one waits before the others grow, and one comes after. */
static void test_grow(struct test_rank *self)
{
    char name[COMM_NAME_SIZE];
    struct test_rank core = *self;
    coll_comm_options options = {.token = "which growing inherits"};
    core.size -= 2;
    comm_name_for(name, "spares");
    for (int next = self->size - 2; next < self->size; next++) {
        coll_comm *comm = NULL;
        if (next == core.size && self->rank < next && !core.comm)
            CHECK_OK(rank_join(&core, "core", &options));
        usleep((self->rank == next) == (next == self->size - 1) ? DOZE_US : 0);
        if (self->rank == next)
            CHECK_OK(coll_comm_join_spare(self->client, name, &options, &comm));
        else if (self->rank < next)
            CHECK_OK(coll_comm_grow(core.comm, name, 1, NULL, &comm));
        rank_leave(&core);
        if (comm)
            core = survivors_check(self, comm, ~0U << (next + 1));
        rank_meet(self);
    }
    rank_leave(&core);
}

static void test_a_part_grows(struct test_rank *self)
{
    char name[COMM_NAME_SIZE];
    coll_comm_options options = {.token = "which the part inherits"};
    struct test_rank core = *self;
    coll_comm *part = NULL, *grown = NULL;
    comm_name_for(name, "spares");
    if (self->rank == --core.size) {
        CHECK_OK(coll_comm_join_spare(self->client, name, &options, &grown));
    } else {
        CHECK_OK(rank_join(&core, "core", &options));
        CHECK_OK(coll_comm_split(core.comm, 0, 0, NULL, &part));
        CHECK_OK(coll_comm_grow(part, name, 1, NULL, &grown));
        CHECK_OK(coll_comm_leave(part));
        rank_leave(&core);
    }
    core = survivors_check(self, grown, ~0U << self->size);
    rank_leave(&core);
}

/* Ranks 0 and 1 are one job, 2 and 3 another, and 4 is a spare. Rank 0 and rank 3 grow first. */
static void test_two_jobs_grow_under_one_name(struct test_rank *self)
{
    char name[COMM_NAME_SIZE];
    struct test_rank pair = {self->client, .rank = self->rank % 2, .size = 2};
    coll_comm *comm = NULL;
    comm_name_for(name, "spares");
    if (self->rank < 4)
        CHECK_OK(rank_join(&pair, self->rank < 2 ? "first" : "second", NULL));
    rank_meet(self);
    usleep(self->rank == 1 || self->rank == 2 ? DOZE_US : 0);
    for (int round = 0; round < (pair.comm ? 1 : 2); round++) {
        CHECK_OK(pair.comm ? coll_comm_grow(pair.comm, name, 1, NULL, &comm)
                           : coll_comm_join_spare(self->client, name, NULL, &comm));
        int ranks[3];
        CHECK_OK(coll_allgather(comm, &self->rank, ranks, 1, COLL_INT32, NULL));
        CHECK(ranks[1] == ranks[0] + 1 && ranks[2] == 4);
    }
}

static const struct test tests[] = {
    {"healthy", test_healthy, "aaa aab abc", 0},
    {"one-dies-after-another", test_one_dies_after_another, "aaaa AAA abcab", 0},
    {"death-meanwhile", test_death_meanwhile, "aaaa abca abbc", 0},
    {"coordinator-dies", test_coordinator_dies, "ba abbc bacb", 0},
    {"coordinator-without-ranks-dies", test_coordinator_without_ranks_dies, "bb cbdb", 0},
    {"coordinator-dies-after-its-rank-left", test_coordinator_dies_after_its_rank_left, "abcc", 0},
    {"other-node-dies", test_other_node_dies, "ab abbc", 0},
    {"stuck-rank-is-excluded", test_stuck_rank_is_excluded, "aa aaa abc", 0},
    {"stuck-rank-is-outwaited", test_stuck_rank_is_outwaited, "aab", 0},
    {"tie-goes-to-the-lowest", test_tie_goes_to_the_lowest, "aaaa abab", 0},
    {"ranks-that-go-back-are-alive", test_ranks_that_go_back_are_alive, "aaaa abab", 0},
    {"no-second-side-by-going-back", test_no_second_side_by_going_back, "aaaaa aabcc", 0},
    {"a-majority-may-go-back", test_a_majority_may_go_back, "aaa abb", 0},
    {"no-going-back-past-spares", test_no_going_back_past_spares, "aabab", TEST_UNJOINED},
    {"a-subset-has-its-own-quorum", test_a_subset_has_its_own_quorum, "aabbb", 0},
    {"excluded-caller-is-told", test_excluded_caller_is_told, "aaa aab", 0},
    {"late-leave-is-told", test_late_leave_is_told, "abbbbbb", 0},
    {"bad-input", test_bad_input, "aa", 0},
    {"grow", test_grow, "aaa abcb", TEST_UNJOINED},
    {"a-part-grows", test_a_part_grows, "aaa aba", TEST_UNJOINED},
    {"two-jobs-grow-under-one-name", test_two_jobs_grow_under_one_name, "aaaaa", TEST_UNJOINED},
    {0},
};

int main(int argc, char **argv)
{
    return tests_main(tests, argc, argv);
}
