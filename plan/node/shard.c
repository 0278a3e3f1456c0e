#include "plan/node/shard.h"

void shard_measure(const struct shard *shard, struct range range)
{
    if (!shard->blocks)
        measure_set_parts(shard->b, shard->first_part + range.first, range.end - range.first);
    else if (range.end - range.first == 1)
        measure_set_block(shard->b, SIDE_INPUT, shard->blocks[range.first]);
    else
        measure_set_blocks(shard->b, range.end - range.first);
}

/* The start of a range that lies in one piece in the ranks' buffers. */
static struct range shard_run(const struct shard *shard, uint32_t first, uint32_t end)
{
    return (struct range){first, shard->blocks ? first + 1 : end};
}

struct range shard_range(const struct shard *shard, uint32_t place, uint32_t places)
{
    uint32_t first = place / places * places;
    if (!shard->starts)
        return (struct range){first, first + places};
    return (struct range){shard->starts[first], shard->starts[first + places]};
}

/* Whether a node's partial result is the input of its only rank, as that stands. */
static bool node_passes_input(const struct node_builder *b, uint32_t node)
{
    return !b->shape->scaled_inputs && placement_members(b->shape->placement, node) == 1;
}

static bool partials_are_wide(const struct node_builder *b)
{
    return b->shape->widening > 1;
}

/* What a node has to give: its own ranks' partial result, or that of a larger subtree. */
static struct value shard_receive(const struct shard *shard, struct range range, uint32_t node,
                                  uint32_t level, bool own_ranks)
{
    struct node_builder *b = shard->b;
    bool wide = partials_are_wide(b) && !(own_ranks && node_passes_input(b, node));
    shard_measure(shard, range);
    return value_receive(b, value_scratch(b, wide), shard_label(shard, node, level));
}

/* A step's inputs have one width, so this widens the narrower. The measure is the pair's. */
static struct sum sum_of_pair(struct node_builder *b, struct value own, struct value other,
                              bool own_is_right, uint32_t first)
{
    struct sum sum = {.first = first};
    sum.pair[own_is_right] = own;
    sum.pair[!own_is_right] = other;
    if (own.wide != other.wide) {
        struct value *narrow = &sum.pair[sum.pair[0].wide], wide = value_local(b, true);
        source_write(b, &(struct source){narrow, 1, STEP_REDUCE, STEP_TO_PARTIAL, PLAN_HOST}, &wide,
                     NULL);
        *narrow = wide;
    }
    return sum;
}

void pair_write(struct node_builder *b, const struct sum *sum, uint32_t first, uint8_t flags,
                struct value *room, const struct sinks *sinks)
{
    struct value inputs[2] = {value_after(b, sum->pair[0], first - sum->first),
                              value_after(b, sum->pair[1], first - sum->first)};
    flags |= partials_are_wide(b) && !inputs[0].wide ? 0 : STEP_FROM_PARTIALS;
    source_write(b, &(struct source){inputs, 2, STEP_REDUCE, flags, PLAN_HOST}, room, sinks);
}

static void inputs_write(const struct shard *shard, struct range range, struct value *room)
{
    struct node_builder *b = shard->b;
    struct value inputs[MAX_LOCAL_RANKS], start = *room;
    for (struct range run = {0, range.first}; run.end < range.end;) {
        run = shard_run(shard, run.end, range.end);
        shard_measure(shard, run);
        uint32_t block = shard->blocks ? shard->blocks[run.first] : 0;
        struct value piece = value_after(b, start, run.first - range.first);
        if (node_passes_input(b, b->self)) {
            value_write(b, value_of(b, SIDE_INPUT, 0, block), &piece, NULL);
        } else {
            struct source source = source_of_inputs(b, block, inputs);
            source.flags = STEP_TO_PARTIAL;
            source_write(b, &source, &piece, NULL);
        }
        room->ready = (uint16_t)max_u64(room->ready, piece.ready);
    }
}

static struct value sum_write(const struct shard *shard, const struct sum *sum, struct range range,
                              struct value room)
{
    if (sum->of_inputs)
        inputs_write(shard, range, &room);
    else
        pair_write(shard->b, sum, range.first, STEP_TO_PARTIAL, &room, NULL);
    shard_measure(shard, range);
    return room;
}

/* To be sent, and to be kept on the GPU too. */
static struct value sum_take_twice(const struct shard *shard, const struct sum *sum,
                                   struct range range)
{
    shard_measure(shard, range);
    struct value room = value_scratch(shard->b, partials_are_wide(shard->b));
    room.has_twin = true;
    room.twin = value_local(shard->b, room.wide).ref.block;
    return sum_write(shard, sum, range, room);
}

struct value sum_take(const struct shard *shard, const struct sum *sum, struct range range,
                      bool sent)
{
    struct node_builder *b = shard->b;
    bool passes = sum->of_inputs && node_passes_input(b, b->self);
    shard_measure(shard, range);
    if (passes && !sent && shard_run(shard, range.first, range.end).end == range.end)
        return value_fetch(
            b, value_of(b, SIDE_INPUT, 0, shard->blocks ? shard->blocks[range.first] : 0));
    return sum_write(shard, sum, range,
                     (sent ? value_scratch : value_local)(b, partials_are_wide(b) && !passes));
}

struct sum shard_fold(const struct shard *shard, struct range all)
{
    struct node_builder *b = shard->b;
    struct sum sum = {.of_inputs = true};
    if (!tree_pairs_node(&shard->tree, b->self))
        return sum;
    bool holds = tree_is_holder(&shard->tree, b->self);
    struct value own = sum_take(shard, &sum, all, !holds);
    if (holds)
        return sum_of_pair(b, own, shard_receive(shard, all, tree_mate(b->self), LEVEL_FOLD, true),
                           b->self & 1, 0);
    value_send(b, own, shard_label(shard, tree_mate(b->self), LEVEL_FOLD));
    return sum;
}

struct sum shard_swap(const struct shard *shard, const struct sum *sum, uint32_t height,
                      struct range given, struct range kept)
{
    struct node_builder *b = shard->b;
    uint32_t partner = tree_partner(&shard->tree, b->self, height), level = LEVEL_TREE + height;
    /* What is sent is slow to read again: for a GPU in host memory, for a CPU in the daemon's
     * cache. */
    bool is_gpu = b->shape->actor == NODE_GPU_RANK;
    bool takes_again =
        kept.first != given.first || kept.end != given.end ||
        (b->shape->actor != NODE_DAEMON && sum->of_inputs && node_passes_input(b, b->self));
    struct value own = is_gpu && !takes_again ? sum_take_twice(shard, sum, given)
                                              : sum_take(shard, sum, given, true);
    value_send(b, own, shard_label(shard, partner, level));
    builder_follow_send(b);
    if (takes_again)
        own = sum_take(shard, sum, kept, false);
    else if (own.has_twin)
        own = value_twin(b, own);
    struct value other = shard_receive(shard, kept, partner, level,
                                       !height && !tree_pairs_node(&shard->tree, partner));
    return sum_of_pair(b, own, other, tree_leaf(&shard->tree, b->self) >> height & 1, kept.first);
}

uint32_t shard_place(const struct shard *shard, uint32_t node)
{
    return tree_mirror(&shard->tree, tree_leaf(&shard->tree, node));
}

struct sum shard_halve(const struct shard *shard, struct sum sum)
{
    uint32_t place = shard_place(shard, shard->b->self);
    for (uint32_t height = 0; height < shard->tree.height; height++) {
        uint32_t places = shard->tree.leaves >> (height + 1);
        sum = shard_swap(shard, &sum, height, shard_range(shard, place ^ places, places),
                         shard_range(shard, place, places));
    }
    return sum;
}

struct sum shard_collect(const struct shard *shard, struct range unit)
{
    struct node_builder *b = shard->b;
    struct value stack[32];
    struct sum sum = {.of_inputs = true};
    struct value own = sum_take(shard, &sum, unit, false);
    for (uint32_t node = 0, depth = 0; node < b->nodes; node++) {
        stack[depth++] = node == b->self ? own : shard_receive(shard, unit, node, LEVEL_FOLD, true);
        if (tree_pairs_node(&shard->tree, node) && node < tree_mate(node))
            continue;
        uint32_t joins = tree_pairs_node(&shard->tree, node) +
                         (uint32_t)__builtin_ctz(~tree_leaf(&shard->tree, node));
        for (; joins; joins--, depth--) {
            sum = sum_of_pair(b, stack[depth - 2], stack[depth - 1], false, unit.first);
            if (depth > 2 || node + 1 < b->nodes)
                stack[depth - 2] = sum_take(shard, &sum, unit, false);
        }
    }
    return sum;
}
