#include "daemon/ras/snapshot.h"

#include "daemon/core/json.h"
#include "daemon/ras/selector.h"

const char *lane_name(uint32_t lane)
{
    static const char *const lanes[LANE_COUNT] = {"direct", "daemon", "gpu-direct"};
    return lane < LANE_COUNT ? lanes[lane] : NULL;
}

uint32_t record_global_peer(const struct call_record *record, const struct rank_map *rank_map)
{
    return record->op_queue == COLLECTIVE_OP_QUEUE
               ? rank_map_global_root(rank_map, &record->signature)
               : global_rank(rank_map->global_ranks, op_queue_peer(record->op_queue));
}

json_t *describe_labels(json_t *object, const struct labels *labels)
{
    json_object_set_new(object, "description",
                        json_text(*labels->description ? labels->description : NULL));
    json_object_set_new(object, "job", json_text(*labels->job ? labels->job : NULL));
    return object;
}

static void snapshot_copy_calls(struct snapshot_rank *rank, const struct rank_map *rank_map,
                                uint32_t member, uint64_t wanted)
{
    const struct shm *shm = &rank_map->shm;
    struct call_record records[SHM_RECORDER_CALLS];
    for (uint64_t left = min_u64(shm_last_calls(shm, member, records), wanted); left--;) {
        uint64_t under_way = shm_seq_under_way(shm, member, records[left].op_queue);
        rank->calls[rank->count++] =
            (struct snapshot_call){records[left], record_global_peer(&records[left], rank_map),
                                   !under_way || records[left].seq < under_way};
    }
}

struct snapshot *snapshot_new(uint32_t members, size_t calls)
{
    size_t bytes = sizeof(struct snapshot) + members * sizeof(struct snapshot_rank) +
                   calls * sizeof(struct snapshot_call);
    struct snapshot *snapshot = calloc(1, bytes);
    if (snapshot) {
        snapshot->bytes = bytes;
        snapshot->members = members;
    }
    return snapshot;
}

struct snapshot *snapshot_take(const struct communicator *communicator, uint32_t most_calls)
{
    const struct rank_map *rank_map = &communicator->rank_map;
    uint32_t members = rank_map->shm.members;
    uint64_t wanted[MAX_LOCAL_RANKS], total = 0;
    for (uint32_t member = 0; member < members; member++)
        total += wanted[member] = min_u64(shm_calls_started(&rank_map->shm, member),
                                          min_u64(most_calls, SHM_RECORDER_CALLS));
    struct snapshot *snapshot = snapshot_new(members, total);
    if (!snapshot)
        return NULL;
    *snapshot = (struct snapshot){.bytes = snapshot->bytes,
                                  .daemon = service.id,
                                  .id = rank_map->id,
                                  .user = communicator->user,
                                  .labels = communicator->labels,
                                  .size = rank_map->placement.size,
                                  .node_count = rank_map->placement.node_count,
                                  .members = members,
                                  .started = communicator->started,
                                  .troubled = communicator->err.status,
                                  .err = communicator->err};
    memcpy(snapshot->name, communicator->name, sizeof snapshot->name);
    struct snapshot_call *room = (void *)(snapshot->ranks + members);
    for (uint32_t member = 0; member < members; room += wanted[member++]) {
        uint32_t rank = rank_map_rank(rank_map, member);
        snapshot->ranks[member] =
            (struct snapshot_rank){.rank = rank,
                                   .global_rank = global_rank(rank_map->global_ranks, rank),
                                   .pid = rank_map->pids[rank],
                                   .left = communicator_lacks(communicator, member),
                                   .died = communicator->notes.died[member],
                                   .calls = room};
        snapshot->troubled |= snapshot->ranks[member].died;
        snapshot_copy_calls(&snapshot->ranks[member], rank_map, member, wanted[member]);
    }
    return snapshot;
}

json_t *snapshot_describe_call(const struct call_record *record, uint32_t global_peer)
{
    const struct signature *signature = &record->signature;
    const struct collective_traits *traits = signature_traits(signature);
    bool transfer = record->op_queue != COLLECTIVE_OP_QUEUE;
    bool rooted = !transfer && collective_is_rooted(traits);
    const char *direction = op_queue_receives(record->op_queue) ? "recv" : "send";
    return json_pack(
        "{s:s, s:I, s:I, s:s?, s:s?, s:o, s:o, s:o, s:o, s:s?}", "collective",
        transfer ? direction : traits->name, "number", json_count(record->seq + signature->refused),
        "count", json_count(signature->count), "type", dtype_name(signature->dtype), "op",
        traits->reduces ? op_name(signature->op) : NULL, "root",
        json_count_if(rooted, signature->root), "global_root", json_count_if(rooted, global_peer),
        "peer", json_count_if(transfer, op_queue_peer(record->op_queue)), "global_peer",
        json_count_if(transfer, global_peer), "lane", lane_name(record->lane));
}

static json_t *snapshot_describe_rank(const struct snapshot_rank *rank, uint32_t most_calls)
{
    json_t *calls = json_array();
    for (uint64_t i = rank->count - min_u64(rank->count, most_calls); i < rank->count; i++) {
        json_t *call = snapshot_describe_call(&rank->calls[i].record, rank->calls[i].global_peer);
        json_object_set_new(call, "finished", json_boolean(rank->calls[i].finished));
        json_array_append_new(calls, call);
    }
    return json_pack("{s:I, s:I, s:I, s:b, s:b, s:o}", "rank", json_count(rank->rank),
                     "global_rank", json_count(rank->global_rank), "pid", json_count(rank->pid),
                     "left", rank->left, "died", rank->died, "calls", calls);
}

static const char *snapshot_state(const struct snapshot *snapshot)
{
    if (snapshot->err.status)
        return "failed";
    if (snapshot->ended)
        return "ended";
    return snapshot->started ? "running" : "forming";
}

json_t *snapshot_describe(const struct snapshot *snapshot, uint32_t most_calls)
{
    json_t *ranks = json_array();
    for (uint32_t member = 0; member < snapshot->members; member++)
        json_array_append_new(ranks, snapshot_describe_rank(&snapshot->ranks[member], most_calls));
    char id[ID_TEXT_SIZE], daemon[ID_TEXT_SIZE];
    json_t *described =
        json_pack("{s:o, s:s, s:I, s:I, s:I, s:s, s:o, s:o, s:s, s:s, s:o}", "name",
                  json_text(snapshot->name), "id", id_format(id, snapshot->id), "user",
                  json_count(snapshot->user), "size", json_count(snapshot->size), "nodes",
                  json_count(snapshot->node_count), "state", snapshot_state(snapshot), "error",
                  json_text(snapshot->err.status ? snapshot->err.text : NULL), "ended_seconds_ago",
                  json_count_if(snapshot->ended, (clock_now() - snapshot->ended) / SECOND), "node",
                  service.node, "daemon", id_format(daemon, snapshot->daemon), "ranks", ranks);
    return describe_labels(described, &snapshot->labels);
}
