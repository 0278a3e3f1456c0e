/*
 * Reductions across nodes. Each node first reduces its ranks, in rank order, to a partial result.
 * All algorithms then combine the partials in one tree, so that they give the same bits: with
 * 2^k + r nodes, the first 2r pair up, and the 2^k results are the leaves of a perfect binary tree.
 *
 * Partials of narrow floats are usually wide: they hold float32, so that a result is rounded once.
 * Inputs and finished values lose nothing in their own type, and travel in that.
 */
#include "kernels/reduce.h"
#include "plan/node/value.h"

enum { TAG_FOLD, TAG_RESULT, TAG_LEVEL };

static uint32_t tree_leaves(const struct node_builder *b)
{
    return (uint32_t)power_of_two_floor(b->nodes);
}

static uint32_t tree_pairs(const struct node_builder *b)
{
    return b->nodes - tree_leaves(b);
}

static bool node_is_paired(const struct node_builder *b, uint32_t node)
{
    return node < 2 * tree_pairs(b);
}

static uint32_t node_leaf(const struct node_builder *b, uint32_t node)
{
    return node_is_paired(b, node) ? node / 2 : node - tree_pairs(b);
}

/* The node that holds a leaf: of a pair, the second. */
static uint32_t leaf_node(const struct node_builder *b, uint32_t leaf)
{
    return leaf < tree_pairs(b) ? 2 * leaf + 1 : leaf + tree_pairs(b);
}

/*
 * Finds where the members' inputs can be reduced, and brings them there. Ranks that share a GPU get
 * one fused kernel. A rank alone on its GPU would wait for the daemon's kernel to get a time slice
 * there, but not for a copy, so all other cases go to the CPU.
 */
static int16_t gather_inputs(struct node_builder *b, uint32_t block, struct value *inputs)
{
    int16_t device = b->shape->devices[SIDE_INPUT][0];
    if (b->members >= KERNEL_MAX_OPERANDS || (b->members == 1 && b->nodes > 1))
        device = PLAN_HOST;
    for (uint32_t member = 0; member < b->members; member++) {
        inputs[member] = value_input(b, member, block);
        if (inputs[member].device != device)
            device = PLAN_HOST;
    }
    for (uint32_t member = 0; device == PLAN_HOST && member < b->members; member++)
        inputs[member] = value_on_host(b, inputs[member]);
    return device;
}

/* Reduces straight into the sinks on the device, and through scratch into the others. */
static void reduce_into(struct node_builder *b, int16_t device, const struct value *inputs,
                        uint32_t count, const struct sinks *sinks, uint8_t flags)
{
    struct value outputs[MAX_LOCAL_RANKS + 1];
    struct sinks others = {.count = 0};
    uint32_t near = 0;
    for (uint32_t i = 0; i < sinks->count; i++) {
        if (sinks->values[i].device == device)
            outputs[1 + near++] = sinks->values[i];
        else
            others.values[others.count++] = sinks->values[i];
    }
    if (others.count) {
        outputs[0] = value_scratch(b);
        value_deliver(b, value_reduce(b, device, inputs, count, outputs, near + 1, flags), &others);
    } else if (near) {
        value_reduce(b, device, inputs, count, outputs + 1, near, flags);
    }
}

static void reduce_locally(struct node_builder *b, uint32_t block, const struct sinks *sinks)
{
    struct value inputs[MAX_LOCAL_RANKS];
    int16_t device = gather_inputs(b, block, inputs);
    reduce_into(b, device, inputs, b->members, sinks, 0);
}

/* Whether the node's partial result is the input of its only rank, as that stands. */
static bool node_passes_input(const struct node_builder *b, uint32_t node)
{
    return !b->shape->scaled_inputs && placement_members(b->shape->placement, node) == 1;
}

static struct value node_partial(struct node_builder *b, uint32_t block)
{
    struct value inputs[MAX_LOCAL_RANKS];
    int16_t device = gather_inputs(b, block, inputs);
    if (node_passes_input(b, b->self))
        return inputs[0];
    struct value partial = value_scratch_for_partial(b);
    return value_reduce(b, device, inputs, b->members, &partial, 1, STEP_TO_PARTIAL);
}

/* For a partial result that is only sent: a lone rank's can stay on its GPU. */
static struct value node_partial_in_reach(struct node_builder *b, uint32_t block)
{
    if (node_passes_input(b, b->self))
        return value_in_reach(b, value_input(b, 0, block));
    return node_partial(b, block);
}

/* A step's inputs have one width, so this widens the narrower. Returns the step's flags. */
static uint8_t pair_match_widths(struct node_builder *b, struct value pair[2])
{
    if (pair[0].wide != pair[1].wide) {
        struct value *narrow = &pair[pair[0].wide], wide = value_scratch_for_partial(b);
        *narrow = value_reduce(b, PLAN_HOST, narrow, 1, &wide, 1, STEP_TO_PARTIAL);
    }
    return b->shape->wide_partials && !pair[0].wide ? 0 : STEP_FROM_PARTIALS;
}

static struct value combine(struct node_builder *b, struct value pair[2])
{
    uint8_t flags = pair_match_widths(b, pair) | STEP_TO_PARTIAL;
    struct value sum = value_scratch_for_partial(b);
    return value_reduce(b, PLAN_HOST, pair, 2, &sum, 1, flags);
}

static struct value combine_last(struct node_builder *b, struct value pair[2], struct value into)
{
    uint8_t flags = pair_match_widths(b, pair);
    return value_reduce(b, PLAN_HOST, pair, 2, &into, 1, flags);
}

static void combine_into_sinks(struct node_builder *b, struct value pair[2],
                               const struct sinks *sinks)
{
    uint8_t flags = pair_match_widths(b, pair);
    reduce_into(b, PLAN_HOST, pair, 2, sinks, flags);
}

/* The partial result of that node's own ranks. */
static struct value receive_partial(struct node_builder *b, uint32_t node, uint32_t tag)
{
    bool wide = b->shape->wide_partials && !node_passes_input(b, node);
    return value_receive(b, wide ? value_scratch_for_partial(b) : value_scratch(b), node, tag);
}

/* That of the subtree with so many leaves, from a node that holds one of them. */
static struct value receive_subtree(struct node_builder *b, uint32_t node, uint32_t leaves,
                                    uint32_t tag)
{
    if (leaves == 1 && !node_is_paired(b, node))
        return receive_partial(b, node, tag);
    return value_receive(b, value_scratch_for_partial(b), node, tag);
}

/* Recursive doubling: at each level, two subtrees swap their sums. Every node gets the result. */
static struct value allreduce_doubling(struct node_builder *b, struct value partial,
                                       struct value destination)
{
    bool paired = node_is_paired(b, b->self);
    if (paired && b->self % 2 == 0) {
        value_send(b, partial, b->self + 1, TAG_FOLD);
        return value_receive(b, destination, b->self + 1, TAG_RESULT);
    }
    if (paired)
        partial = combine(b, (struct value[]){receive_partial(b, b->self - 1, TAG_FOLD), partial});
    uint32_t leaf = node_leaf(b, b->self);
    for (uint32_t bit = 1; bit < tree_leaves(b); bit *= 2) {
        uint32_t partner = leaf_node(b, leaf ^ bit);
        bool right = leaf & bit;
        struct value pair[2];
        value_send(b, partial, partner, TAG_LEVEL + bit);
        pair[right] = partial;
        pair[!right] = receive_subtree(b, partner, bit, TAG_LEVEL + bit);
        partial = 2 * bit < tree_leaves(b) ? combine(b, pair) : combine_last(b, pair, destination);
    }
    if (paired)
        value_send(b, partial, b->self - 1, TAG_RESULT);
    return partial;
}

static struct value partial_of(struct node_builder *b, uint32_t node, struct value own,
                               uint32_t tag)
{
    return node == b->self ? own : receive_partial(b, node, tag);
}

/* Receives every other node's partial and evaluates the tree here, up to the root's two halves. */
static void collect_halves(struct node_builder *b, struct value own, uint32_t tag,
                           struct value halves[2])
{
    struct value stack[32];
    uint32_t depth = 0;
    for (uint32_t leaf = 0; leaf < tree_leaves(b); leaf++) {
        uint32_t node = leaf_node(b, leaf);
        if (leaf < tree_pairs(b)) {
            struct value left = partial_of(b, node - 1, own, tag);
            stack[depth++] = combine(b, (struct value[]){left, partial_of(b, node, own, tag)});
        } else {
            stack[depth++] = partial_of(b, node, own, tag);
        }
        for (uint32_t bit = 1; (leaf & bit) && 2 * bit < tree_leaves(b); bit *= 2) {
            depth--;
            stack[depth - 1] = combine(b, &stack[depth - 1]);
        }
    }
    halves[0] = stack[0];
    halves[1] = stack[1];
}

static bool node_receives(const struct node_builder *b, uint32_t node)
{
    return b->traits->party[SIDE_OUTPUT] == PARTY_ALL ||
           b->shape->placement->node_of[b->shape->root] == node;
}

/* Finishes this node's part. Returns it in host memory, and makes the destination wait for it. */
static struct value combine_part(struct node_builder *b, struct value halves[2],
                                 struct value *destination)
{
    bool on_host = destination->device == PLAN_HOST;
    struct value into = on_host ? value_part(b, *destination, b->self) : value_scratch(b);
    struct value result = combine_last(b, halves, into);
    destination->ready =
        (on_host ? result : value_copy(b, result, value_part(b, *destination, b->self))).ready;
    return result;
}

/* Each node reduces one part and hands it out, so it sends and receives under twice the message. */
static struct value allreduce_parts(struct node_builder *b, struct value partial,
                                    struct value destination)
{
    b->plan->parts = b->nodes;
    for (uint32_t i = 1; i < b->nodes; i++) {
        uint32_t node = (b->self + i) % b->nodes;
        value_send(b, value_part(b, partial, node), node, TAG_FOLD);
    }
    struct value halves[2];
    collect_halves(b, value_on_host(b, value_part(b, partial, b->self)), TAG_FOLD, halves);
    struct value result = combine_part(b, halves, &destination);
    for (uint32_t i = 1; i < b->nodes; i++)
        if (node_receives(b, (b->self + i) % b->nodes))
            value_send(b, result, (b->self + i) % b->nodes, TAG_RESULT);

    for (uint32_t node = 0; node_receives(b, b->self) && node < b->nodes; node++) {
        if (node == b->self)
            continue;
        struct value part = value_receive(b, value_part(b, destination, node), node, TAG_RESULT);
        destination.ready = (uint8_t)max_u64(destination.ready, part.ready);
    }
    b->measure.part = PLAN_WHOLE;
    return destination;
}

void node_reduce(struct node_builder *b)
{
    struct sinks sinks;
    sinks_of_all(b, &sinks, 0);
    if (b->nodes == 1) {
        reduce_locally(b, 0, &sinks);
        return;
    }
    bool doubling = b->shape->algorithm == NODE_LOGARITHMIC;
    struct value partial = (doubling ? node_partial : node_partial_in_reach)(b, 0);
    struct value destination = (doubling ? value_host_sink : value_network_sink)(b, &sinks);
    value_deliver(b, (doubling ? allreduce_doubling : allreduce_parts)(b, partial, destination),
                  &sinks);
}

void node_allreduce_summary(struct node_builder *b)
{
    struct sinks sinks;
    sinks_of_one(b, &sinks, 0, 0);
    if (b->nodes == 1)
        value_deliver(b, value_input(b, 0, 0), &sinks);
    else
        allreduce_doubling(b, value_input(b, 0, 0), sinks.values[0]);
}

/* Every node sends each partial straight to the rank's node, which evaluates the whole tree. */
static void reduce_scatter_directly(struct node_builder *b)
{
    const struct placement *placement = b->shape->placement;
    for (uint32_t i = 1; i < b->nodes; i++) {
        uint32_t node = (b->self + i) % b->nodes;
        for (uint32_t member = 0; member < placement_members(placement, node); member++)
            value_send(b, node_partial_in_reach(b, placement_ranks(placement, node)[member]), node,
                       member);
    }
    for (uint32_t member = 0; member < b->members; member++) {
        struct sinks sinks;
        struct value halves[2];
        sinks_of_one(b, &sinks, member, 0);
        collect_halves(b, node_partial(b, b->ranks[member]), member, halves);
        combine_into_sinks(b, halves, &sinks);
    }
}

/* The first of a pair leaves all the work to the second. */
static void halving_hand_over(struct node_builder *b)
{
    for (uint32_t rank = 0; rank < b->shape->placement->size; rank++)
        value_send(b, node_partial_in_reach(b, rank), b->self + 1, rank);
    for (uint32_t member = 0; member < b->members; member++) {
        struct sinks sinks;
        sinks_of_one(b, &sinks, member, 0);
        value_receive_for(b, &sinks, b->self + 1, b->ranks[member]);
    }
}

/* In which bits the leaf that finishes a rank's block differs from this node's. */
static uint32_t leaf_difference(const struct node_builder *b, uint32_t rank)
{
    return node_leaf(b, b->shape->placement->node_of[rank]) ^ node_leaf(b, b->self);
}

static void halving_finish(struct node_builder *b, uint32_t rank, struct value halves[2])
{
    const struct placement *placement = b->shape->placement;
    if (placement->node_of[rank] != b->self) {
        value_send(b, combine_last(b, halves, value_scratch(b)), b->self - 1, rank);
        return;
    }
    struct sinks sinks;
    sinks_of_one(b, &sinks, placement->member_of[rank], 0);
    combine_into_sinks(b, halves, &sinks);
}

/* held has this subtree's sum of each block, and then the partner's of those that stay. */
static void halving_level(struct node_builder *b, struct value (*held)[2], uint32_t bit)
{
    uint32_t size = b->shape->placement->size, leaf = node_leaf(b, b->self), mask = 2 * bit - 1;
    uint32_t partner = leaf_node(b, leaf ^ bit);
    bool right = leaf & bit;
    for (uint32_t rank = 0; rank < size; rank++) {
        value_input(b, 0, rank);
        if ((leaf_difference(b, rank) & mask) == bit)
            value_send(b, held[rank][0], partner, rank);
    }
    for (uint32_t rank = 0; rank < size; rank++) {
        if (leaf_difference(b, rank) & mask)
            continue;
        value_input(b, 0, rank);
        held[rank][right] = held[rank][0];
        held[rank][!right] = receive_subtree(b, partner, bit, rank);
        if (2 * bit < tree_leaves(b))
            held[rank][0] = combine(b, held[rank]);
    }
}

/* Recursive halving: at each level, two subtrees divide the blocks that both still hold. */
static void reduce_scatter_halving(struct node_builder *b)
{
    uint32_t size = b->shape->placement->size;
    struct value(*held)[2] = (void *)values_keep(b, 2 * size);
    if (!held)
        return;
    for (uint32_t rank = 0; rank < size; rank++) {
        struct value own = node_partial(b, rank);
        held[rank][0] =
            node_is_paired(b, b->self)
                ? combine(b, (struct value[]){receive_partial(b, b->self - 1, rank), own})
                : own;
    }
    for (uint32_t bit = 1; bit < tree_leaves(b); bit *= 2)
        halving_level(b, held, bit);
    for (uint32_t rank = 0; rank < size; rank++) {
        value_input(b, 0, rank);
        if (!leaf_difference(b, rank))
            halving_finish(b, rank, held[rank]);
    }
}

void node_reduce_scatter(struct node_builder *b)
{
    if (b->nodes == 1) {
        for (uint32_t member = 0; member < b->members; member++) {
            struct sinks sinks;
            sinks_of_one(b, &sinks, member, 0);
            reduce_locally(b, b->ranks[member], &sinks);
        }
    } else if (b->shape->algorithm == NODE_BANDWIDTH) {
        reduce_scatter_directly(b);
    } else if (node_is_paired(b, b->self) && b->self % 2 == 0) {
        halving_hand_over(b);
    } else {
        reduce_scatter_halving(b);
    }
}
