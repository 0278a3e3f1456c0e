/* Shrinking and growing. */
#include "tests/support/suite.h"
#include "tests/support/sweep.h"

#include <signal.h>

#define DOZE_US (30 * 1000)
#define BIT(rank) (1U << (rank))

static const struct recipe small = {ALLREDUCE, COLL_FLOAT32, .count = 10};

/* Checks that comm holds the team's ranks but for those in `lost`, in their order, and works. */
static struct team survivors_check(const struct team *team, coll_comm *comm, unsigned lost)
{
    struct team part = {team->client, comm, .common = team->common, .own = team->own};
    int expected[MAX_TEAM], gathered[MAX_TEAM];
    for (int rank = 0; rank < team->size; rank++) {
        if (lost & BIT(rank))
            continue;
        part.rank += rank < team->rank;
        expected[part.size] = rank;
        part.nodes[part.size++] = team->nodes[rank];
    }
    CHECK(coll_comm_rank(comm) == part.rank && coll_comm_size(comm) == part.size);
    CHECK_OK(coll_allgather(comm, &team->rank, gathered, 1, COLL_INT32, NULL));
    for (int rank = 0; rank < part.size; rank++)
        CHECK(gathered[rank] == expected[rank]);
    sweep_random(&part, &host_palette, 3, 100 * KIB);
    return part;
}

static void shrink_check(const struct team *team, coll_shrink_options options, unsigned lost)
{
    coll_comm *comm = NULL;
    CHECK_OK(coll_comm_shrink(team->comm, &options, &comm));
    survivors_check(team, comm, lost);
    CHECK_OK(coll_comm_leave(comm));
}

static unsigned ranks_on(const struct team *team, int node)
{
    unsigned ranks = 0;
    for (int rank = 0; rank < team->size; rank++)
        ranks |= team->nodes[rank] == node ? BIT(rank) : 0;
    return ranks;
}

static void test_healthy(struct team *team)
{
    shrink_check(team, (coll_shrink_options){0}, 0);
    if (team->rank != 1)
        shrink_check(team, (coll_shrink_options){.exclude = &(int){1}, .exclude_count = 1}, BIT(1));
    trial_run(team, &small);
}

/* Dead ranks need no majority, down to the last. */
static void test_one_dies_after_another(struct team *team)
{
    struct team part = *team;
    while (part.size > 1) {
        int victim = (int)random_below(&part.common, (uint64_t)part.size);
        team_meet(team);
        if (part.rank == victim)
            team_die(team);
        CHECK_FAILS(coll_barrier(part.comm, NULL), COLL_ERR_PEER_LOST, "rank");
        coll_comm *comm = NULL;
        CHECK_OK(coll_comm_shrink(part.comm, NULL, &comm));
        team_leave(&part);
        part = survivors_check(&part, comm, BIT(victim));
    }
    team->comm = part.comm;
}

static void test_death_meanwhile(struct team *team)
{
    team_meet(team);
    usleep(team->rank == 2 ? DOZE_US : 0);
    if (team->rank == 1 || team->rank == 2)
        team_die(team);
    shrink_check(team, (coll_shrink_options){0}, BIT(1) | BIT(2));
}

static void node_loss_check(struct team *team, int node)
{
    unsigned lost = ranks_on(team, node);
    team_meet(team);
    if (team->rank == __builtin_ctz(lost))
        team_kill_daemon(team, SIGKILL);
    CHECK_EVENTUALLY(coll_comm_error(team->comm));
    coll_comm *comm = NULL, *part = NULL;
    if (lost & BIT(team->rank)) {
        CHECK_FAILS(coll_comm_shrink(team->comm, NULL, &comm), COLL_ERR_DAEMON, "colld");
        return;
    }
    CHECK_OK(coll_comm_shrink(team->comm, NULL, &comm));
    survivors_check(team, comm, lost);
    CHECK_OK(coll_comm_split(comm, 0, 0, NULL, &part));
    survivors_check(team, part, lost);
    CHECK_OK(coll_comm_leave(part));
    CHECK_OK(coll_comm_leave(comm));
}

static void test_coordinator_dies(struct team *team)
{
    node_loss_check(team, 0);
}

static void test_other_node_dies(struct team *team)
{
    node_loss_check(team, 1);
}

/* The evicted rank wakes after the others have left, and must not take them for dead. */
static void eviction_check(struct team *team, coll_shrink_options options)
{
    coll_comm *comm = NULL;
    team_meet(team);
    if (team->rank != 1) {
        shrink_check(team, options, BIT(1));
        team_leave(team);
    }
    team_meet(team);
    if (team->rank != 1)
        return;
    CHECK_FAILS(coll_comm_shrink(team->comm, NULL, &comm), COLL_ERR_NO_QUORUM, "rank 1");
    CHECK(!comm);
    shrink_check(team, (coll_shrink_options){.flags = COLL_ALLOW_MINORITY}, ~BIT(1));
}

static void test_stuck_rank_is_excluded(struct team *team)
{
    eviction_check(team, (coll_shrink_options){.exclude = &(int){1}, .exclude_count = !team->rank});
}

static void test_stuck_rank_is_outwaited(struct team *team)
{
    eviction_check(team, (coll_shrink_options){.timeout_ms = 500});
}

static void test_tie_goes_to_the_lowest(struct team *team)
{
    const int halves[] = {2, 3, 0, 1};
    coll_shrink_options options = {.exclude = halves + team->rank / 2 * 2, .exclude_count = 2};
    coll_comm *comm = NULL;
    if (team->rank >= 2)
        CHECK_FAILS(coll_comm_shrink(team->comm, &options, &comm), COLL_ERR_NO_QUORUM,
                    "2 of the 4");
    team_meet(team);
    if (team->rank < 2)
        shrink_check(team, options, BIT(2) | BIT(3));
    team_meet(team);
}

/* Ranks 1 and 2 take rank 3 along, and then go back to the old communicator without it. */
static void test_ranks_that_go_back_are_alive(struct team *team)
{
    coll_comm *first = NULL, *second = NULL;
    if (team->rank) {
        coll_shrink_options options = {.exclude = &(int){0}, .exclude_count = 1};
        CHECK_OK(coll_comm_shrink(team->comm, &options, &first));
    }
    team_meet(team);
    if (team->rank != 3) {
        CHECK_OK(coll_comm_leave(first));
        shrink_check(team, (coll_shrink_options){.exclude = &(int){3}, .exclude_count = 1}, BIT(3));
    }
    team_meet(team);
    if (team->rank == 3)
        CHECK_FAILS(coll_comm_shrink(first, NULL, &second), COLL_ERR_NO_QUORUM, "1 of the 3");
}

static void test_excluded_caller_is_told(struct team *team)
{
    coll_comm *comm = NULL;
    usleep(team->rank == 2 ? 0 : DOZE_US);
    if (team->rank == 2)
        CHECK_FAILS(coll_comm_shrink(team->comm, NULL, &comm), COLL_ERR_NO_QUORUM, "rank 2");
    else
        shrink_check(team, (coll_shrink_options){.exclude = &(int){2}, .exclude_count = 1}, BIT(2));
}

static void test_bad_input(struct team *team)
{
    coll_comm *comm = NULL;
    const int bad[] = {team->rank, -1, team->size};
    for (size_t i = 0; i < ARRAY_SIZE(bad); i++) {
        coll_shrink_options options = {.exclude = &bad[i], .exclude_count = 1};
        CHECK_FAILS(coll_comm_shrink(team->comm, &options, &comm), COLL_ERR_INVALID, "exclude");
    }
    CHECK_FAILS(coll_comm_shrink(team->comm, &(coll_shrink_options){.exclude_count = 1}, &comm),
                COLL_ERR_INVALID, "exclude");
    CHECK_FAILS(coll_comm_shrink(team->comm, &(coll_shrink_options){.flags = 8}, &comm),
                COLL_ERR_INVALID, "flags");
    CHECK_FAILS(coll_comm_shrink(team->comm, NULL, NULL), COLL_ERR_INVALID, "survivors");
    CHECK_FAILS(coll_comm_grow(team->comm, "more", 0, NULL, &comm), COLL_ERR_INVALID, "spares");
    coll_comm_options brief = {.timeout_ms = 50};
    CHECK_FAILS(coll_comm_join_spare(team->client, "nobody", &brief, &comm), COLL_ERR_TIMEOUT,
                "spare");
    team_meet(team);
    CHECK_FAILS(coll_comm_grow(team->comm, "more", 1, &brief, &comm), COLL_ERR_TIMEOUT,
                "never joined");
    trial_run(team, &small);
}

/* The last two ranks are spares: one waits before the others grow, and one comes after. */
static void test_grow(struct team *team)
{
    char name[TEAM_NAME_SIZE];
    struct team core = *team;
    coll_comm_options options = {.token = "which growing inherits"};
    core.size -= 2;
    team_name(name, "spares");
    for (int next = team->size - 2; next < team->size; next++) {
        coll_comm *comm = NULL;
        if (next == core.size && team->rank < next && !core.comm)
            CHECK_OK(team_join(&core, "core", &options));
        usleep((team->rank == next) == (next == team->size - 1) ? DOZE_US : 0);
        if (team->rank == next)
            CHECK_OK(coll_comm_join_spare(team->client, name, &options, &comm));
        else if (team->rank < next)
            CHECK_OK(coll_comm_grow(core.comm, name, 1, NULL, &comm));
        team_leave(&core);
        if (comm)
            core = survivors_check(team, comm, ~0U << (next + 1));
        team_meet(team);
    }
    team_leave(&core);
}

static void test_a_part_grows(struct team *team)
{
    char name[TEAM_NAME_SIZE];
    coll_comm_options options = {.token = "which the part inherits"};
    struct team core = *team;
    coll_comm *part = NULL, *grown = NULL;
    team_name(name, "spares");
    if (team->rank == --core.size) {
        CHECK_OK(coll_comm_join_spare(team->client, name, &options, &grown));
    } else {
        CHECK_OK(team_join(&core, "core", &options));
        CHECK_OK(coll_comm_split(core.comm, 0, 0, NULL, &part));
        CHECK_OK(coll_comm_grow(part, name, 1, NULL, &grown));
        CHECK_OK(coll_comm_leave(part));
        team_leave(&core);
    }
    core = survivors_check(team, grown, ~0U << team->size);
    team_leave(&core);
}

/* Ranks 0 and 1 are one job, 2 and 3 another, and 4 is a spare. Rank 0 and rank 3 grow first. */
static void test_two_jobs_grow_under_one_name(struct team *team)
{
    char name[TEAM_NAME_SIZE];
    struct team pair = {team->client, .rank = team->rank % 2, .size = 2};
    coll_comm *comm = NULL;
    team_name(name, "spares");
    if (team->rank < 4)
        CHECK_OK(team_join(&pair, team->rank < 2 ? "first" : "second", NULL));
    team_meet(team);
    usleep(team->rank == 1 || team->rank == 2 ? DOZE_US : 0);
    for (int turn = 0; turn < (pair.comm ? 1 : 2); turn++) {
        CHECK_OK(pair.comm ? coll_comm_grow(pair.comm, name, 1, NULL, &comm)
                           : coll_comm_join_spare(team->client, name, NULL, &comm));
        int ranks[3];
        CHECK_OK(coll_allgather(comm, &team->rank, ranks, 1, COLL_INT32, NULL));
        CHECK(ranks[1] == ranks[0] + 1 && ranks[2] == 4);
    }
}

static const struct test tests[] = {
    {"healthy", test_healthy, "aaa aab abc", 0},
    {"one-dies-after-another", test_one_dies_after_another, "aaaa AAA abcab", 0},
    {"death-meanwhile", test_death_meanwhile, "aaaa abca abbc", 0},
    {"coordinator-dies", test_coordinator_dies, "ba abbc bacb", 0},
    {"other-node-dies", test_other_node_dies, "ab abbc", 0},
    {"stuck-rank-is-excluded", test_stuck_rank_is_excluded, "aa aaa abc", 0},
    {"stuck-rank-is-outwaited", test_stuck_rank_is_outwaited, "aab", 0},
    {"tie-goes-to-the-lowest", test_tie_goes_to_the_lowest, "aaaa abab", 0},
    {"ranks-that-go-back-are-alive", test_ranks_that_go_back_are_alive, "aaaa abab", 0},
    {"excluded-caller-is-told", test_excluded_caller_is_told, "aaa aab", 0},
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
