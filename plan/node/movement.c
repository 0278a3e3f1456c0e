/* Collectives that give everyone the same blocks. Each block reaches each node once. */
#include "plan/node/value.h"

/* --- broadcast --- */

/* A node's neighbours in a tree, by their positions, which count from the root's node. */
struct branch {
    uint32_t parent, depth;
    uint32_t child_count, children[16];
};

static struct branch branch_binomial(uint32_t position, uint32_t nodes)
{
    uint32_t up = position ? (uint32_t)power_of_two_floor(position) : 0;
    struct branch branch = {.parent = position - up,
                            .depth = (uint32_t)__builtin_popcount(position)};
    for (uint32_t down = up ? 2 * up : 1; position + down < nodes; down *= 2)
        branch.children[branch.child_count++] = position + down;
    return branch;
}

/*
 * One of two binary trees, which each carry half of the data. The second has the nodes in reverse
 * order, so a node has children in one at most, and sends no more than the whole.
 */
static struct branch branch_binary(uint32_t position, uint32_t nodes, bool reversed)
{
    uint32_t number = reversed ? (nodes - position) % nodes : position;
    struct branch branch = {.parent = number / 2,
                            .depth = number ? 32 - (uint32_t)__builtin_clz(number) : 0};
    for (uint32_t child = 2 * number + !number; child <= 2 * number + 1 && child < nodes; child++)
        branch.children[branch.child_count++] = reversed ? nodes - child : child;
    branch.parent = reversed ? (nodes - branch.parent) % nodes : branch.parent;
    return branch;
}

static void broadcast_part(struct node_builder *b, const struct branch *branch, uint32_t part)
{
    uint32_t root_node = b->shape->placement->node_of[b->shape->root];
    uint32_t root = b->shape->placement->member_of[b->shape->root];
    struct sinks sinks, own;
    struct label label = {(root_node + branch->parent) % b->nodes, b->actor, branch->depth - 1,
                          1 + part, false};
    measure_set_parts(b, part, 1);
    sinks_of_all(b, &sinks, 0);
    struct value value = value_scratch(b, false);
    if (branch->depth) {
        value = value_receive(b, value, label);
    } else {
        /* The root's output may be its input, which is only read. */
        sinks.members[root] = sinks.members[--sinks.count];
        value_write(b, value_of(b, SIDE_INPUT, root, 0), &value, &sinks);
    }
    label.level = branch->depth;
    for (uint32_t i = 0; i < branch->child_count; i++) {
        label.node = (root_node + branch->children[i]) % b->nodes;
        value_send(b, value, label);
    }
    if (branch->depth) {
        value_write(b, value, NULL, &sinks);
        return;
    }
    builder_act(b, root);
    sinks_of_one(&own, root, 0);
    value_write(b, value_of(b, SIDE_INPUT, root, 0), NULL, &own);
}

void node_broadcast(struct node_builder *b)
{
    const struct placement *placement = b->shape->placement;
    uint32_t position = (b->self + b->nodes - placement->node_of[b->shape->root]) % b->nodes;
    uint32_t trees = b->shape->algorithm != NODE_SMALL && b->nodes > 2 ? 2 : 1;
    if (b->nodes == 1) {
        struct sinks sinks;
        measure_set_blocks(b, 1);
        sinks_of_all(b, &sinks, 0);
        value_write(b, value_of(b, SIDE_INPUT, b->shape->root, 0), NULL, &sinks);
        return;
    }
    b->plan->layout.parts = b->shards * trees;
    for (uint32_t part = 0; part < b->plan->layout.parts; part++) {
        struct branch branch = trees == 1 ? branch_binomial(position, b->nodes)
                                          : branch_binary(position, b->nodes, part % 2);
        builder_act(b, part / trees);
        broadcast_part(b, &branch, part);
    }
}

/* --- allgather --- */

/* The actor's blocks, by node from this one on. Of n waves, each has those of every n-th node. */
struct row {
    uint32_t *starts; /* [distance]: the first unit of that node's */
    uint32_t *blocks; /* [unit] */
    struct value held;
};

static void row_list(struct node_builder *b, struct row *row)
{
    const struct placement *placement = b->shape->placement;
    uint32_t count = 0;
    for (uint32_t distance = 0; distance < b->nodes; distance++) {
        uint32_t node = (b->self + distance) % b->nodes;
        uint32_t members =
            node % b->plan->layout.waves == b->wave ? placement_members(placement, node) : 0;
        row->starts[distance] = count;
        for (uint32_t member = b->actor; member < members; member += b->shards)
            row->blocks[count++] = placement_ranks(placement, node)[member];
    }
    row->starts[b->nodes] = count;
    measure_set_blocks(b, count);
    row->held = value_scratch(b, false);
}

/* A member gives its block to the node's ranks itself, and to its shard for the others. */
static void row_fill(struct node_builder *b, struct row *row)
{
    uint32_t owner = b->actor;
    struct value start = row->held;
    for (uint32_t unit = 0; unit < row->starts[1]; unit++) {
        uint32_t member = owner + unit * b->shards;
        struct sinks sinks;
        struct value room = value_after(b, start, unit);
        measure_set_block(b, SIDE_OUTPUT, row->blocks[unit]);
        sinks_of_all(b, &sinks, row->blocks[unit]);
        builder_act(b, member);
        value_write(b, value_of(b, SIDE_INPUT, member, 0), member == owner ? &room : NULL, &sinks);
        builder_act(b, owner);
        if (member != owner)
            value_write(b, value_of(b, SIDE_INPUT, member, 0), &room, NULL);
        row->held.ready = (uint16_t)max_u64(row->held.ready, room.ready);
    }
}

/* Sends or receives the blocks of a run of nodes: as one, unless their counts vary. */
static uint16_t row_transfer(struct node_builder *b, const struct row *row, uint32_t distance,
                             uint32_t run, struct label label)
{
    uint32_t first = row->starts[distance], end = row->starts[distance + run];
    uint32_t span = b->traits->counts == COUNTS_UNIFORM ? end - first : 1;
    struct value value = row->held;
    for (uint32_t unit = first; unit < end; unit += span, label.index++) {
        measure_set_block(b, SIDE_OUTPUT, row->blocks[unit]);
        b->measure.span = span;
        value = value_after(b, row->held, unit);
        if (distance)
            value = value_receive(b, value, label);
        else
            value_send(b, value, label);
    }
    return value.ready;
}

static void row_deliver(struct node_builder *b, const struct row *row, uint32_t distance,
                        uint32_t run)
{
    for (uint32_t unit = row->starts[distance]; unit < row->starts[distance + run]; unit++) {
        struct sinks sinks;
        measure_set_block(b, SIDE_OUTPUT, row->blocks[unit]);
        sinks_of_all(b, &sinks, row->blocks[unit]);
        value_write(b, value_after(b, row->held, unit), NULL, &sinks);
    }
}

/* Bruck's algorithm: a node holds the blocks of a run of nodes, and doubles it at each level. */
static void row_spread(struct node_builder *b, struct row *row)
{
    uint32_t arrived = 0; /* the distance of the run that has yet to be delivered */
    for (uint32_t distance = 1, level = 0; distance < b->nodes; distance *= 2, level++) {
        uint32_t run = (uint32_t)min_u64(distance, b->nodes - distance);
        row_transfer(
            b, row, 0, run,
            (struct label){(b->self + b->nodes - distance) % b->nodes, b->actor, level, 1, false});
        if (arrived)
            row_deliver(b, row, arrived, arrived);
        row->held.ready = row_transfer(
            b, row, distance, run,
            (struct label){(b->self + distance) % b->nodes, b->actor, level, 1, false});
        arrived = distance;
    }
    row_deliver(b, row, arrived, b->nodes - arrived);
}

void node_allgather(struct node_builder *b)
{
    for (uint32_t member = 0; b->nodes == 1 && member < b->members; member++) {
        struct sinks sinks;
        measure_set_block(b, SIDE_OUTPUT, member);
        sinks_of_all(b, &sinks, member);
        value_write(b, value_of(b, SIDE_INPUT, member, 0), NULL, &sinks);
    }
    b->plan->layout.waves = builder_groups(b);
    uint32_t words = b->nodes + 1 + b->shape->placement->size;
    uint32_t *room = plan_workspace(b->plan, words * (uint32_t)sizeof *room);
    for (uint32_t index = 0; room && b->nodes > 1 && index < b->shards; index++) {
        struct row row = {.starts = room, .blocks = room + b->nodes + 1};
        builder_act(b, index);
        row_list(b, &row);
        row_fill(b, &row);
        row_spread(b, &row);
    }
}
