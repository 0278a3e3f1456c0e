#include "daemon/telemetry/recording.h"

#include "daemon/core/json.h"
#include "daemon/ras/snapshot.h"
#include "daemon/telemetry/kernel_spans.h"

#define MAX_TRACED_COMMUNICATORS 2048

struct traced_call {
    struct span span;
    uint32_t communicator, rank, pid, global_rank, global_peer;
};

/* A live communicator that a recording follows. */
struct traced_comm {
    struct list node;
    const struct rank_map *rank_map;
    uint32_t index;
    struct kernel_spans *kernels; /* [member], or NULL without the gpu-direct lane */
    size_t first_call;
    uint64_t collected[]; /* [member][writer] */
};

static struct list recordings = {&recordings, &recordings};

bool recording_start(struct recording *recording, size_t most_calls)
{
    *recording = (struct recording){.started = clock_now(),
                                    .communicators = json_array(),
                                    .most_calls = most_calls,
                                    .calls = calloc(most_calls, sizeof *recording->calls)};
    list_init(&recording->comms);
    list_append(&recordings, &recording->node);
    return recording->communicators && recording->calls;
}

static struct traced_comm *recording_find(const struct recording *recording,
                                          const struct rank_map *rank_map)
{
    list_for_each(struct traced_comm, traced, &recording->comms, node)
        if (traced->rank_map == rank_map)
            return traced;
    return NULL;
}

static json_t *describe_communicator(const struct communicator *communicator)
{
    return describe_labels(json_pack("{s:o, s:o, s:I}", "name", json_text(communicator->name), "id",
                                     json_id(communicator->rank_map.id), "user",
                                     json_count(communicator->user)),
                           &communicator->labels);
}

void recording_adopt(struct recording *recording, const struct communicator *communicator)
{
    const struct rank_map *rank_map = &communicator->rank_map;
    if (recording_find(recording, rank_map))
        return;
    size_t stats = (size_t)rank_map->shm.members * WRITER_COUNT;
    size_t index = json_array_size(recording->communicators);
    struct traced_comm *traced = malloc(sizeof *traced + stats * sizeof(uint64_t));
    const struct shm *shm = &rank_map->shm;
    bool has_kernels = shm_has_kernel_logs(shm) && communicator_has_gpus(communicator);
    struct kernel_spans *kernels = has_kernels ? calloc(shm->members, sizeof *kernels) : NULL;
    if (!traced || (has_kernels && !kernels) || index == MAX_TRACED_COMMUNICATORS ||
        json_array_append_new(recording->communicators, describe_communicator(communicator))) {
        free(traced);
        free(kernels);
        recording->full = true;
        return;
    }
    traced->rank_map = rank_map;
    traced->index = (uint32_t)index;
    traced->kernels = kernels;
    traced->first_call = recording->count;
    for (uint32_t member = 0; kernels && member < shm->members; member++)
        kernel_spans_init(&kernels[member], shm, member);
    for (size_t i = 0; i < stats; i++)
        traced->collected[i] = atomic_load(&rank_map->shm.stats[i].span_count);
    list_append(&recording->comms, &traced->node);
    atomic_store(&rank_map->shm.header->traced, 1);
}

static bool span_is_valid(const struct span *span, const struct shm *shm)
{
    return span->record.signature.collective < COLLECTIVE_COUNT &&
           span->record.lane < LANE_GPU_DIRECT &&
           span->record.op_queue < op_queue_count(shm->size) &&
           span->timing.started <= span->timing.met && span->timing.met <= span->ended;
}

static void recording_add(struct recording *recording, const struct traced_comm *traced,
                          uint32_t rank, const struct span *span)
{
    const struct rank_map *rank_map = traced->rank_map;
    recording->calls[recording->count++] =
        (struct traced_call){*span,
                             traced->index,
                             rank,
                             rank_map->pids[rank],
                             global_rank(rank_map->global_ranks, rank),
                             record_global_peer(&span->record, rank_map)};
}

/* The writer never waits, so a span counts only if it was not overwritten while it was copied. */
static void recording_collect_stats(struct recording *recording, struct traced_comm *traced,
                                    uint32_t index)
{
    const struct rank_map *rank_map = traced->rank_map;
    const struct call_stats *stats = &rank_map->shm.stats[index];
    uint32_t rank = rank_map_rank(rank_map, index / WRITER_COUNT);
    uint64_t end = atomic_load(&stats->span_count), due = end - traced->collected[index];
    traced->collected[index] = end;
    recording->missed += due - min_u64(due, STATS_SPANS);
    for (uint64_t next = end - min_u64(due, STATS_SPANS); next != end; next++) {
        if (recording->count == recording->most_calls) {
            recording->full = true;
            return;
        }
        struct span span = *(const volatile struct span *)&stats->spans[next % STATS_SPANS];
        atomic_thread_fence(memory_order_acquire);
        if (atomic_load(&stats->span_count) - next < STATS_SPANS &&
            span_is_valid(&span, &rank_map->shm))
            recording_add(recording, traced, rank, &span);
        else
            recording->missed++;
    }
}

/* With kernel logs, a member's number is its rank. */
static void recording_collect_kernels(struct recording *recording, struct traced_comm *traced,
                                      uint32_t rank)
{
    static struct span spans[KERNEL_RECORDS];
    const struct rank_map *rank_map = traced->rank_map;
    size_t count =
        kernel_spans_take(&traced->kernels[rank], &rank_map->shm, rank, spans, &recording->missed);
    for (size_t i = 0; i < count && !(recording->full |= recording->count == recording->most_calls);
         i++)
        recording_add(recording, traced, rank, &spans[i]);
}

/* At the end, when the offsets of the GPUs' clocks are best known. */
static void recording_convert_times(struct recording *recording, const struct traced_comm *traced)
{
    for (size_t i = traced->first_call; traced->kernels && i < recording->count; i++) {
        struct traced_call *call = &recording->calls[i];
        if (call->communicator != traced->index || call->span.record.lane != LANE_GPU_DIRECT)
            continue;
        uint64_t offset = traced->kernels[call->rank].offset;
        call->span.timing.started += offset;
        call->span.timing.met += offset;
        call->span.ended += offset;
    }
}

static void recording_collect_comm(struct recording *recording, struct traced_comm *traced)
{
    for (uint32_t index = 0; index < traced->rank_map->shm.members * WRITER_COUNT; index++)
        recording_collect_stats(recording, traced, index);
    for (uint32_t rank = 0; traced->kernels && rank < traced->rank_map->shm.members; rank++)
        recording_collect_kernels(recording, traced, rank);
}

static void traced_comm_free(struct recording *owner, struct traced_comm *traced)
{
    bool wanted = false;
    recording_convert_times(owner, traced);
    free(traced->kernels);
    list_remove(&traced->node);
    list_for_each(struct recording, recording, &recordings, node)
        wanted |= recording_find(recording, traced->rank_map) != NULL;
    atomic_store(&traced->rank_map->shm.header->traced, wanted);
    free(traced);
}

void recording_collect(struct recording *recording)
{
    list_for_each(struct traced_comm, traced, &recording->comms, node)
        recording_collect_comm(recording, traced);
}

void recording_stop(struct recording *recording)
{
    list_for_each(struct traced_comm, traced, &recording->comms, node)
        traced_comm_free(recording, traced);
}

void recording_clear(struct recording *recording)
{
    list_remove(&recording->node);
    json_decref(recording->communicators);
    free(recording->calls);
}

void recordings_retire(const struct communicator *communicator)
{
    list_for_each(struct recording, recording, &recordings, node) {
        struct traced_comm *traced = recording_find(recording, &communicator->rank_map);
        if (traced) {
            recording_collect_comm(recording, traced);
            traced_comm_free(recording, traced);
        }
    }
}

/* A row, for brevity; cli/ctl/commands/trace.c names the columns. New ones go at the end. */
static json_t *describe_call(const struct recording *recording, const struct traced_call *call)
{
    const struct call_record *record = &call->span.record;
    const struct signature *signature = &record->signature;
    const struct timing *timing = &call->span.timing;
    const char *transfer = op_queue_receives(record->op_queue) ? "recv" : "send";
    bool pair = record->op_queue != COLLECTIVE_OP_QUEUE;
    return json_pack(
        "[i, i, i, i, s, I, I, s?, s, I, I, I]", call->communicator, call->global_rank, call->pid,
        pair ? (int)call->global_peer : -1, pair ? transfer : signature_traits(signature)->name,
        json_count(record->seq + signature->refused), json_count(signature->count),
        dtype_name(signature->dtype), lane_name(record->lane),
        (json_int_t)(timing->started - recording->started),
        json_count(timing->met - timing->started), json_count(call->span.ended - timing->started));
}

json_t *recording_describe(const struct recording *recording)
{
    json_t *calls = json_array();
    for (size_t i = 0; i < recording->count; i++)
        json_array_append_new(calls, describe_call(recording, &recording->calls[i]));
    return json_pack("{s:s, s:o, s:I, s:b, s:I, s:O, s:o}", "node", service.node, "daemon",
                     json_id(service.id), "started_ns", json_count(recording->started), "full",
                     recording->full, "missed", json_count(recording->missed), "communicators",
                     recording->communicators, "calls", calls);
}
