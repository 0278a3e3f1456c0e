/* Every operation, type and op against the reference, on every kind of placement and both lanes. */
#include "tests/support/suite.h"
#include "tests/support/sweep.h"

static void test_allreduce(struct team *team)
{
    sweep_sizes(team, &host_palette, ALLREDUCE, MIB);
}

static void test_operations(struct team *team)
{
    const size_t bytes[] = {1, 500, 8 * KIB + 8, 70 * KIB, (2 * MIB + 999) / (size_t)team->size};
    sweep_operations(team, &host_palette, bytes, ARRAY_SIZE(bytes));
}

static void test_sizes(struct team *team)
{
    for (enum operation operation = REDUCE; operation < BARRIER; operation++)
        sweep_sizes(team, &host_palette, operation, 256 * KIB);
}

static void test_every_root(struct team *team)
{
    for (enum operation operation = 0; operation < OPERATION_COUNT; operation++) {
        const bool *root_only = operations[operation].root_only;
        bool rooted = root_only[SEND] || root_only[RECV] || operation == SHIFT;
        for (int turn = 0; rooted && turn < 2 * team->size; turn++) {
            struct recipe recipe =
                recipe_random(team, &host_palette, operation, turn % 2 ? 40 * KIB : 100);
            recipe.root = turn / 2;
            trial_run(team, &recipe);
        }
    }
}

static void test_arithmetic(struct team *team)
{
    sweep_arithmetic(team, &host_palette, 64 * KIB);
}

static void test_narrow_partials(struct team *team)
{
    CHECK_OK(team_join(team, "narrow", &(coll_comm_options){.flags = COLL_ORDER_ANY}));
    sweep_arithmetic(team, &host_palette, 64 * KIB);
    trial_run(team, &(struct recipe){ALLREDUCE, COLL_FLOAT8_E4M3, COLL_AVG, .count = 2 * MIB + 1});
}

/* Each memory for each buffer, while the ranks of odd number stay one kind ahead. */
static void test_memory_pairs(struct team *team)
{
    const struct memory *const kinds[] = {&memory_heap, &memory_stack, &memory_shared,
                                          &memory_read_only};
    const size_t counts[] = {9, 5000, 300000};
    for (size_t turn = 0; turn < 2 * 4 * 3 * ARRAY_SIZE(counts); turn++) {
        size_t shift = turn % 2 * (size_t)team->rank;
        struct recipe recipe = {ALLREDUCE, COLL_FLOAT32, .count = counts[turn / 24]};
        recipe.memory[SEND] = kinds[(turn / 2 + shift) % 4];
        recipe.memory[RECV] = kinds[(turn / 8 + shift) % 3];
        trial_run(team, &recipe);
    }
}

/* The same size each time, so that both allocators hand the same addresses out again. */
static void test_reused_addresses(struct team *team)
{
    unsigned reuses = 0;
    void *previous = NULL;
    for (int turn = 0; turn < 24; turn++) {
        const struct memory *memory = turn % 6 == 5 ? &memory_read_only : &memory_shared;
        struct trial trial;
        trial_prepare(&trial, team,
                      &(struct recipe){ALLREDUCE, COLL_INT32, .count = 50000,
                                       .memory = {memory, &memory_shared}});
        reuses += trial_pointer(&trial, SEND) == previous;
        previous = trial_pointer(&trial, SEND);
        CHECK_OK(trial_start(&trial));
        trial_finish(&trial);
    }
    CHECK_THAT(reuses > 0, "no address was used twice, so nothing was tested");
}

static void test_same_buffers_again(struct team *team)
{
    for (enum operation operation = 0; operation < BARRIER; operation++) {
        struct recipe recipe = recipe_random(team, &host_palette, operation, 30 * KIB);
        struct trial trial;
        trial_prepare(&trial, team, &recipe);
        for (int turn = 0; turn < 5; turn++) {
            trial_refill(&trial);
            CHECK_OK(trial_start(&trial));
            CHECK_OK(trial_wait(&trial));
            trial_check(&trial);
        }
        trial_release(&trial);
    }
}

/* A rank that is through may begin its next call while the others still read what it showed. */
static void test_no_pause_between_calls(struct team *team)
{
    static const size_t counts[] = {1000, 4000, 20000, 70000};
    enum { CALLS = 12 };
    CLEANUP(free_pointer) struct trial *trials = trials_allocate(CALLS);
    for (enum operation operation = 0; operation < BARRIER; operation++) {
        for (size_t i = 0; i < CALLS; i++)
            trial_prepare(&trials[i], team,
                          &(struct recipe){operation, COLL_INT32, .root = 1,
                                           .count = counts[i * ARRAY_SIZE(counts) / CALLS]});
        for (size_t i = 0; i < CALLS; i++)
            CHECK_OK(trial_start(&trials[i]));
        for (size_t i = 0; i < CALLS; i++)
            trial_finish(&trials[i]);
    }
}

static void test_lane_shown(struct team *team)
{
    bool direct = !layout_spans_nodes(world->layout);
    for (int rank = 0; rank < team->size; rank++)
        direct &= !layout_forces_daemon_lane(world->layout, rank);
    trial_run(team, &(struct recipe){ALLREDUCE, COLL_FLOAT32, .count = 50000});
    team_check_shown(team, "lane", direct ? "direct" : "daemon");
    team_meet(team);
}

/* Each algorithm at the sizes that would go to the other. */
static void test_tuning(struct team *team)
{
    static const char *const tables[] = {
        "large_reduce=1,large_broadcast=1,large_exchange=1,large_post=1,large_output=1",
        "large_reduce=9999999999,large_exchange=9999999999,large_post=9999999999"};
    const size_t bytes[] = {1, 500, 8 * KIB, (2 * MIB + 999) / (size_t)team->size};
    for (size_t i = 0; i < ARRAY_SIZE(tables); i++) {
        CHECK_OK(team_join(team, i ? "never" : "always",
                           &(coll_comm_options){.tuning = tables[(i + (size_t)team->rank) % 2]}));
        int nodes = 0;
        for (int rank = 0; rank < team->size; rank++)
            nodes = team->nodes[rank] >= nodes ? team->nodes[rank] + 1 : nodes;
        CHECK(coll_comm_node_count(team->comm) == nodes);
        sweep_operations(team, &host_palette, bytes, ARRAY_SIZE(bytes));
        team_leave(team);
    }
}

static void test_lane_switch(struct team *team)
{
    const char *tuning = team->rank == 0 ? "daemon_lane_host=4000" : "daemon_lane_host=1";
    CHECK_OK(team_join(team, "lanes", &(coll_comm_options){.tuning = tuning}));
    for (size_t count = 999; count <= 1000; count++) {
        trial_run(team, &(struct recipe){ALLREDUCE, COLL_FLOAT32, .count = count});
        team_check_shown(team, "lane", count < 1000 ? "direct" : "daemon");
        team_meet(team);
    }
}

static void test_random(struct team *team)
{
    sweep_random(team, &host_palette, suite_setting("COLLD_TEST_STEPS", 100), 600 * KIB);
}

static void test_inputs_in_place(struct team *team)
{
    sweep_in_place(team, &memory_read_only, &mode_blocking);
    sweep_in_place(team, &memory_shared, &mode_request);
}

static const struct test tests[] = {
    {"allreduce", test_allreduce,
     "a aa aaa aaaa aaaaaaaa A AA AAA AAAA AAAAAAAA aA AaaA "
     "ab aab abc aabb abab baaa aaaabbbb abcabcab aaaaabbc AB ABA AABB ABCC aBAb bc edcbaabc",
     0},
    {"operations", test_operations,
     "a aa aaa aaaa aaaaaaaa A AA AAA AAAA aAa ab aab abab cabb AABB ABC aaabbbcc abcdeb", 0},
    {"sizes", test_sizes, "aaa AA aba", 0},
    {"every-root", test_every_root, "aaa AAA abca baab", 0},
    {"arithmetic", test_arithmetic, "a aa aaaaa A AAA ab aabb abc ABAC abcde", 0},
    {"narrow-partials", test_narrow_partials, "aaa ab abcab", TEST_UNJOINED},
    {"memory-pairs", test_memory_pairs, "aa aaa AA aab", 0},
    {"inputs-in-place", test_inputs_in_place, "a aaa AAA aab abc", 0},
    {"reused-addresses", test_reused_addresses, "aa AA aab", 0},
    {"same-buffers-again", test_same_buffers_again, "aaa AA aba", 0},
    {"no-pause-between-calls", test_no_pause_between_calls, "aa aaaa", 0},
    {"lane-shown", test_lane_shown, "aa AA aA", 0},
    {"tuning", test_tuning, "aaa abcab edcbaabc", TEST_UNJOINED},
    {"lane-switch", test_lane_switch, "aa", TEST_UNJOINED},
    {"random", test_random, "aa aaaa AAA aAa ab abab AABC", 0},
    {0},
};

int main(int argc, char **argv)
{
    return tests_main(tests, argc, argv);
}
