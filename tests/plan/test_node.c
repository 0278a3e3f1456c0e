/* The daemon lane: every node's plan, with its members' staging beside it. */
#include "tests/plan/expect.h"

#define MOST_RANKS 33
#define EVERY_TALLY ((1U << TALLY_MUTATIONS) - 1)

static bool collective_fits(enum collective collective, uint32_t size)
{
    return collective != COLLECTIVE_TRANSFER || size == 2;
}

/* All that the caller does not go on to set is drawn at random. */
static struct scenario draw(const struct sweep *sweep, enum collective collective, uint32_t size)
{
    struct scenario scenario = {.collective = collective, .size = size, .seed = sweep_seed(sweep)};
    scenario_draw_call(&scenario);
    scenario.algorithm = (unsigned)scenario_pick(&scenario, "algorithm", 0, 2);
    scenario.layout = scenario_pick(&scenario, "layout", 0, LAYOUT_COUNT);
    scenario.per_node = 2 + (uint32_t)scenario_pick(&scenario, "per node", 0, size / 3 + 1);
    scenario.devices = scenario_pick(&scenario, "devices", 0, DEVICES_COUNT);
    scenario.in_place = scenario_pick(&scenario, "in place", UINT64_MAX, SHARE_COUNT);
    scenario.staged = scenario_pick(&scenario, "staged", UINT64_MAX, SHARE_COUNT);
    return scenario;
}

static void every_size_layout_and_algorithm(void **state UNUSED)
{
    struct sweep sweep = {0};
    for (uint32_t size = 1; size <= MOST_RANKS; size++) {
        for (int collective = 0; collective < COLLECTIVE_COUNT; collective++) {
            for (unsigned i = 0; collective_fits(collective, size) && i < 2 * LAYOUT_COUNT; i++) {
                struct scenario scenario = draw(&sweep, collective, size);
                scenario.algorithm = i % 2;
                scenario.layout = i / 2;
                sweep_prove(&sweep, &scenario);
            }
        }
    }
    sweep_finish(&sweep, EVERY_TALLY);
}

static void every_kind_of_memory(void **state UNUSED)
{
    enum { KINDS = DEVICES_COUNT * SHARE_COUNT * SHARE_COUNT };
    struct sweep sweep = {0};
    for (uint32_t size = 1; size <= 7; size++) {
        for (int collective = 0; collective < COLLECTIVE_COUNT; collective++) {
            for (unsigned i = 0; collective_fits(collective, size) && i < 2 * KINDS; i++) {
                struct scenario scenario = draw(&sweep, collective, size);
                scenario.algorithm = i / KINDS;
                scenario.devices = i % DEVICES_COUNT;
                scenario.in_place = i / DEVICES_COUNT % SHARE_COUNT;
                scenario.staged = i / DEVICES_COUNT / SHARE_COUNT % SHARE_COUNT;
                sweep_prove(&sweep, &scenario);
            }
        }
    }
    sweep_finish(&sweep, EVERY_TALLY);
}

static void every_root(void **state UNUSED)
{
    struct sweep sweep = {0};
    for (uint32_t size = 1; size <= 12; size++) {
        for (int collective = 0; collective < COLLECTIVE_COUNT; collective++) {
            bool wanted = collective_is_rooted(&collective_traits[collective]) &&
                          collective_fits(collective, size);
            for (unsigned i = 0; wanted && i < 2 * LAYOUT_COUNT * size; i++) {
                struct scenario scenario = draw(&sweep, collective, size);
                scenario.algorithm = i % 2;
                scenario.layout = i / 2 % LAYOUT_COUNT;
                scenario.root = i / 2 / LAYOUT_COUNT;
                sweep_prove(&sweep, &scenario);
            }
        }
    }
    sweep_finish(&sweep, EVERY_TALLY);
}

static void every_arithmetic(void **state UNUSED)
{
    static const enum collective reductions[] = {COLLECTIVE_ALLREDUCE, COLLECTIVE_REDUCE,
                                                 COLLECTIVE_REDUCE_SCATTER,
                                                 COLLECTIVE_REDUCE_SCATTERV};
    struct sweep sweep = {0};
    for (unsigned pair = 0; pair < DTYPE_COUNT * OP_COUNT; pair++) {
        struct signature signature = {.dtype = pair % DTYPE_COUNT, .op = pair / DTYPE_COUNT};
        struct error err;
        if (signature_validate(&signature, 1, &err))
            continue;
        for (unsigned i = 0; i < 4 * LAYOUT_COUNT * ARRAY_SIZE(reductions); i++) {
            struct scenario scenario = draw(&sweep, reductions[i / 4 / LAYOUT_COUNT], 5);
            scenario.dtype = signature.dtype;
            scenario.op = signature.op;
            scenario.algorithm = i % 2;
            scenario.narrow_partials = i / 2 % 2;
            scenario.layout = i / 4 % LAYOUT_COUNT;
            sweep_prove(&sweep, &scenario);
        }
    }
    sweep_finish(&sweep, 1U << TALLY_TRANSFERS);
}

/* Around the limit of a kernel's operands, and at that of a node's ranks. */
static void crowded_nodes(void **state UNUSED)
{
    static const uint32_t is_incast[] = {31, 32, 33, 34, 256};
    static const enum collective collectives[] = {COLLECTIVE_ALLREDUCE, COLLECTIVE_BROADCAST};
    struct sweep sweep = {0};
    for (size_t incast = 0; incast < ARRAY_SIZE(is_incast); incast++) {
        for (unsigned i = 0; i < 8 * DEVICES_COUNT; i++) {
            struct scenario scenario =
                draw(&sweep, collectives[i % 2], is_incast[incast] + i / 2 % 2);
            scenario.layout = LAYOUT_BLOCKS;
            scenario.per_node = is_incast[incast];
            scenario.devices = i / 8;
            sweep_prove(&sweep, &scenario);
        }
    }
    sweep_finish(&sweep, EVERY_TALLY);
}

static void signature_check(void **state UNUSED)
{
    static const uint32_t large[] = {100, 1023, 1025, 4096};
    struct sweep sweep = {0};
    for (uint32_t i = 0; i < MOST_RANKS + ARRAY_SIZE(large); i++) {
        for (int in_place = SHARE_NONE; in_place <= SHARE_ALL; in_place++) {
            struct scenario scenario = {.subject = SUBJECT_SIGNATURE_CHECK,
                                        .collective = COLLECTIVE_ALLREDUCE,
                                        .size = i < MOST_RANKS ? i + 1 : large[i - MOST_RANKS],
                                        .layout = LAYOUT_ONE_EACH,
                                        .in_place = in_place,
                                        .dtype = COLL_UINT64,
                                        .op = COLL_MAX,
                                        .count = 7,
                                        .chunk = 8,
                                        .seed = sweep_seed(&sweep)};
            sweep_prove(&sweep, &scenario);
        }
    }
    sweep_finish(&sweep, 1U << TALLY_TRANSFERS);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_size_layout_and_algorithm),
        cmocka_unit_test(every_kind_of_memory),
        cmocka_unit_test(every_root),
        cmocka_unit_test(every_arithmetic),
        cmocka_unit_test(crowded_nodes),
        cmocka_unit_test(signature_check),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
