/* Collectives that only move data. Each block crosses the network once per node that needs it. */
#include "plan/value.h"

static struct value receive_and_deliver(struct node_builder *b, struct sinks *sinks, uint32_t node,
                                        uint32_t tag)
{
    struct value value = value_receive(b, value_mooring(b, sinks), node, tag, 0);
    value_deliver(b, value, sinks);
    return value;
}

/* Returns the block where the network reaches it, if other nodes will need it. */
static struct value deliver_input(struct node_builder *b, uint32_t member,
                                  const struct sinks *sinks)
{
    struct value input = value_input(b, member, 0);
    value_deliver(b, input, sinks);
    return b->nodes > 1 ? value_in_reach(b, input) : input;
}

/* Down a binomial tree, or down a chain, which rounds turn into a pipeline. */
void node_broadcast(struct node_builder *b)
{
    const struct placement *placement = b->shape->placement;
    uint32_t root = placement->node_of[b->shape->root];
    uint32_t position = (b->self + b->nodes - root) % b->nodes;
    bool chain = b->shape->algorithm == NODE_BANDWIDTH;
    uint32_t up = !position ? 0 : chain ? 1 : (uint32_t)power_of_two_floor(position);

    struct sinks sinks;
    sinks_of_all(b, &sinks, 0);
    struct value value =
        position ? receive_and_deliver(b, &sinks, (b->self + b->nodes - up) % b->nodes, 0)
                 : deliver_input(b, placement->member_of[b->shape->root], &sinks);
    for (uint32_t down = chain || !up ? 1 : 2 * up; position + down < b->nodes; down *= 2) {
        value_send(b, value, (b->self + down) % b->nodes, 0, 0);
        if (chain)
            break;
    }
}

/* Bruck's algorithm: a node holds the blocks of a run of nodes, and doubles it at each level. */
void node_allgather(struct node_builder *b)
{
    const struct placement *placement = b->shape->placement;
    struct value few[MAX_LOCAL_RANKS];
    CLEANUP(free_pointer) struct value *many = NULL;
    if (placement->size > ARRAY_SIZE(few) && !(many = calloc(placement->size, sizeof *many))) {
        b->plan->out_of_memory = true;
        return;
    }
    struct value *held = many ? many : few;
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
                    value_send(b, held[rank], (b->self + b->nodes - distance) % b->nodes, rank, 0);
                else
                    held[rank] =
                        receive_and_deliver(b, &sinks, (b->self + distance) % b->nodes, rank);
            }
        }
    }
}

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
        value_send(b, value_in_reach(b, input), node, member * MAX_LOCAL_RANKS + there, 0);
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
    receive_and_deliver(b, &sinks, placement->node_of[sender],
                        placement->member_of[sender] * MAX_LOCAL_RANKS + member);
}

/* Every block has one receiver and goes straight there: gather, scatter, alltoall, send. */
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
