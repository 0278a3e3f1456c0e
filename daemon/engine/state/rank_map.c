#include "daemon/engine/state/rank_map.h"

void rank_map_describe(const struct rank_map *rank_map, uint32_t rank, char *text, size_t size)
{
    text_append(text, size, "%s (node %s, pid %u)", RANK_NAME(rank_map->global_ranks, rank),
                rank_map->nodes[rank_map->placement.node_of[rank]].name, rank_map->pids[rank]);
}

uint32_t rank_map_global_root(const struct rank_map *rank_map, const struct signature *signature)
{
    uint32_t root = signature->root;
    return root < rank_map->placement.size ? global_rank(rank_map->global_ranks, root) : root;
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

void rank_map_mismatch(const struct rank_map *rank_map, const struct call_record *call,
                       uint32_t rank, const struct signature *theirs, uint32_t peer,
                       struct error *err)
{
    const struct signature *signatures[] = {&call->signature, theirs};
    struct signature but_for_count = *theirs;
    but_for_count.count = call->signature.count;
    *err = (struct error){COLL_ERR_MISMATCH, ""};
    rank_map_describe_call(rank_map, call, err->text, sizeof err->text);
    text_append(err->text, sizeof err->text, ": ");
    if (signature_traits(&call->signature)->counts == COUNTS_PRIVATE &&
        theirs->dtype < DTYPE_COUNT && signature_equal(&but_for_count, &call->signature)) {
        rank_map_describe(rank_map, peer, err->text, sizeof err->text);
        text_append(err->text, sizeof err->text, " sends %llu %s to ",
                    (unsigned long long)theirs->count, dtype_name(theirs->dtype));
        rank_map_describe(rank_map, rank, err->text, sizeof err->text);
        text_append(err->text, sizeof err->text, ", which expects %llu",
                    (unsigned long long)call->signature.count);
        return;
    }
    for (int i = 0; i < 2; i++) {
        bool is_peer = i == (peer > rank);
        text_append(err->text, sizeof err->text, "%s", i ? "; " : "");
        rank_map_describe(rank_map, is_peer ? peer : rank, err->text, sizeof err->text);
        text_append(err->text, sizeof err->text, " ");
        signature_describe(signatures[is_peer], rank_map_global_root(rank_map, signatures[is_peer]),
                           err->text, sizeof err->text);
    }
}
