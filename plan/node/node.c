#include "plan/node/value.h"

enum node_algorithm node_choose(const struct tuning *tuning, enum collective collective,
                                const struct placement *placement, uint64_t block_bytes)
{
    struct call_size call = {collective, placement->size, placement->node_count, block_bytes};
    return tuning_switches(tuning, switch_between_nodes(collective), &call) ? NODE_BANDWIDTH
                                                                            : NODE_LOGARITHMIC;
}

static void add_algorithm(struct node_builder *b)
{
    const struct collective_traits *traits = b->traits;
    bool forwards = b->shape->algorithm == NODE_LOGARITHMIC && b->nodes > 1 &&
                    traits->counts == COUNTS_UNIFORM &&
                    (traits->per_rank[SIDE_INPUT] || traits->per_rank[SIDE_OUTPUT]);
    if (traits->reduces)
        (traits->per_rank[SIDE_INPUT] ? node_reduce_scatter : node_reduce)(b);
    else if (traits->per_rank[SIDE_INPUT] || traits->party[SIDE_OUTPUT] != PARTY_ALL)
        (forwards ? node_forward : node_exchange)(b);
    else
        (traits->per_rank[SIDE_OUTPUT] ? node_allgather : node_broadcast)(b);
}

bool plan_node(struct plan *plan, const struct node_shape *shape)
{
    struct node_builder b = {.plan = plan,
                             .shape = shape,
                             .traits = &collective_traits[shape->collective],
                             .nodes = shape->placement->node_count,
                             .self = shape->self,
                             .members = placement_members(shape->placement, shape->self),
                             .ranks = placement_ranks(shape->placement, shape->self)};
    plan_reset(plan);
    struct step wait = {.kind = STEP_WAIT, .flags = STEP_EVERY_ROUND, .tag = COUNTER_FILLED};
    plan_add(plan, &wait, NULL, NULL);
    add_algorithm(&b);
    struct step signal = {.kind = STEP_SIGNAL, .flags = STEP_EVERY_ROUND, .tag = COUNTER_DONE};
    signal.stage = signal.due = b.last_stage + 1;
    plan_add(plan, &signal, NULL, NULL);
    return plan_finish(plan);
}

bool plan_signature_check(struct plan *plan, uint32_t node_count, uint32_t self)
{
    static const int16_t host = PLAN_HOST;
    struct node_shape shape = {.devices = {&host, &host}};
    struct node_builder b = {.plan = plan, .shape = &shape, .nodes = node_count, .self = self};
    plan_reset(plan);
    node_allreduce_summary(&b);
    return plan_finish(plan);
}
