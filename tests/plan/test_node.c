/* The node planner: each node's daemon with its members' staging, or else each of its ranks. */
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
    scenario.algorithm = (unsigned)scenario_pick(&scenario, "algorithm", 0, NODE_ALGORITHMS);
    scenario.actors = (unsigned)min_u64(scenario_pick(&scenario, "actors", 0, 6), ACTORS_MIXED);
    scenario.shards = 1 + (uint32_t)scenario_pick(&scenario, "shards", 0, 8);
    scenario.wave_nodes = (uint32_t)scenario_pick(&scenario, "wave nodes", 0, size / 2 + 2);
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
            for (unsigned i = 0;
                 collective_fits(collective, size) && i < NODE_ALGORITHMS * LAYOUT_COUNT; i++) {
                struct scenario scenario = draw(&sweep, collective, size);
                scenario.algorithm = i % NODE_ALGORITHMS;
                scenario.layout = i / NODE_ALGORITHMS;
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
                scenario.actors = i < KINDS ? NODE_DAEMON : ACTORS_MIXED;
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
    static const uint32_t crowds[] = {31, 32, 33, 34, 256};
    static const enum collective collectives[] = {COLLECTIVE_ALLREDUCE, COLLECTIVE_BROADCAST};
    struct sweep sweep = {0};
    for (size_t crowd = 0; crowd < ARRAY_SIZE(crowds); crowd++) {
        for (unsigned i = 0; i < 8 * DEVICES_COUNT; i++) {
            struct scenario scenario = draw(&sweep, collectives[i % 2], crowds[crowd] + i / 2 % 2);
            scenario.layout = LAYOUT_BLOCKS;
            scenario.per_node = crowds[crowd];
            scenario.devices = i / 8;
            /* A run of so many ranks is slow, so only a few scenarios have them. */
            if (crowds[crowd] == MAX_LOCAL_RANKS && i >= 8)
                scenario.actors = NODE_DAEMON;
            if (crowds[crowd] == MAX_LOCAL_RANKS && scenario.actors != NODE_DAEMON)
                scenario.count %= scenario.chunk;
            sweep_prove(&sweep, &scenario);
        }
    }
    sweep_finish(&sweep, EVERY_TALLY & ~(1U << TALLY_WAVES));
}

/* Even nodes have room for many shards, which few random layouts have. */
static void every_count_of_shards_and_waves(void **state UNUSED)
{
    struct sweep sweep = {0};
    for (uint32_t nodes = 2; nodes <= 6; nodes++) {
        for (int collective = 0; collective < COLLECTIVE_TRANSFER; collective++) {
            for (unsigned i = 0; i < 4 * NODE_ALGORITHMS * ACTORS_MIXED; i++) {
                struct scenario scenario = draw(&sweep, collective, 4 * nodes + sweep.runs % 3 / 2);
                scenario.layout = LAYOUT_INTERLEAVED;
                scenario.per_node = (uint32_t)divide_up(scenario.size, nodes);
                scenario.shards = 1 + i % 4;
                scenario.algorithm = i / 4 % NODE_ALGORITHMS;
                scenario.actors = i / 4 / NODE_ALGORITHMS;
                scenario.wave_nodes = 1 + scenario.wave_nodes % nodes;
                sweep_prove(&sweep, &scenario);
            }
        }
    }
    sweep_finish(&sweep, EVERY_TALLY);
}

/* Real sizes cost nothing here, as long as they take few rounds. */
static void the_chosen_methods(void **state UNUSED)
{
    struct sweep sweep = {0};
    for (uint32_t size = 2; size <= 24; size += 1 + size / 6) {
        for (int collective = 0; collective < COLLECTIVE_COUNT; collective++) {
            for (unsigned bits = 1; collective_fits(collective, size) && bits <= 19; bits += 3) {
                struct scenario scenario = draw(&sweep, collective, size);
                if (collective != COLLECTIVE_BARRIER)
                    scenario.count = scenario_pick(&scenario, "real count", 0, 1U << bits);
                CLEANUP(placement_clear) struct placement placement;
                scenario_place(&scenario, &placement);
                scenario_choose(&scenario, &placement, &default_tuning);
                scenario.count = min_u64(scenario.count, 3 * scenario.chunk);
                sweep_prove(&sweep, &scenario);
            }
        }
    }
    sweep_finish(&sweep, 1U << TALLY_TRANSFERS);
}

/* Halves and quarters of the nodes agree among themselves for longest. */
static void different_calls_meet_in_the_first_round(void **state UNUSED)
{
    static const uint64_t patterns[] = {~0x1ULL, ~0x3ULL, ~0x7ULL, ~0xfULL,
                                        0xcccc,  0xf0f0,  ~0xffULL};
    struct sweep sweep = {0};
    for (unsigned i = 0; i < 16 * COLLECTIVE_TRANSFER * COLLECTIVE_TRANSFER; i++) {
        uint32_t nodes = 2 + (uint32_t)(sweep_seed(&sweep) % 15), per_node = 1 + i / 7 % 2;
        struct scenario calls[2];
        for (unsigned j = 0; j < 2; j++, sweep.runs++) {
            calls[j] = draw(&sweep, (j ? i / COLLECTIVE_TRANSFER : i) % COLLECTIVE_TRANSFER,
                            nodes * per_node);
            calls[j].layout = LAYOUT_BLOCKS;
            calls[j].per_node = per_node;
            calls[j].dtype = calls[0].dtype;
            calls[j].count %= 2 * calls[j].chunk;
        }
        uint64_t all = (1U << nodes) - 1, pick = scenario_pick(calls, "pattern", 0, 10);
        calls->dissent = &calls[1];
        calls->dissenters = pick < ARRAY_SIZE(patterns) ? patterns[pick] & all : 0;
        if (!calls->dissenters)
            calls->dissenters = 1 + scenario_pick(calls, "dissenters", 0, all - 1);
        struct outcome outcome;
        simulate(calls, &outcome);
        expect_outcome(calls, &outcome, VERDICT_MISMATCH);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_size_layout_and_algorithm),
        cmocka_unit_test(every_kind_of_memory),
        cmocka_unit_test(every_root),
        cmocka_unit_test(every_arithmetic),
        cmocka_unit_test(crowded_nodes),
        cmocka_unit_test(every_count_of_shards_and_waves),
        cmocka_unit_test(the_chosen_methods),
        cmocka_unit_test(different_calls_meet_in_the_first_round),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
