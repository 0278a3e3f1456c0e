#include "daemon/comm/kernel_check.h"

#include "proto/recorder.h"

static bool kernel_has_found_mismatch(const struct rank_map *rank_map, uint32_t member,
                                      struct error *err)
{
    const struct kernel_mismatch *shared = &shm_kernel_log(&rank_map->shm, member)->mismatch;
    uint32_t peer = shm_read(&shared->found) - 1;
    struct kernel_mismatch found = *(const volatile struct kernel_mismatch *)shared;
    struct call_record call = {.seq = found.seq, .op_queue = found.op_queue};
    struct signature theirs;
    memcpy(&call.signature, found.own, sizeof call.signature);
    memcpy(&theirs, found.theirs, sizeof theirs);
    if (peer >= rank_map->shm.members || call.op_queue >= op_queue_count(rank_map->shm.size) ||
        call.signature.collective >= COLLECTIVE_COUNT || theirs.collective >= COLLECTIVE_COUNT)
        return false;
    rank_map_mismatch(rank_map, &call, rank_map_rank(rank_map, member), &theirs,
                      rank_map_rank(rank_map, peer), err);
    return true;
}

/* A peer whose call is in another lane sends no header, so only its record shows the difference. */
static bool peer_differs(const struct rank_map *rank_map, uint32_t member, uint32_t op_queue,
                         uint32_t peer, struct error *err)
{
    const struct shm *shm = &rank_map->shm;
    uint32_t rank = rank_map_rank(rank_map, member);
    uint32_t opposite =
        op_queue == COLLECTIVE_OP_QUEUE ? op_queue : op_queue_opposite(op_queue, rank);
    uint64_t first = shm_seq_under_way(shm, member, op_queue);
    uint64_t seq = shm_seq_under_way(shm, peer, opposite);
    struct call_record own, theirs;
    if (!first || seq < first || !shm_find_call(shm, member, op_queue, seq, &own) ||
        !shm_find_call(shm, peer, opposite, seq, &theirs) || theirs.lane == LANE_GPU_DIRECT ||
        signature_equal(&theirs.signature, &own.signature))
        return false;
    rank_map_mismatch(rank_map, &own, rank, &theirs.signature, rank_map_rank(rank_map, peer), err);
    return true;
}

static bool kernel_waits_in_vain(const struct rank_map *rank_map, uint32_t member,
                                 uint32_t op_queue, struct error *err)
{
    for (uint32_t peer = 0; peer < rank_map->shm.members; peer++)
        if ((op_queue == COLLECTIVE_OP_QUEUE ||
             rank_map_rank(rank_map, peer) == op_queue_peer(op_queue)) &&
            peer_differs(rank_map, member, op_queue, peer, err))
            return true;
    return false;
}

void kernel_check(struct communicator *communicator, uint32_t member, uint32_t op_queue)
{
    const struct shm *shm = &communicator->rank_map.shm;
    struct error err;
    if (shm_has_kernel_logs(shm) && op_queue < op_queue_count(shm->size) &&
        (kernel_has_found_mismatch(&communicator->rank_map, member, &err) ||
         kernel_waits_in_vain(&communicator->rank_map, member, op_queue, &err)))
        communicator_fail(communicator, &err, true);
}
