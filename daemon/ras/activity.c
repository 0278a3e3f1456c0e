#include "daemon/ras/activity.h"

#include "daemon/core/json.h"
#include "daemon/ras/snapshot.h"

void call_sums_add(struct call_sums *sums, const struct shm *shm, uint32_t member, int collective)
{
    struct kernel_totals kernels = shm_kernel_totals(shm, member, (enum collective)collective);
    for (int bucket = 0; bucket < LATENCY_BUCKETS; bucket++) {
        sums->buckets[bucket] += kernels.calls[bucket];
        sums->calls += kernels.calls[bucket];
    }
    sums->bytes += kernels.bytes;
    sums->nanoseconds += kernels.nanoseconds;
    sums->nanoseconds_waited += kernels.nanoseconds_waited;
    for (int writer = 0; writer < WRITER_COUNT; writer++) {
        const struct call_totals *call_totals =
            &shm_stats(shm, member, writer)->totals_by_collective[collective];
        for (int bucket = 0; bucket < LATENCY_BUCKETS; bucket++) {
            uint64_t calls = atomic_load(&call_totals->calls[bucket]);
            sums->buckets[bucket] += calls;
            sums->calls += calls;
        }
        sums->bytes += atomic_load(&call_totals->bytes);
        sums->nanoseconds += atomic_load(&call_totals->nanoseconds);
        sums->nanoseconds_waited += atomic_load(&call_totals->nanoseconds_waited);
    }
}

struct call_sums member_collective_totals(const struct shm *shm, uint32_t member)
{
    struct call_sums sums = {0};
    for (int collective = 0; collective < COLLECTIVE_COUNT; collective++)
        if (collective != COLLECTIVE_TRANSFER)
            call_sums_add(&sums, shm, member, collective);
    return sums;
}

struct call_sums member_totals(const struct shm *shm, uint32_t member)
{
    struct call_sums sums = member_collective_totals(shm, member);
    call_sums_add(&sums, shm, member, COLLECTIVE_TRANSFER);
    return sums;
}

static bool membership_still_waits(const struct membership *membership)
{
    const struct member_notes *notes = &membership->notes;
    if (!membership->joined)
        return !membership->join.spare;
    const struct communicator *communicator = membership->communicator;
    return notes->seq && !communicator->err.status &&
           shm_seq_awaited(&communicator->rank_map.shm, membership->member, notes->op_queue) ==
               notes->seq;
}

uint64_t membership_stalled_for(const struct membership *membership)
{
    return membership && membership->notes.since && membership_still_waits(membership)
               ? clock_now() - membership->notes.since
               : 0;
}

static json_t *describe_waits(const struct communicator *communicator, uint32_t member)
{
    const struct shm *shm = &communicator->rank_map.shm;
    const struct membership *membership = communicator->memberships[member];
    uint64_t stalled = membership_stalled_for(membership);
    uint32_t op_queue = stalled ? membership->notes.op_queue : COLLECTIVE_OP_QUEUE;
    return json_pack(
        "{s:I, s:I, s:I, s:o}", "waited_us",
        json_count(member_totals(shm, member).nanoseconds_waited / MICROSECOND),
        "collectives_waited_us",
        json_count(member_collective_totals(shm, member).nanoseconds_waited / MICROSECOND),
        "stalled_ms", json_count(stalled / MILLISECOND), "stalled_peer",
        json_count_if(op_queue != COLLECTIVE_OP_QUEUE, op_queue_peer(op_queue)));
}

static json_t *describe_member(const struct communicator *communicator, uint32_t member)
{
    static const char *const placements[GPU_PLACEMENT_COUNT] = {NULL, "daemon", "ranks",
                                                                "ranks-and-daemon", "through-host"};
    const struct rank_map *rank_map = &communicator->rank_map;
    const struct membership *membership = communicator->memberships[member];
    const struct rank_block *rank_block = &rank_map->shm.rank_blocks[member];
    uint32_t rank = rank_map_rank(rank_map, member),
             placement = atomic_load(&rank_block->gpu_placement);
    struct call_record record;
    json_t *call = shm_find_call(&rank_map->shm, member, ANY_OP_QUEUE, ANY_SEQ, &record)
                       ? snapshot_describe_call(&record, record_global_peer(&record, rank_map))
                       : NULL;
    char uuid[GPU_UUID_TEXT_SIZE];
    json_t *described = json_pack(
        "{s:I, s:I, s:s, s:I, s:b, s:I, s:I, s:O?, s:o?, s:s?, s:s?}", "rank", json_count(rank),
        "global_rank", json_count(global_rank(rank_map->global_ranks, rank)), "node", service.node,
        "pid", json_count(rank_map->pids[rank]), "left", !membership, "calls",
        json_count(shm_calls_started(&rank_map->shm, member)), "bytes",
        json_count(atomic_load(&rank_block->bytes) + shm_kernel_bytes(&rank_map->shm, member)),
        "lane", json_object_get(call, "lane"), "last_call", call, "gpu",
        membership && membership->has_gpu ? gpu_uuid_format(uuid, membership->gpu) : NULL,
        "gpu_placement", placement < GPU_PLACEMENT_COUNT ? placements[placement] : NULL);
    json_object_update_new(described, describe_waits(communicator, member));
    return described;
}

json_t *activity_describe(const struct communicator *communicator)
{
    const struct rank_map *rank_map = &communicator->rank_map;
    json_t *ranks = json_array();
    for (uint32_t member = 0; member < rank_map->shm.members; member++)
        json_array_append_new(ranks, describe_member(communicator, member));
    bool failed = communicator->err.status;
    const char *state = communicator->started ? "running" : "forming";
    return describe_labels(
        json_pack("{s:o, s:o, s:I, s:I, s:I, s:s, s:o?, s:o}", "name",
                  json_text(communicator->name), "id", json_id(rank_map->id), "user",
                  json_count(communicator->user), "size", json_count(rank_map->placement.size),
                  "nodes", json_count(rank_map->placement.node_count), "state",
                  failed ? "failed" : state, "error",
                  failed ? json_text(communicator->err.text) : NULL, "ranks", ranks),
        &communicator->labels);
}

json_t *activity_describe_join(const struct membership *membership)
{
    const struct session *session = membership->session;
    return describe_labels(
        json_pack("{s:o, s:I, s:I, s:I, s:I, s:i, s:I}", "name", json_text(membership->name),
                  "user", json_count(session->user), "rank", json_count(membership->rank),
                  "global_rank",
                  json_count(global_rank(membership->labels.global_ranks, membership->rank)),
                  "size", json_count(membership->size), "pid", session->pid, "stalled_ms",
                  json_count(membership_stalled_for(membership) / MILLISECOND)),
        &membership->labels);
}
