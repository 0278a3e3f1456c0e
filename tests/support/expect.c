#include "tests/support/expect.h"

#include "tests/support/reference.h"

#include <string.h>

/* How partial results are made and combined. */
struct rules {
    struct reduce_job job;
    uint32_t early_divisor, late_divisor;
    bool wide;
};

static struct rules rules_for(const struct test_rank *self, const struct reduction *reduction)
{
    coll_dtype dtype = reduction->dtype;
    bool sums = reduction->op == COLL_AVG || reduction->op == COLL_PREMUL_SUM;
    bool rounds_early = (self->flags & COLL_ORDER_ANY) && !(self->flags & COLL_FLOAT32_PARTIALS);
    bool wide = dtype_is_narrow(dtype) && !rounds_early;
    /* A sum of these types may overflow though its average would not. */
    bool early = dtype_is_narrow(dtype) && dtype != COLL_BFLOAT16 && !wide;
    uint32_t divisor = reduction->op == COLL_AVG ? (uint32_t)self->size : 0;
    return (struct rules){.job = {.output_count = 1,
                                  .count = reduction->count,
                                  .dtype = dtype,
                                  .op = sums ? COLL_SUM : reduction->op,
                                  .saturate = early && divisor && dtype == COLL_FLOAT16},
                          .early_divisor = early ? divisor : 0,
                          .late_divisor = early ? 0 : divisor,
                          .wide = wide};
}

/* Lists the nodes in the order of their lowest ranks. */
static int nodes_in_order(const struct test_rank *self, int nodes[MAX_NODES])
{
    bool seen[MAX_NODES] = {false};
    int count = 0;
    for (int rank = 0; rank < self->size; rank++) {
        if (!seen[self->nodes[rank]])
            nodes[count++] = self->nodes[rank];
        seen[self->nodes[rank]] = true;
    }
    return count;
}

static void node_reduce(const struct test_rank *self, const struct reduction *reduction, int node,
                        bool last, void *output)
{
    const void *inputs[MAX_COMM_SIZE];
    uint64_t factors[MAX_COMM_SIZE];
    struct rules rules = rules_for(self, reduction);
    struct reduce_job job = rules.job;
    for (int rank = 0; rank < self->size; rank++) {
        if (self->nodes[rank] == node) {
            inputs[job.input_count] = reduction->inputs[rank];
            factors[job.input_count++] = reduction->factors[rank];
        }
    }
    job.inputs = inputs;
    job.outputs = &output;
    job.factors = reduction->op == COLL_PREMUL_SUM ? factors : NULL;
    job.divisor = rules.early_divisor + (last ? rules.late_divisor : 0);
    job.wide_outputs = rules.wide && !last;
    reference_reduce(&job);
}

/* Replaces the first 2 * pairs partials by their pairs' results. Returns how many are left. */
static int partials_pair_up(const struct rules *rules, void **partials, int count, int pairs,
                            void *result)
{
    bool last = count == 2;
    for (int pair = 0; pair < pairs; pair++) {
        struct reduce_job job = rules->job;
        void *output = last ? result : partials[2 * pair];
        job.inputs = (const void *const *)&partials[2 * pair];
        job.input_count = 2;
        job.outputs = &output;
        job.divisor = last ? rules->late_divisor : 0;
        job.wide_inputs = rules->wide;
        job.wide_outputs = rules->wide && !last;
        reference_reduce(&job);
        partials[pair] = output;
    }
    memmove(partials + pairs, partials + 2 * pairs, (size_t)(count - 2 * pairs) * sizeof *partials);
    return count - pairs;
}

void expect_reduction(const struct test_rank *self, const struct reduction *reduction, void *result)
{
    int nodes[MAX_NODES] = {0};
    int count = nodes_in_order(self, nodes);
    if (count <= 1) {
        node_reduce(self, reduction, nodes[0], true, result);
        return;
    }
    size_t room = (reduction->count + 1) * sizeof(uint64_t);
    CLEANUP(free_pointer) uint8_t *space = malloc((size_t)count * room);
    CHECK(space);
    void *partials[MAX_NODES];
    for (int i = 0; i < count; i++) {
        partials[i] = space + (size_t)i * room;
        node_reduce(self, reduction, nodes[i], false, partials[i]);
    }
    struct rules rules = rules_for(self, reduction);
    int leaves = (int)power_of_two_floor((uint64_t)count);
    count = partials_pair_up(&rules, partials, count, count - leaves, result);
    while (count > 1)
        count = partials_pair_up(&rules, partials, count, count / 2, result);
}
