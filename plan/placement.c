#include "plan/placement.h"

#include "proto/collective/limits.h"

bool placement_init(struct placement *placement, const uint32_t *node_of, uint32_t size)
{
    uint32_t *all = size && size <= MAX_RANKS ? calloc(4 * (size_t)size + 1, sizeof *all) : NULL;
    *placement = (struct placement){.size = size, .node_of = all};
    if (!all)
        return false;
    placement->member_of = placement->node_of + size;
    placement->ranks = placement->member_of + size;
    placement->first = placement->ranks + size;

    for (uint32_t rank = 0; rank < size; rank++) {
        uint32_t node = placement->node_of[rank] = node_of[rank];
        if (node > placement->node_count || placement->first[node + 1] == MAX_LOCAL_RANKS) {
            placement_clear(placement);
            return false;
        }
        placement->node_count += node == placement->node_count;
        placement->member_of[rank] = placement->first[node + 1]++;
    }
    placement->fewest_members = size;
    for (uint32_t node = 0; node < placement->node_count; node++) {
        uint32_t members = placement->first[node + 1];
        placement->fewest_members = (uint32_t)min_u64(placement->fewest_members, members);
        placement->most_members = (uint32_t)max_u64(placement->most_members, members);
        placement->first[node + 1] += placement->first[node];
    }
    for (uint32_t rank = 0; rank < size; rank++)
        placement->ranks[placement->first[node_of[rank]] + placement->member_of[rank]] = rank;
    return true;
}

void placement_clear(struct placement *placement)
{
    free(placement->node_of);
    *placement = (struct placement){0};
}

const struct placement *placement_of_pair(bool one_node)
{
    static uint32_t zeroes[] = {0, 0}, ascending[] = {0, 1, 2}, both[] = {0, 2};
    static const struct placement together = {2, 1, zeroes, ascending, ascending, both, 2, 2};
    static const struct placement apart = {2, 2, ascending, zeroes, ascending, ascending, 1, 1};
    return one_node ? &together : &apart;
}
