/* Samples of large communicators. Calls whose work is quadratic are run smaller, or inspected. */
#include "tests/plan/expect.h"

struct sample {
    enum collective collective;
    enum node_algorithm algorithm;
    uint32_t size;
    enum layout layout;
    uint32_t per_node;
};

static const struct sample samples[] = {
    {COLLECTIVE_ALLREDUCE, NODE_SMALL, 2048, LAYOUT_ONE_EACH, 1},
    {COLLECTIVE_ALLREDUCE, NODE_SMALL, 4095, LAYOUT_UNEVEN, 3},
    {COLLECTIVE_ALLREDUCE, NODE_SCALABLE, 2048, LAYOUT_INTERLEAVED, 20},
    {COLLECTIVE_ALLREDUCE, NODE_DIRECT, 300, LAYOUT_SHUFFLED, 12},
    {COLLECTIVE_REDUCE, NODE_SMALL, 3001, LAYOUT_INTERLEAVED, 4},
    {COLLECTIVE_REDUCE, NODE_SCALABLE, 2500, LAYOUT_UNEVEN, 24},
    {COLLECTIVE_BROADCAST, NODE_SMALL, 4095, LAYOUT_ONE_EACH, 1},
    {COLLECTIVE_BROADCAST, NODE_SCALABLE, 4096, LAYOUT_SHUFFLED, 40},
    {COLLECTIVE_GATHER, NODE_SMALL, 4096, LAYOUT_BLOCKS, 8},
    {COLLECTIVE_GATHERV, NODE_SCALABLE, 2049, LAYOUT_UNEVEN, 8},
    {COLLECTIVE_SCATTER, NODE_DIRECT, 4096, LAYOUT_BLOCKS, 64},
    {COLLECTIVE_SCATTER, NODE_SMALL, 4095, LAYOUT_UNEVEN, 8},
    {COLLECTIVE_SCATTERV, NODE_SMALL, 2047, LAYOUT_INTERLEAVED, 8},
    {COLLECTIVE_ALLGATHER, NODE_SMALL, 260, LAYOUT_INTERLEAVED, 24},
    {COLLECTIVE_ALLGATHERV, NODE_SCALABLE, 129, LAYOUT_ONE_EACH, 1},
    {COLLECTIVE_REDUCE_SCATTER, NODE_SMALL, 260, LAYOUT_UNEVEN, 24},
    {COLLECTIVE_REDUCE_SCATTERV, NODE_SCALABLE, 127, LAYOUT_ONE_EACH, 1},
    {COLLECTIVE_ALLTOALL, NODE_SMALL, 96, LAYOUT_BLOCKS, 8},
    {COLLECTIVE_REDUCE_SCATTER, NODE_SCALABLE, 127, LAYOUT_ONE_EACH, 1},
    {COLLECTIVE_ALLTOALL, NODE_SMALL, 67, LAYOUT_ONE_EACH, 1},
    {COLLECTIVE_ALLTOALLV, NODE_SCALABLE, 130, LAYOUT_BLOCKS, 128},
};

static void samples_are_correct(void **state UNUSED)
{
    struct sweep sweep = {0};
    for (const struct sample *sample = samples; sample < samples + ARRAY_SIZE(samples); sample++) {
        struct scenario scenario = {.collective = sample->collective,
                                    .algorithm = sample->algorithm,
                                    .actors = ACTORS_MIXED,
                                    .shards = 8,
                                    .wave_nodes = sample->size / sample->per_node / 4 + 1,
                                    .size = sample->size,
                                    .layout = sample->layout,
                                    .per_node = sample->per_node,
                                    .devices = sweep.runs % DEVICES_COUNT,
                                    .in_place = SHARE_SOME,
                                    .staged = sweep.runs % 2 ? SHARE_SOME : SHARE_NONE,
                                    .seed = sweep_seed(&sweep)};
        scenario_draw_call(&scenario);
        /* A round in which every part has elements, and a short one. */
        scenario.chunk = 256 * PLAN_PART_ALIGNMENT;
        scenario.count = scenario.chunk + 100;
        sweep_prove(&sweep, &scenario);
    }
    sweep_finish(&sweep, 1U << TALLY_TRANSFERS | 1U << TALLY_KERNELS);
}

static void a_large_allreduce_on_nodes_of_8_gpus(void **state UNUSED)
{
    struct sweep sweep = {0};
    struct scenario scenario = {.collective = COLLECTIVE_ALLREDUCE,
                                .actors = NODE_GPU_RANK,
                                .size = 100 * 8,
                                .layout = LAYOUT_BLOCKS,
                                .per_node = 8,
                                .in_place = SHARE_ALL,
                                .dtype = COLL_BFLOAT16,
                                .count = 1024 * MIB};
    CLEANUP(placement_clear) struct placement placement;
    scenario_place(&scenario, &placement);
    scenario_choose(&scenario, &placement, &default_tuning);
    scenario.count = scenario.chunk; /* the other rounds are alike */
    sweep_prove(&sweep, &scenario);
    sweep_finish(&sweep, 1U << TALLY_TRANSFERS);
}

/* The deepest plans: most nodes, some of them paired, and data that must come off a GPU. */
static void stages_and_labels_fit_at_the_limit(void **state UNUSED)
{
    for (int collective = 0; collective < COLLECTIVE_TRANSFER; collective++) {
        for (unsigned i = 0; i < 2 * NODE_ALGORITHMS; i++) {
            struct scenario scenario = {.collective = collective,
                                        .algorithm = i / 2,
                                        .actors = (collective + i) % ACTORS_MIXED,
                                        .shards = 1,
                                        .size = MAX_RANKS - i % 2,
                                        .layout = LAYOUT_ONE_EACH,
                                        .devices = DEVICES_ONE_GPU,
                                        .dtype = COLL_BFLOAT16,
                                        .op = COLL_PREMUL_SUM};
            struct outcome outcome;
            inspect_node(&scenario, 1, &outcome);
            expect_outcome(&scenario, &outcome, VERDICT_CORRECT);
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(samples_are_correct),
        cmocka_unit_test(a_large_allreduce_on_nodes_of_8_gpus),
        cmocka_unit_test(stages_and_labels_fit_at_the_limit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
