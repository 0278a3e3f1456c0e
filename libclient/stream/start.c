#include "libclient/stream/start.h"

#include "libclient/comm/failure.h"
#include "libclient/comm/release.h"
#include "libclient/gpu/copy.h"
#include "libclient/gpu/poison.h"
#include "libclient/gpu/replay_order.h"
#include "libclient/gpu/sync_points.h"
#include "libclient/gpu/whole.h"
#include "libclient/p2p/enqueue.h"
#include "libclient/progress/phases.h"
#include "libclient/proxy/submit.h"
#include "libclient/stream/hardware_queues.h"
#include "libclient/stream/reserve.h"

#define LAST_DEFAULT_STREAM 2 /* both vendors: the null, legacy and per-thread ones */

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

/* Asking the driver about a stream is most of what a small call costs, so a group asks once. */
static bool stream_is_same(const struct call *call, const struct call *previous)
{
    return previous && previous->spec.mode == MODE_STREAM && previous->comm == call->comm &&
           previous->spec.stream == call->spec.stream &&
           (uintptr_t)call->spec.stream > LAST_DEFAULT_STREAM;
}

coll_status stream_check(struct call *call, const struct call *previous, struct error *err)
{
    const struct coll_comm *comm = call->comm;
    if (stream_is_same(call, previous))
        call->device = previous->device;
    else if (stream_find_device(call, err))
        return err->status;
    if (comm->p2p && call->op_queue->number == COLLECTIVE_OP_QUEUE && call->device != comm->device)
        return error_set(err, COLL_ERR_INVALID,
                         "the stream is on device %d, but the communicator on device %d",
                         call->device->ordinal, comm->device->ordinal);
    return COLL_OK;
}

static bool group_spans_op_queues(struct list *calls)
{
    const struct op_queue *first = NULL;
    list_for_each(struct call, call, calls, in_queue) {
        if (call->spec.mode != MODE_STREAM)
            continue;
        if (first && first != call->op_queue)
            return true;
        first = call->op_queue;
    }
    return false;
}

void stream_survey(struct list *calls)
{
    if (!group_spans_op_queues(calls))
        return;
    list_for_each(struct call, call, calls, in_queue)
        call->op_queue->latest = NULL;
    list_for_each(struct call, call, calls, in_queue) {
        struct call *latest = call->op_queue->latest;
        if (!latest)
            whole_begin_group(call->op_queue);
        else if (call->spec.mode == MODE_STREAM)
            latest->stream.ends_run = false;
        call->stream.shares_group =
            call->spec.mode == MODE_STREAM && call_strand(call) != STRAND_COLLECTIVES;
        call->stream.ends_run = true;
        call->op_queue->latest = call;
    }
}

static coll_status stream_take_sync_point(struct call *call, struct error *err)
{
    struct coll_comm *comm = call->comm;
    struct request *request = &call->proxy.request;
    request->flags |= REQUEST_ON_STREAM |
                      (call->spec.device_factor ? REQUEST_FACTOR_IN_SYNC_POINT : 0) |
                      (whole_drains(call) ? REQUEST_DRAINS : 0);
    request->id = ++comm->streams.last_request_id ? comm->streams.last_request_id
                                                  : ++comm->streams.last_request_id;
    if (call->stream.capture) {
        request->flags |= REQUEST_PERSISTENT;
        return reserve_captured_sync_point(call, call->stream.capture, &request->sync_point, err);
    }
    request->ticket = call->op_queue->tickets++;
    return reserve_sync_point(comm, &request->sync_point, err);
}

static bool call_needs_no_gpu(const struct call *call)
{
    return !call_touches_gpu(call) && !call->spec.device_factor && !p2p_suits(call);
}

/*
 * The host drives a call on host memory where it can, since it has the faster ways for that. A
 * stand-in holds the stream at a sync point meanwhile.
 */
static coll_status stream_hand_to_host(struct call **place, struct error *err)
{
    struct call *call = *place;
    struct coll_comm *comm = call->comm;
    uint32_t sync_point;
    if (reserve_sync_point(comm, &sync_point, err))
        return err->status;
    struct call *stand_in = call_new(comm);
    if (!stand_in)
        return error_set(err, COLL_ERR_NO_MEMORY, "out of memory");
    stand_in->op_queue = call->op_queue;
    stand_in->spec = (struct call_spec){.mode = MODE_STREAM, .stream = call->spec.stream};
    stand_in->proxy.request =
        (struct request){.sync_point = sync_point, .id = 1, .ticket = call->op_queue->tickets};
    stand_in->device = call->device;
    stand_in->proxy.sync_point = &comm->streams.mapped_sync_points[sync_point];
    stand_in->stream.home = call->stream.home;
    stand_in->stream.capture = NULL;
    stand_in->stream.poison = NULL;
    *place = stand_in;
    if (poison_prepare(stand_in, call, err)) {
        call_free(call);
        return err->status;
    }
    release_add_hold(comm);
    call->host.held_sync_point = shm_sync_point(&comm->shm, comm->member, sync_point);
    call->device = NULL;
    call->stream.shares_group = false;
    call_start(call);
    return COLL_OK;
}

/* A kernel runs on the communicator's GPU, so a send or a receive on another's takes a side stream.
 */
static coll_status stream_borrow(struct call *call, struct error *err)
{
    struct client_device *home = call->device;
    call->stream.home = (struct home_stream){home, call->spec.stream};
    call->device = call->comm->device;
    return device_check(
        home,
        side_streams_fork(&call->comm->streams.side_streams, home, call->device,
                          op_queue_receives(call->op_queue->number) ? SIDE_RECEIVES : SIDE_SENDS,
                          &call->spec.stream),
        "enqueue on the stream", err);
}

static coll_status stream_submit(struct call **place, const struct call *previous,
                                 struct error *err)
{
    struct call *call = *place;
    if (stream_is_same(call, previous) && previous->stream.in_kernel && !previous->stream.capture &&
        p2p_suits(call)) {
        call->stream.capture = NULL;
        return p2p_start(call, err);
    }
    if (p2p_suits(call) && call->device != call->comm->device && stream_borrow(call, err))
        return err->status;
    DEVICE_GUARD(guard, call->device);
    if (device_check(call->device, guard.error, "use the stream's GPU", err) ||
        sync_points_map(call->comm, call->device, err) || capture_enter(call, err))
        return err->status;
    if (!call->stream.capture && list_empty(&call->pieces) && call_needs_no_gpu(call) &&
        shapes_longest(call->spec.shapes) && !whole_is_in_use(call))
        return stream_hand_to_host(place, err);
    if (p2p_suits(call))
        return p2p_start(call, err);
    if (proxy_prepare(call, err) || copy_prepare(call, err) || stream_take_sync_point(call, err) ||
        poison_prepare(call, call, err))
        return err->status;
    call->proxy.sync_point =
        &call->comm->streams.mapped_sync_points[call->proxy.request.sync_point];
    return proxy_submit(call, err);
}

/*
 * Whoever releases the streams halts the shm segment first. So either this call sees the halt and
 * enqueues nothing, or the release sees its sync point.
 */
struct call *stream_start(struct call *call, const struct call *previous)
{
    struct coll_comm *comm = call->comm;
    struct error err;
    call->stream.poison = NULL;
    call->stream.home.device = NULL;
    if (!shm_halted(&comm->shm) && stream_submit(&call, previous, &err))
        comm_fail(comm, &err);
    atomic_thread_fence(memory_order_seq_cst);
    call->stream.enqueues = !shm_halted(&comm->shm);
    call->stream.follows_replays = call->stream.enqueues && !call->stream.capture &&
                                   replay_order_is_needed(&call->op_queue->replay_order);
    if (!call->stream.enqueues && call->proxy.sync_point)
        atomic_store(
            &shm_poison_request(&comm->shm, comm->member, call->proxy.request.sync_point)->state,
            POISON_NONE);
    hardware_queues_note(call);
    comm->streams.calls_starting++;
    return call;
}
