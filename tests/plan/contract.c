/* What each output must hold. Shares no code with the planner or the executor. */
#include "tests/plan/memory.h"

uint64_t contract_factor(uint32_t rank)
{
    return 1000 + (uint64_t)rank;
}

/* The formula of a reduction that starts from ranks' elements, ends the tree, both or neither. */
static struct formula formula_at(const struct scenario *scenario, bool bottom, bool top)
{
    coll_dtype dtype = scenario->dtype;
    bool short_range =
        dtype == COLL_FLOAT16 || dtype == COLL_FLOAT8_E4M3 || dtype == COLL_FLOAT8_E5M2;
    bool rounds = scenario->op != COLL_MIN && scenario->op != COLL_MAX;
    bool wide = !scenario->narrow_partials && rounds && (short_range || dtype == COLL_BFLOAT16);
    bool average = scenario->op == COLL_AVG;
    struct formula formula = {.dtype = dtype,
                              .op = average || scenario->op == COLL_PREMUL_SUM ? COLL_SUM
                                                                               : scenario->op,
                              .width = wide && !top ? 4 : (uint32_t)dtype_size(dtype)};
    /* An average must stay finite, so a type with a short range never holds a bare sum. */
    if (average && (short_range && !wide ? bottom : top))
        formula.divisor = scenario->size;
    formula.saturate = average && dtype == COLL_FLOAT16 && formula.width == 2;
    return formula;
}

static struct term node_term(const struct world *world, uint32_t node, uint32_t block)
{
    const struct placement *placement = &world->placement;
    struct term inputs[MAX_LOCAL_RANKS];
    uint64_t factors[MAX_LOCAL_RANKS];
    uint32_t count = placement_members(placement, node);
    for (uint32_t member = 0; member < count; member++) {
        uint32_t rank = placement_ranks(placement, node)[member];
        inputs[member] = term_of_input(rank, block, world->scenario->dtype);
        factors[member] = contract_factor(rank);
    }
    struct formula formula = formula_at(world->scenario, true, placement->node_count == 1);
    formula.factors = world->scenario->op == COLL_PREMUL_SUM ? factors : NULL;
    return term_reduce(inputs, count, &formula);
}

/* Level by level: the first pairs up just enough nodes to leave a power of two, the others all. */
static struct term tree_term(struct world *world, uint32_t block)
{
    uint32_t count = world->placement.node_count;
    struct term *level = world_allocate(world, count, sizeof *level);
    for (uint32_t node = 0; node < count; node++)
        level[node] = node_term(world, node, block);
    while (count > 1) {
        uint32_t left = 1;
        while (2 * left < count)
            left *= 2;
        uint32_t pairs = count - left;
        struct formula formula = formula_at(world->scenario, false, left == 1);
        for (uint32_t i = 0; i < left; i++)
            level[i] = i < pairs ? term_reduce(&level[2 * i], 2, &formula) : level[i + pairs];
        count = left;
    }
    return level[0];
}

static struct term expected_term(struct world *world, uint32_t rank, uint32_t block)
{
    const struct scenario *scenario = world->scenario;
    switch (scenario->collective) {
    case COLLECTIVE_ALLREDUCE:
    case COLLECTIVE_REDUCE:
        if (!world->total.width)
            world->total = tree_term(world, 0);
        return world->total;
    case COLLECTIVE_REDUCE_SCATTER:
    case COLLECTIVE_REDUCE_SCATTERV:
        return tree_term(world, rank);
    case COLLECTIVE_BROADCAST:
    case COLLECTIVE_TRANSFER:
        return term_of_input(scenario->root, 0, scenario->dtype);
    case COLLECTIVE_SCATTER:
    case COLLECTIVE_SCATTERV:
        return term_of_input(scenario->root, rank, scenario->dtype);
    case COLLECTIVE_ALLTOALL:
    case COLLECTIVE_ALLTOALLV:
        return term_of_input(block, rank, scenario->dtype);
    default:
        return term_of_input(block, 0, scenario->dtype);
    }
}

static enum verdict term_judge(struct term found, struct term expected)
{
    if (found.operands != expected.operands)
        return VERDICT_CONTRIBUTIONS;
    if (found.order != expected.order)
        return VERDICT_ORDER;
    if (found.width != expected.width)
        return VERDICT_WIDTH;
    if (found.arithmetic != expected.arithmetic)
        return VERDICT_ARITHMETIC;
    return found.position ? VERDICT_MISPLACED : VERDICT_CORRECT;
}

void contract_check_output(struct world *world, const struct rank *rank)
{
    const struct view *view = &rank->views->of[BUFFER_OUTPUT];
    size_t element = dtype_size(world->scenario->dtype);
    for (uint32_t block = 0; block < view->shape.blocks; block++) {
        uint64_t bytes = shape_count(&view->shape, block) * element;
        if (!bytes)
            continue;
        const char *address = view->base + shape_offset(&view->shape, block) * element;
        enum verdict verdict = term_judge(memory_peek(world, address, bytes),
                                          expected_term(world, rank->number, block));
        if (verdict)
            world_fail(world, verdict, "block %u of rank %u's output is wrong", block,
                       rank->number);
        world->outcome->tallies[TALLY_BLOCKS]++;
    }
}
