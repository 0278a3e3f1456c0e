/* Samples of large communicators. Calls whose work is quadratic are run smaller, or inspected. */
#include "proto/limits.h"
#include "tests/plan/expect.h"

struct sample {
    enum collective collective;
    enum node_algorithm algorithm;
    uint32_t size;
    enum layout layout;
    uint32_t per_node;
};

static const struct sample samples[] = {
    {COLLECTIVE_ALLREDUCE, NODE_LOGARITHMIC, 4096, LAYOUT_ONE_EACH, 1},
    {COLLECTIVE_ALLREDUCE, NODE_LOGARITHMIC, 4096, LAYOUT_BLOCKS, 8},
    {COLLECTIVE_ALLREDUCE, NODE_LOGARITHMIC, 4095, LAYOUT_UNEVEN, 3},
    {COLLECTIVE_ALLREDUCE, NODE_BANDWIDTH, 4096, LAYOUT_INTERLEAVED, 40},
    {COLLECTIVE_ALLREDUCE, NODE_BANDWIDTH, 1000, LAYOUT_SHUFFLED, 12},
    {COLLECTIVE_REDUCE, NODE_LOGARITHMIC, 3001, LAYOUT_INTERLEAVED, 4},
    {COLLECTIVE_REDUCE, NODE_BANDWIDTH, 2500, LAYOUT_UNEVEN, 24},
    {COLLECTIVE_BROADCAST, NODE_LOGARITHMIC, 4095, LAYOUT_ONE_EACH, 1},
    {COLLECTIVE_BROADCAST, NODE_BANDWIDTH, 4096, LAYOUT_SHUFFLED, 40},
    {COLLECTIVE_GATHER, NODE_LOGARITHMIC, 4096, LAYOUT_BLOCKS, 8},
    {COLLECTIVE_GATHERV, NODE_BANDWIDTH, 2049, LAYOUT_UNEVEN, 8},
    {COLLECTIVE_SCATTER, NODE_BANDWIDTH, 4096, LAYOUT_BLOCKS, 256},
    {COLLECTIVE_SCATTER, NODE_LOGARITHMIC, 4095, LAYOUT_UNEVEN, 8},
    {COLLECTIVE_SCATTERV, NODE_LOGARITHMIC, 2047, LAYOUT_INTERLEAVED, 8},
    {COLLECTIVE_ALLGATHER, NODE_LOGARITHMIC, 260, LAYOUT_INTERLEAVED, 24},
    {COLLECTIVE_ALLGATHERV, NODE_BANDWIDTH, 129, LAYOUT_ONE_EACH, 1},
    {COLLECTIVE_REDUCE_SCATTER, NODE_LOGARITHMIC, 260, LAYOUT_UNEVEN, 24},
    {COLLECTIVE_REDUCE_SCATTERV, NODE_BANDWIDTH, 127, LAYOUT_ONE_EACH, 1},
    {COLLECTIVE_ALLTOALL, NODE_LOGARITHMIC, 96, LAYOUT_BLOCKS, 8},
    {COLLECTIVE_REDUCE_SCATTERV, NODE_LOGARITHMIC, 127, LAYOUT_ONE_EACH, 1},
    {COLLECTIVE_ALLTOALL, NODE_LOGARITHMIC, 67, LAYOUT_ONE_EACH, 1},
    {COLLECTIVE_ALLTOALLV, NODE_BANDWIDTH, 260, LAYOUT_BLOCKS, 256},
};

static void samples_are_correct(void **state UNUSED)
{
    struct sweep sweep = {0};
    for (const struct sample *sample = samples; sample < samples + ARRAY_SIZE(samples); sample++) {
        struct scenario scenario = {.collective = sample->collective,
                                    .algorithm = sample->algorithm,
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

/* The deepest plans: most nodes, some of them paired, and data that must come off a GPU. */
static void stages_fit_at_the_limit(void **state UNUSED)
{
    for (int collective = 0; collective < COLLECTIVE_TRANSFER; collective++) {
        for (unsigned i = 0; i < 4; i++) {
            struct scenario scenario = {.collective = collective,
                                        .algorithm = i % 2,
                                        .size = MAX_RANKS - i / 2,
                                        .layout = LAYOUT_ONE_EACH,
                                        .devices = DEVICES_ONE_GPU,
                                        .dtype = COLL_FLOAT32,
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
        cmocka_unit_test(stages_fit_at_the_limit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
