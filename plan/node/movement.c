/* Collectives that give everyone the same blocks. Each crosses the network once per node. */
#include "plan/node/value.h"

/* Returns the block where the network reaches it, if other nodes will need it. */
static struct value deliver_input(struct node_builder *b, uint32_t member,
                                  const struct sinks *sinks)
{
    struct value input = value_input(b, member, 0);
    value_deliver(b, input, sinks);
    return b->nodes > 1 ? value_in_reach(b, input) : input;
}

static uint32_t root_node(const struct node_builder *b)
{
    return b->shape->placement->node_of[b->shape->root];
}

/* Positions count from the root's node. */
static uint32_t node_at(const struct node_builder *b, uint32_t position)
{
    return (root_node(b) + position) % b->nodes;
}

static struct value root_deliver(struct node_builder *b, const struct sinks *sinks)
{
    return deliver_input(b, b->shape->placement->member_of[b->shape->root], sinks);
}

static void broadcast_tree(struct node_builder *b, uint32_t position, struct sinks *sinks)
{
    uint32_t up = position ? (uint32_t)power_of_two_floor(position) : 0;
    struct value value = position ? value_receive_for(b, sinks, node_at(b, position - up), 0)
                                  : root_deliver(b, sinks);
    for (uint32_t down = up ? 2 * up : 1; position + down < b->nodes; down *= 2)
        value_send(b, value, node_at(b, position + down), 0);
}

/*
 * The root gives each other node one part, which that passes to the rest. No node sends more than
 * the message. Nor would it in a chain, but that takes as many rounds to fill as there are nodes.
 */
static void broadcast_parts(struct node_builder *b, uint32_t position, struct sinks *sinks)
{
    b->plan->parts = b->nodes - 1;
    if (!position) {
        struct value value = root_deliver(b, sinks);
        for (uint32_t part = 0; part < b->plan->parts; part++)
            value_send(b, value_part(b, value, part), node_at(b, part + 1), 0);
        return;
    }
    struct value destination = value_network_sink(b, sinks);
    struct value own = value_receive(b, value_part(b, destination, position - 1), root_node(b), 0);
    for (uint32_t i = 1; i < b->plan->parts; i++)
        value_send(b, own, node_at(b, (position - 1 + i) % b->plan->parts + 1), 0);
    for (uint32_t part = 0; part < b->plan->parts; part++)
        if (part != position - 1)
            destination.ready =
                value_receive(b, value_part(b, destination, part), node_at(b, part + 1), 0).ready;
    b->measure.part = PLAN_WHOLE;
    value_deliver(b, destination, sinks);
}

void node_broadcast(struct node_builder *b)
{
    struct sinks sinks;
    sinks_of_all(b, &sinks, 0);
    bool divides = b->shape->algorithm == NODE_BANDWIDTH && b->nodes > 2;
    (divides ? broadcast_parts : broadcast_tree)(b, (b->self + b->nodes - root_node(b)) % b->nodes,
                                                 &sinks);
}

/* Bruck's algorithm: a node holds the blocks of a run of nodes, and doubles it at each level. */
void node_allgather(struct node_builder *b)
{
    const struct placement *placement = b->shape->placement;
    struct value *held = values_keep(b, placement->size);
    if (!held)
        return;
    struct sinks sinks;
    for (uint32_t member = 0; member < b->members; member++) {
        sinks_of_all(b, &sinks, b->ranks[member]);
        held[b->ranks[member]] = deliver_input(b, member, &sinks);
    }
    for (uint32_t distance = 1; distance < b->nodes; distance *= 2) {
        uint32_t run = (uint32_t)min_u64(distance, b->nodes - distance);
        for (uint32_t i = 0; i < 2 * run; i++) {
            bool sends = i < run;
            uint32_t owner = (b->self + (sends ? i : distance + i - run)) % b->nodes;
            for (uint32_t member = 0; member < placement_members(placement, owner); member++) {
                uint32_t rank = placement_ranks(placement, owner)[member];
                sinks_of_all(b, &sinks, rank);
                if (sends)
                    value_send(b, held[rank], (b->self + b->nodes - distance) % b->nodes, rank);
                else
                    held[rank] =
                        value_receive_for(b, &sinks, (b->self + distance) % b->nodes, rank);
            }
        }
    }
}
