/*
 * Collectives in which every block has one receiver: gather, scatter, alltoall, send.
 *
 * Nodes a and b deal with each other in turn a + b, modulo the nodes, and a wave has some of the
 * turns. So no node is everybody's partner at once, and an alltoall in place has read a block
 * before that is overwritten.
 */
#include "plan/node/value.h"

static bool has(const struct node_builder *b, enum side side, uint32_t rank)
{
    return party_includes(b->traits->party[side], rank, b->shape->root);
}

/* A block between one of this node's members and any rank. */
struct block {
    uint32_t member, other;
};

/* These two make the block the measure. */
static struct value block_input(struct node_builder *b, struct block block)
{
    uint32_t number = collective_block(b->traits, SIDE_INPUT, block.other);
    measure_set_block(b, SIDE_INPUT, number);
    return value_of(b, SIDE_INPUT, block.member, number);
}

static void block_sinks(struct node_builder *b, struct block block, struct sinks *sinks)
{
    sinks_of_one(sinks, block.member, collective_block(b->traits, SIDE_OUTPUT, block.other));
    measure_set_block(b, SIDE_OUTPUT, sinks->block);
}

static void exchange_locally(struct node_builder *b)
{
    for (uint32_t from = 0; from < b->members; from++) {
        builder_act(b, from);
        for (uint32_t i = 1; has(b, SIDE_INPUT, b->ranks[from]) && i <= b->members; i++) {
            struct sinks sinks;
            uint32_t to = (from + i) % b->members;
            if (!has(b, SIDE_OUTPUT, b->ranks[to]))
                continue;
            block_sinks(b, (struct block){to, b->ranks[from]}, &sinks);
            value_write(b, block_input(b, (struct block){from, b->ranks[to]}), NULL, &sinks);
        }
    }
}

/* The ranks of a node that have a buffer: all of them, the root, or none. */
struct party_ranks {
    const uint32_t *ranks;
    uint32_t count;
};

static struct party_ranks party_on(const struct node_builder *b, enum side side, uint32_t node)
{
    const struct placement *placement = b->shape->placement;
    if (b->traits->party[side] == PARTY_ROOT)
        return (struct party_ranks){&b->shape->root, placement->node_of[b->shape->root] == node};
    const uint32_t *ranks = placement_ranks(placement, node);
    return (struct party_ranks){ranks,
                                has(b, side, *ranks) ? placement_members(placement, node) : 0};
}

/* If only a block's two ends know its count, they compare it, even when it is 0. */
static struct label block_label(const struct node_builder *b, struct block block)
{
    const struct placement *placement = b->shape->placement;
    bool checks =
        b->traits->counts == COUNTS_PRIVATE || b->shape->collective == COLLECTIVE_TRANSFER;
    return (struct label){placement->node_of[block.other], placement->member_of[block.other], 0, 1,
                          checks};
}

/* Every block goes straight to its receiver. Members start with different ranks of the node. */
static void exchange_directly(struct node_builder *b, enum side side, uint32_t node)
{
    struct party_ranks own = party_on(b, side, b->self), others = party_on(b, !side, node);
    for (uint32_t i = 0; others.count && i < own.count * others.count; i++) {
        uint32_t member = b->shape->placement->member_of[own.ranks[i / others.count]];
        struct block block = {member, others.ranks[(member + i) % others.count]};
        builder_act(b, member);
        if (side == SIDE_INPUT) {
            struct value input = block_input(b, block), room = value_scratch(b, false);
            value_write(b, input, &room, NULL);
            value_send(b, room, block_label(b, block));
        } else {
            struct sinks sinks;
            block_sinks(b, block, &sinks);
            struct value room = value_receive(b, value_scratch(b, false), block_label(b, block));
            value_write(b, room, NULL, &sinks);
        }
    }
}

/* A bundle is all that one node's ranks give another's, by sender and then by receiver. */
static void bundle_send(struct node_builder *b, struct label label)
{
    struct party_ranks from = party_on(b, SIDE_INPUT, b->self);
    struct party_ranks to = party_on(b, SIDE_OUTPUT, label.node);
    if (!from.count || !to.count)
        return;
    measure_set_blocks(b, from.count * to.count);
    struct value bundle = value_scratch(b, false);
    for (uint32_t i = 0; i < from.count * to.count; i++) {
        struct value room = value_after(b, bundle, i);
        struct block block = {b->shape->placement->member_of[from.ranks[i / to.count]],
                              to.ranks[i % to.count]};
        value_write(b, block_input(b, block), &room, NULL);
        bundle.ready = (uint16_t)max_u64(bundle.ready, room.ready);
    }
    measure_set_blocks(b, from.count * to.count);
    value_send(b, bundle, label);
}

static void bundle_receive(struct node_builder *b, struct label label)
{
    struct party_ranks from = party_on(b, SIDE_INPUT, label.node);
    struct party_ranks to = party_on(b, SIDE_OUTPUT, b->self);
    if (!from.count || !to.count)
        return;
    measure_set_blocks(b, from.count * to.count);
    struct value bundle = value_receive(b, value_scratch(b, false), label);
    for (uint32_t i = 0; i < from.count * to.count; i++) {
        struct sinks sinks;
        struct block block = {b->shape->placement->member_of[to.ranks[i % to.count]],
                              from.ranks[i / to.count]};
        block_sinks(b, block, &sinks);
        value_write(b, value_after(b, bundle, i), NULL, &sinks);
    }
}

void node_exchange(struct node_builder *b)
{
    b->plan->layout.waves = (uint32_t)divide_up(b->nodes, b->shape->wave_nodes);
    uint32_t first = b->wave * b->shape->wave_nodes;
    for (uint32_t turn = first; turn < min_u64(first + b->shape->wave_nodes, b->nodes); turn++) {
        uint32_t node = (turn + b->nodes - b->self) % b->nodes;
        if (node == b->self) {
            exchange_locally(b);
        } else if (b->shape->algorithm == NODE_DIRECT) {
            exchange_directly(b, SIDE_INPUT, node);
            exchange_directly(b, SIDE_OUTPUT, node);
        } else {
            builder_act(b, turn % b->shards);
            bundle_send(b, (struct label){node, b->actor, 0, 1, false});
            bundle_receive(b, (struct label){node, b->actor, 0, 1, false});
        }
    }
}
