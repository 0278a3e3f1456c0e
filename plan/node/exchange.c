/* Collectives in which every block has one receiver: gather, scatter, alltoall, send. */
#include "plan/node/value.h"

static bool has(const struct node_builder *b, enum side side, uint32_t rank)
{
    return party_includes(b->traits->party[side], rank, b->shape->root);
}

/* Counts from this node's ranks, so that nodes do not all turn to the same peer at once. */
static uint32_t rank_at(const struct node_builder *b, uint32_t index)
{
    const struct placement *placement = b->shape->placement;
    return placement->ranks[(placement->first[b->self] + index) % placement->size];
}

static void exchange_send(struct node_builder *b, uint32_t member, uint32_t receiver)
{
    const struct placement *placement = b->shape->placement;
    uint32_t node = placement->node_of[receiver], there = placement->member_of[receiver];
    struct value input = value_input(b, member, collective_block(b->traits, SIDE_INPUT, receiver));
    if (node != b->self) {
        value_send(b, value_in_reach(b, input), node, member * MAX_LOCAL_RANKS + there);
        return;
    }
    struct sinks sinks;
    sinks_of_one(b, &sinks, there, collective_block(b->traits, SIDE_OUTPUT, b->ranks[member]));
    value_deliver(b, input, &sinks);
}

static void exchange_receive(struct node_builder *b, uint32_t member, uint32_t sender)
{
    const struct placement *placement = b->shape->placement;
    struct sinks sinks;
    sinks_of_one(b, &sinks, member, collective_block(b->traits, SIDE_OUTPUT, sender));
    value_receive_for(b, &sinks, placement->node_of[sender],
                      placement->member_of[sender] * MAX_LOCAL_RANKS + member);
}

/* Every block goes straight to its receiver. */
void node_exchange(struct node_builder *b)
{
    uint32_t size = b->shape->placement->size;
    for (uint32_t member = 0; member < b->members; member++)
        for (uint32_t i = 0; has(b, SIDE_INPUT, b->ranks[member]) && i < size; i++)
            if (has(b, SIDE_OUTPUT, rank_at(b, i)))
                exchange_send(b, member, rank_at(b, i));
    for (uint32_t member = 0; member < b->members; member++)
        for (uint32_t i = b->members; has(b, SIDE_OUTPUT, b->ranks[member]) && i < size; i++)
            if (has(b, SIDE_INPUT, rank_at(b, i)))
                exchange_receive(b, member, rank_at(b, i));
}

static void exchange_locally(struct node_builder *b)
{
    for (uint32_t from = 0; from < b->members; from++)
        for (uint32_t to = 0; has(b, SIDE_INPUT, b->ranks[from]) && to < b->members; to++)
            if (has(b, SIDE_OUTPUT, b->ranks[to]))
                exchange_send(b, from, b->ranks[to]);
}

static uint32_t node_after(const struct node_builder *b, uint32_t distance)
{
    return (b->self + distance) % b->nodes;
}

/* This node's place in a binomial tree. Its subtree is the run of nodes that it starts. */
struct branch {
    uint32_t parent;
    uint32_t ranks; /* in the subtree: the first so many of rank_at() */
    bool is_root;
};

static struct branch branch_find(const struct node_builder *b)
{
    const struct placement *placement = b->shape->placement;
    uint32_t position = (b->self + b->nodes - placement->node_of[b->shape->root]) % b->nodes;
    uint32_t up = position & -position;
    struct branch branch = {.parent = node_after(b, b->nodes - up), .is_root = !position};
    uint32_t nodes = position ? (uint32_t)min_u64(up, b->nodes - position) : b->nodes;
    for (uint32_t i = 0; i < nodes; i++)
        branch.ranks += placement_members(placement, node_after(b, i));
    return branch;
}

/* Whose subtree holds a rank of another node. */
static uint32_t child_for(const struct node_builder *b, uint32_t rank)
{
    uint32_t distance = (b->shape->placement->node_of[rank] + b->nodes - b->self) % b->nodes;
    return node_after(b, (uint32_t)power_of_two_floor(distance));
}

static void forward_gather(struct node_builder *b, struct branch branch, struct value *held)
{
    for (uint32_t i = b->members; i < branch.ranks; i++) {
        uint32_t rank = rank_at(b, i);
        if (branch.is_root) {
            struct sinks sinks;
            sinks_of_all(b, &sinks, rank);
            value_receive_for(b, &sinks, child_for(b, rank), rank);
        } else {
            value_input(b, 0, 0);
            held[i] = value_receive(b, value_scratch(b), child_for(b, rank), rank);
        }
    }
    for (uint32_t i = 0; !branch.is_root && i < branch.ranks; i++)
        value_send(b, i < b->members ? value_in_reach(b, value_input(b, i, 0)) : held[i],
                   branch.parent, rank_at(b, i));
}

static void forward_scatter(struct node_builder *b, struct branch branch, struct value *held)
{
    for (uint32_t i = 0; !branch.is_root && i < branch.ranks; i++) {
        if (i < b->members) {
            struct sinks sinks;
            sinks_of_one(b, &sinks, i, 0);
            value_receive_for(b, &sinks, branch.parent, rank_at(b, i));
        } else {
            held[i] = value_receive(b, value_scratch(b), branch.parent, rank_at(b, i));
        }
    }
    /* The farthest first, since they have the most hops to go. */
    uint32_t root = b->shape->placement->member_of[b->shape->root];
    for (uint32_t i = branch.ranks; i-- > b->members;) {
        uint32_t rank = rank_at(b, i);
        value_send(b, branch.is_root ? value_in_reach(b, value_input(b, root, rank)) : held[i],
                   child_for(b, rank), rank);
    }
}

/* A bundle is all that one node's ranks give another's, by sender and then by receiver. */
static uint32_t bundle_blocks(const struct node_builder *b, uint32_t from, uint32_t distance)
{
    const struct placement *placement = b->shape->placement;
    return placement_members(placement, from) *
           placement_members(placement, (from + distance) % b->nodes);
}

static struct value bundle_pack(struct node_builder *b, uint32_t distance)
{
    const struct placement *placement = b->shape->placement;
    uint32_t node = node_after(b, distance), receivers = placement_members(placement, node);
    struct value bundle = {0};
    for (uint32_t i = 0; i < b->members * receivers; i++) {
        struct value input =
            value_input(b, i / receivers, placement_ranks(placement, node)[i % receivers]);
        struct value packed = value_copy(b, input, value_scratch(b));
        if (!i)
            bundle = packed; /* All are ready at one stage. */
    }
    return bundle;
}

static void bundle_unpack(struct node_builder *b, struct value bundle, uint32_t distance)
{
    const struct placement *placement = b->shape->placement;
    uint32_t node = node_after(b, b->nodes - distance);
    for (uint32_t i = 0; i < bundle_blocks(b, node, distance); i++, bundle.ref.block++) {
        struct sinks sinks;
        sinks_of_one(b, &sinks, i % b->members, placement_ranks(placement, node)[i / b->members]);
        value_deliver(b, bundle, &sinks);
    }
}

/* Bruck's algorithm: a bundle makes a hop for each bit of its distance, the lowest first. */
static void forward_alltoall(struct node_builder *b, struct value *held)
{
    b->plan->packed = true;
    for (uint32_t distance = 1; distance < b->nodes; distance++)
        held[distance] = bundle_pack(b, distance);
    for (uint32_t bit = 1; bit < b->nodes; bit *= 2) {
        for (uint32_t distance = bit; distance < b->nodes; distance = (distance + 1) | bit) {
            b->bundle = bundle_blocks(b, node_after(b, b->nodes - distance % bit), distance);
            value_send(b, held[distance], node_after(b, bit), distance);
        }
        for (uint32_t distance = bit; distance < b->nodes; distance = (distance + 1) | bit) {
            b->bundle = bundle_blocks(b, node_after(b, b->nodes - distance % (2 * bit)), distance);
            struct value into = value_scratch(b);
            b->plan->scratch_blocks += b->bundle - 1;
            held[distance] = value_receive(b, into, node_after(b, b->nodes - bit), distance);
        }
    }
    for (uint32_t distance = 1; distance < b->nodes; distance++)
        bundle_unpack(b, held[distance], distance);
}

/* Nodes pass on each other's blocks, so all blocks must have one count. */
void node_forward(struct node_builder *b)
{
    struct value *held = values_keep(b, b->shape->placement->size);
    if (!held)
        return;
    exchange_locally(b);
    if (!collective_is_rooted(b->traits))
        forward_alltoall(b, held);
    else if (b->traits->party[SIDE_OUTPUT] == PARTY_ROOT)
        forward_gather(b, branch_find(b), held);
    else
        forward_scatter(b, branch_find(b), held);
}
