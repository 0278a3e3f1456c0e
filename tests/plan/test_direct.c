/* The direct lane: every rank's plan, for each algorithm and kind of access that go together. */
#include "tests/plan/expect.h"

#define MOST_RANKS 33
#define ACCESS_COUNT (ACCESS_RINGS + 1)
#define METHOD_COUNT ((DIRECT_SPLIT + 1) * ACCESS_COUNT)

/* The rules in direct.h. */
static bool is_legal(enum collective collective, enum direct_algorithm algorithm,
                     enum direct_access access)
{
    bool divides = collective == COLLECTIVE_ALLREDUCE || collective == COLLECTIVE_REDUCE;
    if (algorithm == DIRECT_SPLIT)
        return collective == COLLECTIVE_ALLREDUCE;
    if (collective == COLLECTIVE_BROADCAST && access == ACCESS_SHARED)
        return true;
    return divides == (algorithm == DIRECT_PUSH);
}

/* A variant numbers the combinations of in_place and staged. Does nothing if it is illegal. */
static void prove(struct sweep *sweep, enum collective collective, uint32_t size, unsigned method,
                  unsigned variant)
{
    struct scenario scenario = {.subject = SUBJECT_DIRECT,
                                .collective = collective,
                                .algorithm = method / ACCESS_COUNT,
                                .access = method % ACCESS_COUNT,
                                .size = size,
                                .in_place = variant % SHARE_COUNT,
                                .staged = SHARE_SOME - variant / SHARE_COUNT % SHARE_COUNT,
                                .seed = sweep_seed(sweep)};
    if (!is_legal(collective, scenario.algorithm, scenario.access) ||
        (collective == COLLECTIVE_TRANSFER && size != 2))
        return;
    scenario_draw_call(&scenario);
    if (collective_is_rooted(&collective_traits[collective]) && size <= SHARE_COUNT * SHARE_COUNT)
        scenario.root = variant % size;
    sweep_prove(sweep, &scenario);
}

static void every_size_and_method(void **state UNUSED)
{
    struct sweep sweep = {0};
    for (uint32_t size = 1; size <= MOST_RANKS; size++)
        for (int collective = 0; collective < COLLECTIVE_COUNT; collective++)
            for (unsigned i = 0; i < 2 * METHOD_COUNT; i++)
                prove(&sweep, collective, size, i / 2, i % 2);
    sweep_finish(&sweep, 1U << TALLY_RING_LAPS);
}

static void every_root_and_kind_of_memory(void **state UNUSED)
{
    enum { VARIANTS = 2 * SHARE_COUNT * SHARE_COUNT };
    struct sweep sweep = {0};
    for (uint32_t size = 1; size <= 7; size++)
        for (int collective = 0; collective < COLLECTIVE_COUNT; collective++)
            for (unsigned i = 0; i < VARIANTS * METHOD_COUNT; i++)
                prove(&sweep, collective, size, i / VARIANTS, i % VARIANTS);
    sweep_finish(&sweep, 1U << TALLY_RING_LAPS);
}

static void a_full_node(void **state UNUSED)
{
    struct sweep sweep = {0};
    for (unsigned method = 0; method < METHOD_COUNT; method++) {
        prove(&sweep, COLLECTIVE_ALLREDUCE, 256, method, SHARE_SOME);
        prove(&sweep, COLLECTIVE_SCATTERV, 256, method, SHARE_SOME);
    }
    sweep_finish(&sweep, 1U << TALLY_RING_LAPS);
}

static void only_legal_algorithms_are_chosen(void **state UNUSED)
{
    for (int collective = 0; collective < COLLECTIVE_COUNT; collective++)
        for (int access = 0; access < ACCESS_COUNT; access++)
            assert_true(is_legal(collective, direct_choose(collective, access), access));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_size_and_method),
        cmocka_unit_test(every_root_and_kind_of_memory),
        cmocka_unit_test(a_full_node),
        cmocka_unit_test(only_legal_algorithms_are_chosen),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
