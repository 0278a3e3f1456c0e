#include "daemon/engine/state/rank_map.h"

void rank_map_describe(const struct rank_map *rank_map, uint32_t rank, char *text, size_t size)
{
    text_append(text, size, "%s (node %s, pid %u)", RANK_NAME(rank_map->global_ranks, rank),
                rank_map->nodes[rank_map->placement.node_of[rank]].name, rank_map->pids[rank]);
}

void rank_map_describe_call(const struct rank_map *rank_map, const struct call_record *call,
                            char *text, size_t size)
{
    unsigned long long number = call->seq + call->signature.refused;
    if (call->op_queue == COLLECTIVE_OP_QUEUE)
        text_append(text, size, "%s #%llu", signature_traits(&call->signature)->name, number);
    else if (op_queue_receives(call->op_queue))
        text_append(text, size, "recv #%llu from %s", number,
                    RANK_NAME(rank_map->global_ranks, op_queue_peer(call->op_queue)));
    else
        text_append(text, size, "send #%llu to %s", number,
                    RANK_NAME(rank_map->global_ranks, op_queue_peer(call->op_queue)));
    text_append(text, size, " on \"%s\"", rank_map->name);
}
