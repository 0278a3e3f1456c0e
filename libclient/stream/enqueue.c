/*
 * A stream arrives at a call's sync point, does the rank's part in moving the data, waits until the
 * sync point opens and closes it again. It blocks at each wait, so a group's calls all arrive
 * first, and those that stage take turns round by round, in an order that is the same on every
 * rank.
 *
 * A call that started before a failure is enqueued whole: once its stream has arrived, only its
 * waits keep the stream from moving on while the daemon still uses the buffers.
 */
#include "libclient/stream/enqueue.h"

#include "libclient/comm/release.h"
#include "libclient/gpu/capture.h"
#include "libclient/gpu/poison.h"
#include "libclient/gpu/sync_points.h"
#include "libclient/p2p/device_plan.h"
#include "libclient/p2p/p2p_buffer.h"
#include "libclient/progress/progress.h"
#include "libclient/proxy/proxy.h"
#include "libclient/stream/hardware_queues.h"

#define LAST_DEFAULT_STREAM 2 /* both vendors: the null, legacy and per-thread ones */

static bool stream_ok(struct call *call, int error)
{
    return call_gpu_ok(call, call->device, error, "enqueue on the stream");
}

/* A default stream is that of the buffers' GPU or else the communicator's, not the current one. */
static coll_status stream_find_device(struct call *call, struct error *err)
{
    const struct operand *operands = call->spec.operands;
    struct client_device *own = operands[operands[SIDE_INPUT].device == NULL].device;
    call->device = own ? own : call->comm->device;
    if (call->device && (uintptr_t)call->spec.stream <= LAST_DEFAULT_STREAM)
        return COLL_OK;
    int ordinal;
    if (gpu_driver_in_use()->stream_device(call->spec.stream, &ordinal))
        return error_set(err, COLL_ERR_INVALID, "the stream belongs to no GPU");
    return device_get(call->comm->client, ordinal, &call->device, err);
}

coll_status stream_check(struct call *call, struct error *err)
{
    const struct coll_comm *comm = call->comm;
    if (stream_find_device(call, err))
        return err->status;
    if (comm->p2p && call->op_queue->number == COLLECTIVE_OP_QUEUE && call->device != comm->device)
        return error_set(err, COLL_ERR_INVALID,
                         "the stream is on device %d, but the communicator on device %d",
                         call->device->ordinal, comm->device->ordinal);
    return COLL_OK;
}

static coll_status stream_take_sync_point(struct call *call, struct error *err)
{
    struct coll_comm *comm = call->comm;
    struct request *request = &call->request;
    request->flags |=
        REQUEST_ON_STREAM | (call->spec.device_factor ? REQUEST_FACTOR_IN_SYNC_POINT : 0);
    request->id = ++comm->last_id ? comm->last_id : ++comm->last_id;
    request->flags |= device_plan_suits(call) ? REQUEST_DEVICE_PLAN : 0;
    if (call->capture) {
        request->flags |= REQUEST_PERSISTENT;
        return capture_take_sync_point(call, call->capture, &request->sync_point, err);
    }
    request->ticket = call->op_queue->tickets++;
    return sync_point_await(comm, &request->sync_point, err);
}

static bool call_needs_no_gpu(const struct call *call)
{
    return !call_touches_gpu(call) && !call->spec.device_factor && !p2p_suits(call);
}

/*
 * A copy of pageable memory would wait for its stream inside the driver, and so block the caller.
 * Where it can, the host drives the call instead, while a stand-in holds the stream at a sync
 * point.
 */
static coll_status stream_hand_to_host(struct call **place, struct error *err)
{
    struct call *call = *place;
    struct coll_comm *comm = call->comm;
    uint32_t sync_point;
    if (sync_point_await(comm, &sync_point, err))
        return err->status;
    struct call *stand_in = call_new(comm);
    if (!stand_in)
        return error_set(err, COLL_ERR_NO_MEMORY, "out of memory");
    stand_in->op_queue = call->op_queue;
    stand_in->spec = (struct call_spec){.mode = MODE_STREAM, .stream = call->spec.stream};
    stand_in->request =
        (struct request){.sync_point = sync_point, .id = 1, .ticket = call->op_queue->tickets};
    stand_in->device = call->device;
    stand_in->sync_point = &comm->mapped_sync_points[sync_point];
    stand_in->capture = NULL;
    stand_in->poison = NULL;
    *place = stand_in;
    if (poison_prepare(stand_in, call, err)) {
        call_free(call);
        return err->status;
    }
    release_add_hold(comm);
    call->held_sync_point = shm_sync_point(&comm->shm, comm->member, sync_point);
    call->device = NULL;
    call_start(call);
    return COLL_OK;
}

static coll_status stream_submit(struct call **place, struct error *err)
{
    struct call *call = *place;
    DEVICE_GUARD(guard, call->device);
    if (device_check(call->device, guard.error, "use the stream's GPU", err) ||
        sync_points_map(call->comm, call->device, err) || capture_enter(call, &call->capture, err))
        return err->status;
    if (!call->capture && list_empty(&call->pieces) && call_needs_no_gpu(call) &&
        shapes_longest(call->spec.shapes))
        return stream_hand_to_host(place, err);
    if (proxy_prepare(call, p2p_suits(call) ? LANE_GPU_DIRECT : LANE_DAEMON, err) ||
        stream_take_sync_point(call, err) || poison_prepare(call, call, err))
        return err->status;
    call->sync_point = &call->comm->mapped_sync_points[call->request.sync_point];
    return proxy_submit(call, err);
}

/* Whoever releases the streams halts the shm segment first, and so sees the sync point of a call
 * that goes on.
 */
struct call *stream_start(struct call *call)
{
    struct coll_comm *comm = call->comm;
    struct error err;
    call->poison = NULL;
    if (!shm_halted(&comm->shm) && stream_submit(&call, &err))
        comm_fail(comm, &err);
    atomic_thread_fence(memory_order_seq_cst);
    call->enqueues = !shm_halted(&comm->shm);
    call->ordered = call->enqueues && !call->capture && call->op_queue->replay_order.graphs;
    if (!call->enqueues && call->sync_point)
        atomic_store(&shm_poison_request(&comm->shm, comm->member, call->request.sync_point)->state,
                     POISON_NONE);
    hardware_queues_note(call);
    return call;
}

/* Puts the call in its op queue's order. Its GPU is current. */
static int stream_follow_earlier_calls(struct call *call)
{
    return call->capture ? capture_arrive(call) : call->ordered ? replay_order_follow(call) : 0;
}

static int stream_precede_later_calls(struct call *call)
{
    return call->capture ? capture_pass(call) : call->ordered ? replay_order_precede(call) : 0;
}

static void stream_arrive(struct call *call)
{
    const struct call_spec *spec = &call->spec;
    struct sync_point *own =
        shm_sync_point(&call->comm->shm, call->comm->member, call->request.sync_point);
    DEVICE_GUARD(guard, call->device);
    int error = guard.error ? guard.error : stream_follow_earlier_calls(call);
    if (!error && spec->device_factor)
        error = guard.driver->stream_copy(spec->stream, &own->factor, spec->device_factor,
                                          dtype_size(spec->signature.dtype));
    if (!error)
        error = guard.driver->stream_write32(spec->stream, &call->sync_point->arrived,
                                             call->request.id);
    stream_ok(call, error);
}

static bool stream_step(void *context, const struct work *work)
{
    struct call *call = context;
    const struct gpu_driver *driver = call->device->driver;
    if (work->step->kind == STEP_COPY || work->step->kind == STEP_REDUCE)
        return stream_ok(call, proxy_move(call, work));
    const struct p2p_buffer *p2p = call->comm->p2p;
    struct proxy_flag flag =
        proxy_flag(call, work, call->sync_point, p2p ? p2p->mapped_counters : NULL);
    if (work->step->kind == STEP_WAIT)
        return stream_ok(call, driver->stream_wait64(call->spec.stream, flag.word, flag.value));
    return stream_ok(call, driver->stream_write32(call->spec.stream, flag.word, flag.value));
}

static bool call_moves_data(const struct call *call)
{
    return call->request.flags & REQUEST_GPU_DIRECT || request_is_staged(&call->request);
}

static bool call_has_device_plan(const struct call *call)
{
    return call->enqueues && call->request.flags & REQUEST_DEVICE_PLAN;
}

static bool call_has_rounds(const struct call *call)
{
    return call->enqueues && call_moves_data(call) && !call_has_device_plan(call);
}

static void stream_await_go(struct call *call, uint32_t go)
{
    DEVICE_GUARD(guard, call->device);
    stream_ok(call, guard.error ? guard.error
                                : guard.driver->stream_wait64(call->spec.stream,
                                                              &call->sync_point->go, go));
}

static void stream_begin_rounds(struct call *call)
{
    struct error err;
    if (proxy_plan(call, &call->op_queue->on_stream, stream_step, &err)) {
        call->op_queue->on_stream.executor.rounds = 0;
        comm_fail(call->comm, &err);
    }
    stream_await_go(call, call->request.flags & REQUEST_GPU_DIRECT ? GO_DONE : GO_START);
}

static bool stream_add_round(struct call *call)
{
    DEVICE_GUARD(guard, call->device);
    return stream_ok(call, guard.error) && executor_advance(&call->op_queue->on_stream.executor);
}

/*
 * Waits for the verdict on the call. In the daemon lane, the sync point opens only for a success.
 * Through p2p buffers, the data is right if no rank's stream had been released by the time that it
 * was read.
 */
static int stream_conclude(struct call *call)
{
    struct coll_comm *comm = call->comm;
    struct flag *flag = &shm_sync_point(&comm->shm, comm->member, call->request.sync_point)->go;
    struct flag *mapped = &call->sync_point->go;
    uint32_t least = GO_DONE;
    if (call->request.flags & REQUEST_GPU_DIRECT) {
        flag = &comm->shm.intact[comm->member];
        mapped = comm->p2p->mapped_intact;
        least = 1;
    }
    int error = call->device->driver->stream_wait64(call->spec.stream, mapped, least);
    return error ? error : poison_enqueue(call, &flag->value, mapped, least);
}

static void stream_pass(struct call *call)
{
    DEVICE_GUARD(guard, call->device);
    int error = guard.error ? guard.error : stream_conclude(call);
    if (!error)
        error = guard.driver->stream_write32(call->spec.stream, &call->sync_point->go, 0);
    stream_ok(call, error ? error : stream_precede_later_calls(call));
}

/* A device plan that is alone in its group arrives by itself. */
static void stream_add_device_plan(struct call *call, bool arrives)
{
    DEVICE_GUARD(guard, call->device);
    if (stream_ok(call,
                  guard.error || !arrives ? guard.error : stream_follow_earlier_calls(call)) &&
        device_plan_enqueue(call, arrives))
        stream_ok(call, stream_precede_later_calls(call));
}

/* A wave holds at most one call of each op queue. */
static void stream_add_wave(struct call **calls, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (call_has_device_plan(calls[i]))
            stream_add_device_plan(calls[i], false);
        else if (call_has_rounds(calls[i]))
            stream_begin_rounds(calls[i]);
    }
    for (bool moved = true; moved;) {
        moved = false;
        for (size_t i = 0; i < count; i++)
            moved |= call_has_rounds(calls[i]) && stream_add_round(calls[i]);
    }
    for (size_t i = 0; i < count; i++)
        if (call_has_rounds(calls[i]))
            stream_pass(calls[i]);
}

/* Transfers come first, across communicators; then collectives, one communicator at a time. */
static int compare_waves(const void *left, const void *right)
{
    const struct call *a = *(struct call *const *)left, *b = *(struct call *const *)right;
    uint64_t keys[2][3];
    for (int i = 0; i < 2; i++) {
        const struct call *call = i ? b : a;
        keys[i][0] = call->op_queue->number == COLLECTIVE_OP_QUEUE;
        keys[i][1] = keys[i][0] ? call->comm->id : 0;
        keys[i][2] = call->wave;
    }
    for (int k = 0; k < 3; k++)
        if (keys[0][k] != keys[1][k])
            return keys[0][k] < keys[1][k] ? -1 : 1;
    return 0;
}

static void stream_add_waves(struct call **calls, size_t count)
{
    for (size_t i = 0; i < count; i++)
        calls[i]->op_queue->waves = 0;
    for (size_t i = 0; i < count; i++)
        calls[i]->wave = calls[i]->op_queue->waves++;
    qsort(calls, count, sizeof(struct call *), compare_waves);
    for (size_t first = 0, end = 1; first < count; first = end++) {
        while (end < count && !compare_waves(&calls[first], &calls[end]))
            end++;
        stream_add_wave(calls + first, end - first);
    }
}

enum strand { STRAND_COLLECTIVES, STRAND_RECEIVES, STRAND_SENDS };

static enum strand call_strand(const struct call *call)
{
    if (call->op_queue->number == COLLECTIVE_OP_QUEUE)
        return STRAND_COLLECTIVES;
    return op_queue_receives(call->op_queue->number) ? STRAND_RECEIVES : STRAND_SENDS;
}

/*
 * A peer may finish its receive before it starts its send, so in one group, sends, receives and
 * collectives must not take turns. All but one of these strands go to side streams.
 */
static void stream_fork(struct call **calls, size_t count)
{
    unsigned strands = 0;
    for (size_t i = 0; i < count; i++)
        if (calls[i]->enqueues && call_moves_data(calls[i]))
            strands |= 1U << call_strand(calls[i]);
    for (size_t i = 0; i < count; i++) {
        struct call *call = calls[i];
        call->home = call->spec.stream;
        call->aside =
            call->enqueues && call_moves_data(call) && strands & ((1U << call_strand(call)) - 1);
        if (call->aside)
            stream_ok(call, side_streams_fork(call_side_streams(call), call->device, call->device,
                                              call_strand(call) == STRAND_SENDS ? SIDE_SENDS
                                                                                : SIDE_RECEIVES,
                                              &call->spec.stream));
    }
}

static void stream_join(struct call *call)
{
    DEVICE_GUARD(guard, call->device);
    if (call->spec.stream != call->home)
        stream_ok(call, guard.error ? guard.error
                                    : side_streams_join(call_side_streams(call), call->device,
                                                        call->spec.stream, call->home));
    call->spec.stream = call->home;
}

static void stream_finish(struct call *call)
{
    struct coll_comm *comm = call->comm;
    comm_lock(comm);
    if (call->enqueues && call->capture) {
        DEVICE_GUARD(guard, call->device);
        stream_ok(call, guard.error ? guard.error : capture_leave(call, call->capture));
        comm->calls_captured++;
    } else if (call->enqueues) {
        sync_point_return_later(comm, call->request.sync_point, call->op_queue,
                                call->request.ticket);
    }
    list_for_each(struct call, piece, &call->pieces, in_queue)
        call_free(piece);
    free(call->poison);
    call_free(call);
    comm_unlock(comm);
}

static void stream_add_steps(struct call **calls, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (calls[i]->enqueues)
            stream_arrive(calls[i]);
    stream_fork(calls, count);
    stream_add_waves(calls, count);
    for (size_t i = 0; i < count; i++)
        if (calls[i]->aside)
            stream_join(calls[i]);
    for (size_t i = 0; i < count; i++)
        if (calls[i]->enqueues && !call_moves_data(calls[i]))
            stream_pass(calls[i]);
}

static coll_status stream_add_together(struct call **calls, size_t count, struct error *err)
{
    if (count == 1 && call_has_device_plan(calls[0]))
        stream_add_device_plan(calls[0], true);
    else
        stream_add_steps(calls, count);
    coll_status status = COLL_OK;
    for (size_t i = 0; i < count; i++) {
        struct coll_comm *comm = calls[i]->comm;
        stream_finish(calls[i]);
        if (!status && shm_halted(&comm->shm))
            status = comm_verdict(comm, err);
    }
    return status;
}

/* The serial of the first of these calls on the call's communicator. */
static uint64_t first_serial(struct call *const *calls, const struct call *call)
{
    while ((*calls)->comm != call->comm)
        calls++;
    return (*calls)->serial;
}

/* A collective that yields starts a new batch. Transfers stay together, or they might not meet. */
coll_status stream_enqueue(struct call **calls, size_t count, struct error *err)
{
    coll_status status = COLL_OK;
    struct error later;
    for (size_t first = 0, end = 1; first < count; first = end++) {
        while (end < count &&
               !(calls[end]->yields && call_strand(calls[end]) == STRAND_COLLECTIVES))
            end++;
        for (size_t i = first; i < end; i++)
            if (calls[i]->yields)
                hardware_queues_yield(calls[i], first_serial(calls + first, calls[i]));
        coll_status own = stream_add_together(calls + first, end - first, status ? &later : err);
        status = status ? status : own;
    }
    return status;
}
