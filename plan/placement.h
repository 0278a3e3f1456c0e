/* Which rank is on which node. Nodes are numbered in the order of their lowest ranks. */
#pragma once

#include "base/util.h"

struct placement {
    uint32_t size, node_count;
    uint32_t *node_of;                     /* [rank] */
    uint32_t *member_of;                   /* [rank]: its index among its node's ranks */
    uint32_t *ranks;                       /* all of them, by node and then ascending */
    uint32_t *first;                       /* [node + 1]: where a node's ranks start in `ranks` */
    uint32_t fewest_members, most_members; /* of any node */
};

/* Fails if memory runs out, or node_of is not numbered as above or exceeds a limit. */
bool placement_init(struct placement *placement, const uint32_t *node_of, uint32_t size);
void placement_clear(struct placement *placement);

/* That of a send and its receive, in which the sender is rank 0. */
const struct placement *placement_of_pair(bool one_node);

static inline uint32_t placement_members(const struct placement *placement, uint32_t node)
{
    return placement->first[node + 1] - placement->first[node];
}

static inline const uint32_t *placement_ranks(const struct placement *placement, uint32_t node)
{
    return &placement->ranks[placement->first[node]];
}
