#include "daemon/telemetry/trace.h"

#include "daemon/core/json.h"
#include "daemon/ras/snapshot.h"
#include "daemon/session/pending_rpc.h"
#include "daemon/telemetry/kernel_spans.h"

#define COLLECT_INTERVAL_MS 4
#define LONGEST_TRACE_MS ((uint64_t)60 * 60 * 1000)
/* Together these keep the answer within what a session may have unsent. */
#define MAX_TRACED_CALLS 65536
#define MAX_TRACED_COMMUNICATORS 2048
#define MAX_TRACES 8 /* one a user; an administrator's is never turned away for others' */

struct traced_call {
    struct span span;
    uint32_t communicator, rank, pid;
};

/* A live communicator that a trace follows. */
struct traced_comm {
    struct list node;
    const struct rank_map *rank_map;
    uint32_t index;
    struct kernel_spans *kernels; /* [member], or NULL without the gpu-direct lane */
    size_t first_call;
    uint64_t collected[]; /* [member][writer] */
};

struct trace {
    struct pending_rpc base;
    struct list node, comms;
    uv_timer_t timer;
    char name[MAX_NAME_BYTES + 1]; /* empty for all */
    uint64_t started, until, missed;
    bool full;
    json_t *communicators;
    char *answer;
    size_t count;
    struct traced_call calls[MAX_TRACED_CALLS];
};

static struct list traces = {&traces, &traces};

static struct traced_comm *trace_find(const struct trace *trace, const struct rank_map *rank_map)
{
    list_for_each(struct traced_comm, traced, &trace->comms, node)
        if (traced->rank_map == rank_map)
            return traced;
    return NULL;
}

static bool communicator_has_gpus(const struct communicator *communicator)
{
    for (uint32_t member = 0; member < communicator->rank_map.shm.members; member++)
        if (communicator->memberships[member] && communicator->memberships[member]->has_gpu)
            return true;
    return false;
}

static void trace_adopt(struct trace *trace, const struct communicator *communicator)
{
    const struct rank_map *rank_map = &communicator->rank_map;
    if (!session_may_see(trace->base.session, communicator->user) ||
        (*trace->name && strcmp(trace->name, communicator->name) != 0))
        return;
    size_t stats = (size_t)rank_map->shm.members * WRITER_COUNT;
    size_t index = json_array_size(trace->communicators);
    struct traced_comm *traced = malloc(sizeof *traced + stats * sizeof(uint64_t));
    const struct shm *shm = &rank_map->shm;
    bool has_kernels = shm_has_kernel_logs(shm) && communicator_has_gpus(communicator);
    struct kernel_spans *kernels = has_kernels ? calloc(shm->members, sizeof *kernels) : NULL;
    if (!traced || (has_kernels && !kernels) || index == MAX_TRACED_COMMUNICATORS ||
        json_array_append_new(trace->communicators,
                              json_pack("{s:s, s:o, s:I}", "name", rank_map->name, "id",
                                        json_id(rank_map->id), "user",
                                        json_count(communicator->user)))) {
        free(traced);
        free(kernels);
        trace->full = true;
        return;
    }
    traced->rank_map = rank_map;
    traced->index = (uint32_t)index;
    traced->kernels = kernels;
    traced->first_call = trace->count;
    for (uint32_t member = 0; kernels && member < shm->members; member++)
        kernel_spans_init(&kernels[member], shm, member);
    for (size_t i = 0; i < stats; i++)
        traced->collected[i] = atomic_load(&rank_map->shm.stats[i].span_count);
    list_append(&trace->comms, &traced->node);
    atomic_store(&rank_map->shm.header->traced, 1);
}

static bool span_is_valid(const struct span *span, const struct shm *shm)
{
    return span->record.signature.collective < COLLECTIVE_COUNT &&
           span->record.lane < LANE_GPU_DIRECT &&
           span->record.op_queue < op_queue_count(shm->size) &&
           span->timing.started <= span->timing.met && span->timing.met <= span->ended;
}

/* The writer never waits, so a span counts only if it was not overwritten while it was copied. */
static void trace_collect_stats(struct trace *trace, struct traced_comm *traced, uint32_t index)
{
    const struct rank_map *rank_map = traced->rank_map;
    const struct call_stats *stats = &rank_map->shm.stats[index];
    uint32_t rank = rank_map_rank(rank_map, index / WRITER_COUNT);
    uint64_t end = atomic_load(&stats->span_count), due = end - traced->collected[index];
    traced->collected[index] = end;
    trace->missed += due - min_u64(due, STATS_SPANS);
    for (uint64_t next = end - min_u64(due, STATS_SPANS); next != end; next++) {
        if (trace->count == MAX_TRACED_CALLS) {
            trace->full = true;
            return;
        }
        struct span span = *(const volatile struct span *)&stats->spans[next % STATS_SPANS];
        atomic_thread_fence(memory_order_acquire);
        if (atomic_load(&stats->span_count) - next < STATS_SPANS &&
            span_is_valid(&span, &rank_map->shm))
            trace->calls[trace->count++] =
                (struct traced_call){span, traced->index, rank, rank_map->pids[rank]};
        else
            trace->missed++;
    }
}

/* With kernel logs, a member's number is its rank. */
static void trace_collect_kernels(struct trace *trace, struct traced_comm *traced, uint32_t rank)
{
    static struct span spans[KERNEL_RECORDS];
    const struct rank_map *rank_map = traced->rank_map;
    size_t count =
        kernel_spans_take(&traced->kernels[rank], &rank_map->shm, rank, spans, &trace->missed);
    for (size_t i = 0; i < count && !(trace->full |= trace->count == MAX_TRACED_CALLS); i++)
        trace->calls[trace->count++] =
            (struct traced_call){spans[i], traced->index, rank, rank_map->pids[rank]};
}

/* At the end, when the offsets of the GPUs' clocks are best known. */
static void trace_convert_times(struct trace *trace, const struct traced_comm *traced)
{
    for (size_t i = traced->first_call; traced->kernels && i < trace->count; i++) {
        struct traced_call *call = &trace->calls[i];
        if (call->communicator != traced->index || call->span.record.lane != LANE_GPU_DIRECT)
            continue;
        uint64_t offset = traced->kernels[call->rank].offset;
        call->span.timing.started += offset;
        call->span.timing.met += offset;
        call->span.ended += offset;
    }
}

static void trace_collect(struct trace *trace, struct traced_comm *traced)
{
    for (uint32_t index = 0; index < traced->rank_map->shm.members * WRITER_COUNT; index++)
        trace_collect_stats(trace, traced, index);
    for (uint32_t rank = 0; traced->kernels && rank < traced->rank_map->shm.members; rank++)
        trace_collect_kernels(trace, traced, rank);
}

static void traced_comm_free(struct trace *owner, struct traced_comm *traced)
{
    bool wanted = false;
    trace_convert_times(owner, traced);
    free(traced->kernels);
    list_remove(&traced->node);
    list_for_each(struct trace, trace, &traces, node)
        wanted |= trace_find(trace, traced->rank_map) != NULL;
    atomic_store(&traced->rank_map->shm.header->traced, wanted);
    free(traced);
}

void traces_adopt(const struct communicator *communicator)
{
    list_for_each(struct trace, trace, &traces, node)
        if (!uv_is_closing((uv_handle_t *)&trace->timer))
            trace_adopt(trace, communicator);
}

void traces_retire(const struct communicator *communicator)
{
    list_for_each(struct trace, trace, &traces, node) {
        struct traced_comm *traced = trace_find(trace, &communicator->rank_map);
        if (traced) {
            trace_collect(trace, traced);
            traced_comm_free(trace, traced);
        }
    }
}

/* A row, for brevity; cli/ctl/commands/trace.c names the columns. New ones go at the end. */
static json_t *describe_call(const struct trace *trace, const struct traced_call *call)
{
    const struct call_record *record = &call->span.record;
    const struct signature *signature = &record->signature;
    const struct timing *timing = &call->span.timing;
    const char *transfer = op_queue_receives(record->op_queue) ? "recv" : "send";
    bool pair = record->op_queue != COLLECTIVE_OP_QUEUE;
    return json_pack("[i, i, i, i, s, I, I, s?, s, I, I, I]", call->communicator, call->rank,
                     call->pid, pair ? (int)op_queue_peer(record->op_queue) : -1,
                     pair ? transfer : signature_traits(signature)->name,
                     json_count(record->seq + signature->refused), json_count(signature->count),
                     dtype_name(signature->dtype), lane_name(record->lane),
                     (json_int_t)(timing->started - trace->started),
                     json_count(timing->met - timing->started),
                     json_count(call->span.ended - timing->started));
}

/* It may take a tenth of a second, so not on the control loop. */
static void trace_write_answer(struct work_item *work_item)
{
    struct trace *trace = CONTAINER_OF(work_item, struct trace, base.work_item);
    json_t *calls = json_array();
    for (size_t i = 0; i < trace->count; i++)
        json_array_append_new(calls, describe_call(trace, &trace->calls[i]));
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    uint64_t unix_time = (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec;
    json_auto_t *document = json_pack(
        "{s:s, s:I, s:b, s:I, s:O, s:o}", "node", service.node, "started_unix_us",
        json_count((unix_time - (clock_now() - trace->started)) / MICROSECOND), "full", trace->full,
        "missed", json_count(trace->missed), "communicators", trace->communicators, "calls", calls);
    trace->answer = document ? json_dumps(document, JSON_COMPACT) : NULL;
}

static void trace_answer(struct work_item *work_item)
{
    struct trace *trace = CONTAINER_OF(work_item, struct trace, base.work_item);
    session_reply_text(trace->base.session, trace->base.rpc_id, trace->answer);
    free(trace->answer);
    json_decref(trace->communicators);
    list_remove(&trace->node);
    pending_rpc_free(&trace->base);
}

static void on_closed(uv_handle_t *handle)
{
    struct trace *trace = CONTAINER_OF(handle, struct trace, timer);
    list_for_each(struct traced_comm, traced, &trace->comms, node)
        traced_comm_free(trace, traced);
    work_item_start(&trace->base.work_item, trace_write_answer, trace_answer);
}

static void on_tick(uv_timer_t *timer)
{
    struct trace *trace = CONTAINER_OF(timer, struct trace, timer);
    list_for_each(struct traced_comm, traced, &trace->comms, node)
        trace_collect(trace, traced);
    if (trace->full || clock_now() >= trace->until || !trace->base.session->connection)
        uv_close((uv_handle_t *)timer, on_closed);
}

static bool trace_may_start(const struct session *session)
{
    size_t count = 0;
    list_for_each(struct trace, trace, &traces, node) {
        const struct session *other = trace->base.session;
        if (other->user == session->user && other->admin == session->admin)
            return false;
        count++;
    }
    return count < MAX_TRACES || session->admin;
}

static coll_status trace_check(const struct session *session, const char *argument,
                               uint64_t *milliseconds, const char **name, struct error *err)
{
    char number[24];
    size_t length = strcspn(argument, " ");
    snprintf(number, sizeof number, "%.*s", (int)length, argument);
    *name = argument + length + (argument[length] != 0);
    if (!text_to_number(number, LONGEST_TRACE_MS, milliseconds) || strlen(*name) > MAX_NAME_BYTES)
        return error_set(err, COLL_ERR_INVALID,
                         "a trace takes a time of up to 1 h, and a name of up to %d bytes",
                         MAX_NAME_BYTES);
    if (!trace_may_start(session))
        return error_set(err, COLL_ERR_LIMIT,
                         "colld takes one trace a user and %d in all at a time: try again later",
                         MAX_TRACES);
    return COLL_OK;
}

void trace_query(struct session *session, uint64_t rpc_id, const char *argument)
{
    uint64_t milliseconds = 0;
    const char *name;
    struct error err;
    if (trace_check(session, argument, &milliseconds, &name, &err)) {
        session_refuse(session, rpc_id, &err);
        return;
    }
    struct trace *trace = pending_rpc_new(session, rpc_id, sizeof *trace);
    if (!trace)
        return;
    memcpy(trace->name, name, strlen(name) + 1);
    trace->started = clock_now();
    trace->until = trace->started + milliseconds * MILLISECOND;
    trace->communicators = json_array();
    list_init(&trace->comms);
    list_append(&traces, &trace->node);
    list_for_each(struct communicator, communicator, communicators_all(), node)
        trace_adopt(trace, communicator);
    uv_timer_init(&service.loop, &trace->timer);
    uv_timer_start(&trace->timer, on_tick, COLLECT_INTERVAL_MS, COLLECT_INTERVAL_MS);
}
