#include "daemon/comm/kernel_check.h"

#include "base/text.h"
#include "daemon/engine/state/leave_event.h"
#include "proto/recorder.h"

/* With a kernel log, a communicator has one node, and a member's number is its rank. */
static void error_begin(struct error *err, coll_status status, const struct rank_map *rank_map,
                        const struct call_record *call)
{
    *err = (struct error){status, ""};
    rank_map_describe_call(rank_map, call, err->text, sizeof err->text);
    text_append(err->text, sizeof err->text, ": ");
}

static void error_differs(struct error *err, const struct rank_map *rank_map,
                          const struct call_record *call, uint32_t rank,
                          const struct signature *theirs, uint32_t peer)
{
    const struct signature *signatures[] = {&call->signature, theirs};
    struct signature but_for_count = *theirs;
    but_for_count.count = call->signature.count;
    error_begin(err, COLL_ERR_MISMATCH, rank_map, call);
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
        signature_describe(signatures[is_peer], err->text, sizeof err->text);
    }
}

static bool kernel_has_found_mismatch(const struct rank_map *rank_map, uint32_t rank,
                                      struct error *err)
{
    const struct kernel_mismatch *shared = &shm_kernel_log(&rank_map->shm, rank)->mismatch;
    uint32_t peer = shm_read(&shared->found) - 1;
    struct kernel_mismatch found = *(const volatile struct kernel_mismatch *)shared;
    struct call_record call = {.seq = found.seq, .op_queue = found.op_queue};
    struct signature theirs;
    memcpy(&call.signature, found.own, sizeof call.signature);
    memcpy(&theirs, found.theirs, sizeof theirs);
    if (peer >= rank_map->shm.size || call.op_queue >= op_queue_count(rank_map->shm.size) ||
        call.signature.collective >= COLLECTIVE_COUNT || theirs.collective >= COLLECTIVE_COUNT)
        return false;
    error_differs(err, rank_map, &call, rank, &theirs, peer);
    return true;
}

static uint32_t peer_op_queue(uint32_t op_queue, uint32_t rank)
{
    return op_queue == COLLECTIVE_OP_QUEUE ? op_queue : op_queue_opposite(op_queue, rank);
}

/* A peer whose call is in another lane sends no header, so only its record shows the difference. */
static bool peer_differs(const struct rank_map *rank_map, uint32_t rank, uint32_t op_queue,
                         uint32_t peer, struct error *err)
{
    const struct shm *shm = &rank_map->shm;
    uint64_t first = shm_seq_under_way(shm, rank, op_queue);
    uint64_t seq = shm_seq_under_way(shm, peer, peer_op_queue(op_queue, rank));
    struct call_record own, theirs;
    if (!first || seq < first || !shm_find_call(shm, rank, op_queue, seq, &own) ||
        !shm_find_call(shm, peer, peer_op_queue(op_queue, rank), seq, &theirs) ||
        theirs.lane == LANE_GPU_DIRECT || signature_equal(&theirs.signature, &own.signature))
        return false;
    error_differs(err, rank_map, &own, rank, &theirs.signature, peer);
    return true;
}

/* This goes by the counts, since the calls of other op queues may have displaced the record. */
static bool peer_has_left(const struct communicator *communicator, uint32_t rank, uint32_t op_queue,
                          uint32_t peer, struct error *err)
{
    const struct rank_map *rank_map = &communicator->rank_map;
    const struct shm *shm = &rank_map->shm;
    uint64_t started = shm_kernels_started(shm, rank, op_queue);
    uint64_t done = max_u64(shm_kernels_finished(shm, rank, op_queue),
                            shm_kernels_finished(shm, peer, peer_op_queue(op_queue, rank)));
    if (communicator->memberships[peer] || started <= done)
        return false;
    uint64_t seq = atomic_load(&shm_queue_head(shm, rank, op_queue)->seq) + done + 1;
    struct call_record call;
    if (shm_find_call(shm, rank, op_queue, seq, &call))
        error_begin(err, COLL_ERR_PEER_LOST, rank_map, &call);
    else
        error_format(err, COLL_ERR_PEER_LOST,
                     "a call of %s on \"%s\": ", RANK_NAME(rank_map->global_ranks, rank),
                     rank_map->name);
    rank_map_describe(rank_map, peer, err->text, sizeof err->text);
    text_append(err->text, sizeof err->text, " %s", leave_reason(communicator->notes.died[peer]));
    return true;
}

static bool kernel_waits_in_vain(const struct communicator *communicator, uint32_t rank,
                                 uint32_t op_queue, struct error *err)
{
    for (uint32_t peer = 0; peer < communicator->rank_map.shm.size; peer++)
        if ((op_queue == COLLECTIVE_OP_QUEUE || peer == op_queue_peer(op_queue)) &&
            (peer_has_left(communicator, rank, op_queue, peer, err) ||
             peer_differs(&communicator->rank_map, rank, op_queue, peer, err)))
            return true;
    return false;
}

void kernel_check(struct communicator *communicator, uint32_t member, uint32_t op_queue)
{
    const struct shm *shm = &communicator->rank_map.shm;
    struct error err;
    if (shm_has_kernel_logs(shm) && op_queue < op_queue_count(shm->size) &&
        (kernel_has_found_mismatch(&communicator->rank_map, member, &err) ||
         kernel_waits_in_vain(communicator, member, op_queue, &err)))
        communicator_fail(communicator, &err, true);
}
