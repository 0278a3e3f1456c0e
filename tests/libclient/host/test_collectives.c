/* Every operation, type and op against the reference, on every kind of placement and both lanes. */
#include "tests/support/suite.h"
#include "tests/support/sweep.h"

static void test_allreduce(struct test_rank *self)
{
    sweep_sizes(self, &host_palette, ALLREDUCE, MIB);
}

static void test_operations(struct test_rank *self)
{
    const size_t bytes[] = {1, 500, 8 * KIB + 8, 70 * KIB, (2 * MIB + 999) / (size_t)self->size};
    sweep_operations(self, &host_palette, bytes, ARRAY_SIZE(bytes));
}

static void test_sizes(struct test_rank *self)
{
    for (enum operation operation = REDUCE; operation < BARRIER; operation++)
        sweep_sizes(self, &host_palette, operation, 256 * KIB);
}

static void test_every_root(struct test_rank *self)
{
    for (enum operation operation = 0; operation < OPERATION_COUNT; operation++) {
        const bool *root_only = operations[operation].root_only;
        bool rooted = root_only[SEND] || root_only[RECV] || operation == SHIFT;
        for (int round = 0; rooted && round < 2 * self->size; round++) {
            struct recipe recipe =
                recipe_random(self, &host_palette, operation, round % 2 ? 40 * KIB : 100);
            recipe.root = round / 2;
            trial_run(self, &recipe);
        }
    }
}

static void test_arithmetic(struct test_rank *self)
{
    sweep_arithmetic(self, &host_palette, 64 * KIB);
}

static void test_narrow_partials(struct test_rank *self)
{
    CHECK_OK(rank_join(self, "narrow", &(coll_comm_options){.flags = COLL_ORDER_ANY}));
    sweep_arithmetic(self, &host_palette, 64 * KIB);
    trial_run(self, &(struct recipe){ALLREDUCE, COLL_FLOAT8_E4M3, COLL_AVG, .count = 2 * MIB + 1});
}

/* Each memory for each buffer, while the ranks of odd number stay one kind ahead. */
static void test_memory_pairs(struct test_rank *self)
{
    const struct memory *const kinds[] = {&memory_heap, &memory_stack, &memory_shared,
                                          &memory_read_only};
    const size_t counts[] = {9, 5000, 300000};
    for (size_t round = 0; round < 2 * 4 * 3 * ARRAY_SIZE(counts); round++) {
        size_t shift = round % 2 * (size_t)self->rank;
        struct recipe recipe = {ALLREDUCE, COLL_FLOAT32, .count = counts[round / 24]};
        recipe.memory[SEND] = kinds[(round / 2 + shift) % 4];
        recipe.memory[RECV] = kinds[(round / 8 + shift) % 3];
        trial_run(self, &recipe);
    }
}

/* The same size each time, so that both allocators hand the same addresses out again. */
static void test_reused_addresses(struct test_rank *self)
{
    unsigned reuses = 0;
    void *previous = NULL;
    for (int round = 0; round < 24; round++) {
        const struct memory *memory = round % 6 == 5 ? &memory_read_only : &memory_shared;
        struct trial trial;
        trial_prepare(&trial, self,
                      &(struct recipe){ALLREDUCE, COLL_INT32, .count = 50000,
                                       .memory = {memory, &memory_shared}});
        reuses += trial_pointer(&trial, SEND) == previous;
        previous = trial_pointer(&trial, SEND);
        CHECK_OK(trial_start(&trial));
        trial_finish(&trial);
    }
    CHECK_THAT(reuses > 0, "no address was used twice, so nothing was tested");
}

static void test_same_buffers_again(struct test_rank *self)
{
    for (enum operation operation = 0; operation < BARRIER; operation++) {
        struct recipe recipe = recipe_random(self, &host_palette, operation, 30 * KIB);
        struct trial trial;
        trial_prepare(&trial, self, &recipe);
        for (int round = 0; round < 5; round++) {
            trial_refill(&trial);
            CHECK_OK(trial_start(&trial));
            CHECK_OK(trial_wait(&trial));
            trial_check(&trial);
        }
        trial_release(&trial);
    }
}

/* A rank that is through may begin its next call while the others still read what it showed. */
static void test_no_pause_between_calls(struct test_rank *self)
{
    static const size_t counts[] = {1000, 4000, 20000, 70000};
    enum { CALLS = 12 };
    CLEANUP(free_pointer) struct trial *trials = trials_allocate(CALLS);
    for (enum operation operation = 0; operation < BARRIER; operation++) {
        for (size_t i = 0; i < CALLS; i++)
            trial_prepare(&trials[i], self,
                          &(struct recipe){operation, COLL_INT32, .root = 1,
                                           .count = counts[i * ARRAY_SIZE(counts) / CALLS]});
        for (size_t i = 0; i < CALLS; i++)
            CHECK_OK(trial_start(&trials[i]));
        for (size_t i = 0; i < CALLS; i++)
            trial_finish(&trials[i]);
    }
}

static void test_lane_shown(struct test_rank *self)
{
    bool direct = !layout_spans_nodes(world->layout);
    for (int rank = 0; rank < self->size; rank++)
        direct &= !layout_forces_daemon_lane(world->layout, rank);
    trial_run(self, &(struct recipe){ALLREDUCE, COLL_FLOAT32, .count = 50000});
    rank_check_shown(self, "lane", direct ? "direct" : "daemon");
    rank_meet(self);
}

/* Each algorithm at the sizes that would go to the other. */
static void test_tuning(struct test_rank *self)
{
    static const char *const tunings[] = {
        "large_reduce=1,large_broadcast=1,large_exchange=1,large_post=1,large_output=1,"
        "single_copy=1",
        "large_reduce=9999999999,large_exchange=9999999999,large_post=9999999999"};
    const size_t bytes[] = {1, 500, 8 * KIB, (2 * MIB + 999) / (size_t)self->size};
    for (size_t i = 0; i < ARRAY_SIZE(tunings); i++) {
        CHECK_OK(rank_join(self, i ? "never" : "always",
                           &(coll_comm_options){.tuning = tunings[(i + (size_t)self->rank) % 2]}));
        int nodes = 0;
        for (int rank = 0; rank < self->size; rank++)
            nodes = self->nodes[rank] >= nodes ? self->nodes[rank] + 1 : nodes;
        CHECK(coll_comm_node_count(self->comm) == nodes);
        sweep_operations(self, &host_palette, bytes, ARRAY_SIZE(bytes));
        rank_leave(self);
    }
}

/* It is pushed if the root is in place and all memory is zero-copy. Only then does a root map any.
 */
static void test_pushed_broadcast(struct test_rank *self)
{
    CHECK_OK(rank_join(self, "pushed", &(coll_comm_options){.tuning = "large_output=1"}));
    for (int round = 0; round < 3 * self->size; round++) {
        int root = round / 3, kind = round % 3;
        bool private = kind == 1 && self->rank == (root + 1) % self->size;
        const struct memory *memory = private ? &memory_heap : &memory_shared;
        struct trial trial;
        trial_prepare(&trial, self,
                      &(struct recipe){BROADCAST, COLL_INT32, .count = 70001 + (size_t)round,
                                       .root = root, .memory = {memory, memory}, .in_place = kind});
        int before = process_count_mappings(getpid(), "colld-memory");
        CHECK_OK(trial_start(&trial));
        int mapped = process_count_mappings(getpid(), "colld-memory") - before;
        CHECK(self->rank != root || round > 2 || mapped == (kind == 2 ? self->size - 1 : 0));
        trial_finish(&trial);
    }
}

static void test_lane_switch(struct test_rank *self)
{
    const char *tuning = self->rank == 0 ? "daemon_lane_host=4000" : "daemon_lane_host=1";
    CHECK_OK(rank_join(self, "lanes", &(coll_comm_options){.tuning = tuning}));
    for (size_t count = 999; count <= 1000; count++) {
        trial_run(self, &(struct recipe){ALLREDUCE, COLL_FLOAT32, .count = count});
        rank_check_shown(self, "lane", count < 1000 ? "direct" : "daemon");
        rank_meet(self);
    }
}

static void test_random(struct test_rank *self)
{
    sweep_random(self, &host_palette, suite_setting("COLLD_TEST_STEPS", 100), 600 * KIB);
}

static void test_inputs_in_place(struct test_rank *self)
{
    sweep_in_place(self, &memory_read_only, &mode_blocking);
    sweep_in_place(self, &memory_shared, &mode_request);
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
    {"pushed-broadcast", test_pushed_broadcast, "aa aaaaa", TEST_UNJOINED},
    {"lane-switch", test_lane_switch, "aa", TEST_UNJOINED},
    {"random", test_random, "aa aaaa AAA aAa ab abab AABC", 0},
    {0},
};

int main(int argc, char **argv)
{
    return tests_main(tests, argc, argv);
}
