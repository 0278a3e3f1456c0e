/* allreduce and reduce, whose shards are parts of the one block. */
#include "plan/node/shard.h"

static bool node_receives(const struct node_builder *b, uint32_t node)
{
    return b->traits->party[SIDE_OUTPUT] == PARTY_ALL ||
           b->shape->placement->node_of[b->shape->root] == node;
}

/* Hands the measured result to the node's ranks. */
static struct value result_receive(const struct shard *shard, struct value into, uint32_t node,
                                   uint32_t level)
{
    struct sinks sinks;
    struct value value = value_receive(shard->b, into, shard_label(shard, node, level));
    sinks_of_all(shard->b, &sinks, 0);
    value_write(shard->b, value, NULL, &sinks);
    return value;
}

static void result_write(const struct shard *shard, const struct sum *sum, struct range range,
                         struct value *room)
{
    struct sinks sinks;
    sinks_of_all(shard->b, &sinks, 0);
    shard_measure(shard, range);
    pair_write(shard->b, sum, range.first, 0, room, &sinks);
}

/* Recursive doubling: at each height, two subtrees swap their sums. */
static void reduce_by_doubling(const struct shard *shard)
{
    struct node_builder *b = shard->b;
    struct range all = {0, 1};
    struct sum sum = shard_fold(shard, all);
    uint32_t last = LEVEL_TREE + shard->tree.height;
    if (!tree_is_holder(&shard->tree, b->self)) {
        result_receive(shard, value_scratch(b, false), tree_mate(b->self), last);
        return;
    }
    for (uint32_t height = 0; height < shard->tree.height; height++)
        sum = shard_swap(shard, &sum, height, all, all);
    if (!tree_pairs_node(&shard->tree, b->self)) {
        result_write(shard, &sum, all, NULL);
        return;
    }
    struct value result = value_scratch(b, false);
    result_write(shard, &sum, all, &result);
    value_send(b, result, shard_label(shard, tree_mate(b->self), last));
}

/* Whether a leaf, which has the results of so many places, needs those of its next partner. */
static bool leaf_needs_more(const struct shard *shard, uint32_t node, uint32_t places)
{
    const struct node_builder *b = shard->b;
    uint32_t root = shard_place(shard, b->shape->placement->node_of[b->shape->root]);
    return b->traits->party[SIDE_OUTPUT] == PARTY_ALL ||
           !((shard_place(shard, node) ^ root) & (2 * places - 1));
}

/* The results double their way back. Returns when all have come. */
static uint16_t results_spread(const struct shard *shard, struct value results)
{
    struct node_builder *b = shard->b;
    uint32_t place = shard_place(shard, b->self), level = LEVEL_TREE + shard->tree.height;
    for (uint32_t height = shard->tree.height, places = 1; height--; places *= 2, level++) {
        uint32_t partner = tree_partner(&shard->tree, b->self, height);
        struct range own = shard_range(shard, place, places);
        struct range other = shard_range(shard, place ^ places, places);
        shard_measure(shard, own);
        if (leaf_needs_more(shard, partner, places))
            value_send(b, value_after(b, results, own.first), shard_label(shard, partner, level));
        shard_measure(shard, other);
        if (leaf_needs_more(shard, b->self, places))
            results.ready =
                result_receive(shard, value_after(b, results, other.first), partner, level).ready;
    }
    return results.ready;
}

static void reduce_by_halving(const struct shard *shard)
{
    struct node_builder *b = shard->b;
    struct range all = {0, shard->tree.leaves};
    struct sum sum = shard_fold(shard, all);
    uint32_t last = LEVEL_TREE + 2 * shard->tree.height;
    shard_measure(shard, all);
    struct value results = value_scratch(b, false);
    if (!tree_is_holder(&shard->tree, b->self)) {
        if (node_receives(b, b->self))
            result_receive(shard, results, tree_mate(b->self), last);
        return;
    }
    sum = shard_halve(shard, sum);
    struct range own = shard_range(shard, shard_place(shard, b->self), 1);
    struct value finished = value_after(b, results, own.first);
    result_write(shard, &sum, own, &finished);
    results.ready = finished.ready;
    results.ready = results_spread(shard, results);
    shard_measure(shard, all);
    if (tree_pairs_node(&shard->tree, b->self) && node_receives(b, tree_mate(b->self)))
        value_send(b, results, shard_label(shard, tree_mate(b->self), last));
}

/* Each node finishes one part and hands it out, so it sends and receives under twice the shard. */
static void reduce_directly(const struct shard *shard)
{
    struct node_builder *b = shard->b;
    struct sum sum = {.of_inputs = true};
    for (uint32_t i = 1; i < b->nodes; i++) {
        uint32_t node = (b->self + i) % b->nodes;
        value_send(b, sum_take(shard, &sum, (struct range){node, node + 1}, true),
                   shard_label(shard, node, LEVEL_FOLD));
    }
    builder_follow_send(b);
    struct range own = {b->self, b->self + 1};
    sum = shard_collect(shard, own);
    struct value result = value_scratch(b, false);
    result_write(shard, &sum, own, &result);
    for (uint32_t i = 1; i < b->nodes; i++)
        if (node_receives(b, (b->self + i) % b->nodes))
            value_send(b, result, shard_label(shard, (b->self + i) % b->nodes, LEVEL_TREE));
    for (uint32_t node = 0; node_receives(b, b->self) && node < b->nodes; node++) {
        shard_measure(shard, (struct range){node, node + 1});
        if (node != b->self)
            result_receive(shard, value_scratch(b, false), node, LEVEL_TREE);
    }
}

void node_reduce(struct node_builder *b)
{
    if (b->nodes == 1) {
        struct sinks sinks;
        sinks_of_all(b, &sinks, 0);
        inputs_reduce(b, 0, &sinks);
        return;
    }
    struct shard shard = {.b = b, .tree = tree_of(b->nodes, b->wave)};
    enum node_algorithm algorithm = b->shape->algorithm;
    uint32_t parts = algorithm == NODE_SMALL    ? 1
                     : algorithm == NODE_DIRECT ? b->nodes
                                                : shard.tree.leaves;
    if (algorithm == NODE_SCALABLE)
        b->plan->layout.waves = tree_turns(b->nodes);
    b->plan->layout.parts = b->plan->layout.waves * b->shards * parts;
    /* Rounding up so many parts must not make a shard larger than its share of a round. */
    b->plan->layout.alignment = parts <= 2048 ? 16 : 4;
    for (uint32_t index = 0; index < b->shards; index++) {
        builder_act(b, index);
        shard.first_part = (b->wave * b->shards + index) * parts;
        /* The first shard of a small call is its signature check too. */
        shard.index = algorithm != NODE_SMALL || index;
        (algorithm == NODE_SMALL    ? reduce_by_doubling
         : algorithm == NODE_DIRECT ? reduce_directly
                                    : reduce_by_halving)(&shard);
    }
}
