#include "libclient/stream/enqueue.h"

#include "libclient/call/gpu_work.h"
#include "libclient/comm/failure.h"
#include "libclient/gpu/capture.h"
#include "libclient/gpu/copy.h"
#include "libclient/gpu/poison.h"
#include "libclient/gpu/replay_order.h"
#include "libclient/gpu/sync_points.h"
#include "libclient/gpu/whole.h"
#include "libclient/p2p/enqueue.h"
#include "libclient/proxy/steps.h"
#include "libclient/stream/hardware_queues.h"

static bool stream_ok(struct call *call, int error)
{
    return call_gpu_ok(call, call->device, error, "enqueue on the stream");
}

/* Puts the call in its op queue's order. Its GPU is current. */
static int stream_follow_earlier_calls(struct call *call)
{
    return call->stream.capture           ? capture_arrive(call)
           : call->stream.follows_replays ? replay_order_follow(call)
                                          : 0;
}

static int stream_precede_later_calls(struct call *call)
{
    return call->stream.capture           ? capture_pass(call)
           : call->stream.follows_replays ? replay_order_precede(call)
                                          : 0;
}

static void stream_arrive(struct call *call)
{
    const struct call_spec *spec = &call->spec;
    DEVICE_GUARD(guard, call->device);
    int error = guard.error ? guard.error : stream_follow_earlier_calls(call);
    if (!error)
        error = p2p_yield(call);
    if (!error && spec->device_factor)
        error = copy_factor(call);
    if (!error)
        error = whole_copy_in(call);
    if (!error)
        error = guard.driver->stream_write32(spec->stream, &call->proxy.sync_point->arrived,
                                             call->proxy.request.id);
    stream_ok(call, error);
}

static bool stream_step(void *context, const struct work *work)
{
    struct call *call = context;
    const struct gpu_driver *driver = call->device->driver;
    if (work->step->kind == STEP_COPY)
        return stream_ok(call, proxy_move(call, work));
    if (!stream_ok(call, copy_flush(call)))
        return false;
    struct proxy_flag flag = proxy_flag(work, call->proxy.sync_point);
    if (work->step->kind == STEP_WAIT)
        return stream_ok(call, driver->stream_wait64(call->spec.stream, flag.word, flag.value));
    return stream_ok(call, driver->stream_write32(call->spec.stream, flag.word, flag.value));
}

static bool call_has_rounds(const struct call *call)
{
    return call->stream.enqueues && !call->stream.in_kernel &&
           request_is_staged(&call->proxy.request);
}

static bool call_only_waits(const struct call *call)
{
    return call->stream.enqueues && !call->stream.in_kernel && !call_has_rounds(call);
}

static void stream_add_rounds(struct call *call)
{
    struct runner *runner = &call->op_queue->on_stream;
    struct error err;
    if (proxy_plan(call, runner, stream_step, &err)) {
        comm_fail(call->comm, &err);
        return;
    }
    DEVICE_GUARD(guard, call->device);
    if (!stream_ok(call, guard.error
                             ? guard.error
                             : guard.driver->stream_wait64(call->spec.stream,
                                                           &call->proxy.sync_point->go, GO_START)))
        return;
    while (executor_advance(&runner->executor))
        continue;
    stream_ok(call, copy_flush(call));
}

/* Waits for the verdict on the call. The daemon sets GO_DONE only for a success. */
static int stream_conclude(struct call *call)
{
    struct coll_comm *comm = call->comm;
    struct flag *flag =
        &shm_sync_point(&comm->shm, comm->member, call->proxy.request.sync_point)->go;
    struct flag *mapped = &call->proxy.sync_point->go;
    int error = call->device->driver->stream_wait64(call->spec.stream, mapped, GO_DONE);
    if (!error)
        error = whole_copy_out(call);
    return error ? error : poison_enqueue(call, &flag->value, mapped, GO_DONE);
}

static void stream_pass(struct call *call)
{
    DEVICE_GUARD(guard, call->device);
    int error = guard.error ? guard.error : stream_conclude(call);
    if (!error)
        error = guard.driver->stream_write32(call->spec.stream, &call->proxy.sync_point->go, 0);
    stream_ok(call, error ? error : stream_precede_later_calls(call));
}

/* All ranks take the communicators of a group in one order. */
static int compare_turns(const void *left, const void *right)
{
    const struct call *a = *(struct call *const *)left, *b = *(struct call *const *)right;
    if (a->comm->id != b->comm->id)
        return a->comm->id < b->comm->id ? -1 : 1;
    return (a->serial > b->serial) - (a->serial < b->serial);
}

static bool call_is_collective(const struct call *call)
{
    return call_strand(call) == STRAND_COLLECTIVES;
}

/* Whether a kernel of sends or receives could hold up collectives that need the stream to move. */
static bool calls_need_two_streams(struct call *const *calls, size_t count)
{
    bool kernel_transfers = false, collectives = false;
    for (size_t i = 0; i < count; i++) {
        if (call_is_collective(calls[i]))
            collectives |= calls[i]->stream.stage || call_has_rounds(calls[i]);
        else
            kernel_transfers |= calls[i]->stream.in_kernel;
    }
    return kernel_transfers && collectives;
}

/*
 * Both kinds leave the caller's stream, whose hardware queue is unknown. Two streams that are made
 * one after the other get different ones. The collectives' stages move behind those of the others,
 * so that no kernel has both.
 */
static void stream_fork(struct call *call, uint32_t stages)
{
    bool collective = call_is_collective(call);
    call->stream.on_side_stream = call->stream.in_kernel || (collective && call->stream.enqueues);
    call->stream.own_stream = call->spec.stream;
    call->stream.stage += collective ? stages : 0;
    if (call->stream.on_side_stream)
        stream_ok(call, side_streams_fork(call_side_streams(call), call->device, call->device,
                                          collective ? SIDE_COLLECTIVES : SIDE_TRANSFERS,
                                          &call->spec.stream));
}

static void stream_join(struct call *call)
{
    DEVICE_GUARD(guard, call->device);
    if (call->spec.stream != call->stream.own_stream)
        stream_ok(call, guard.error
                            ? guard.error
                            : side_streams_join(call_side_streams(call), call->device,
                                                call->spec.stream, call->stream.own_stream));
    call->spec.stream = call->stream.own_stream;
}

static void stream_finish(struct call *call)
{
    struct coll_comm *comm = call->comm;
    comm->streams.calls_starting--;
    if (call->stream.enqueues && call->stream.capture) {
        DEVICE_GUARD(guard, call->device);
        stream_ok(call, guard.error ? guard.error : capture_leave(call, call->stream.capture));
        comm->streams.calls_captured++;
    } else if (call->stream.enqueues && !call->stream.in_kernel) {
        sync_point_return_later(comm, call->proxy.request.sync_point, call->op_queue,
                                call->proxy.request.ticket);
    }
    if (call->stream.home.device) {
        DEVICE_GUARD(guard, call->stream.home.device);
        stream_ok(call, guard.error
                            ? guard.error
                            : side_streams_join(&comm->streams.side_streams, call->device,
                                                call->spec.stream, call->stream.home.stream));
    }
    list_for_each(struct call, piece, &call->pieces, in_queue)
        call_free(piece);
    free(call->stream.poison);
    call_free(call);
}

/* The first calls are in the daemon lane, and the rest in kernels. */
static void stream_add_stage(struct call **calls, size_t count, size_t in_kernels)
{
    for (size_t i = 0; i < count; i++)
        if (calls[i]->stream.enqueues)
            stream_arrive(calls[i]);
    p2p_enqueue(calls + count, in_kernels);
    if (count > 1)
        qsort(calls, count, sizeof(struct call *), compare_turns);
    for (size_t i = 0; i < count; i++) {
        if (call_has_rounds(calls[i])) {
            stream_add_rounds(calls[i]);
            stream_pass(calls[i]);
        }
    }
    for (size_t i = 0; i < count; i++)
        if (call_only_waits(calls[i]) && call_is_collective(calls[i]))
            stream_pass(calls[i]);
}

static int compare_stages(const void *left, const void *right)
{
    const struct call *a = *(struct call *const *)left, *b = *(struct call *const *)right;
    if (a->stream.stage != b->stream.stage)
        return a->stream.stage < b->stream.stage ? -1 : 1;
    if (a->stream.in_kernel != b->stream.in_kernel)
        return a->stream.in_kernel - b->stream.in_kernel;
    return (a->serial > b->serial) - (a->serial < b->serial);
}

/* An op queue's calls in one stage are all in one lane, with no call of the host's between them. */
static void calls_number_stages(struct call **calls, size_t count)
{
    for (size_t i = 0; i < count; i++)
        calls[i]->op_queue->latest = NULL;
    for (size_t i = 0; i < count; i++) {
        struct call *call = calls[i];
        const struct call *latest = call->op_queue->latest;
        call->stream.stage =
            !latest
                ? 0
                : latest->stream.stage +
                      (latest->stream.in_kernel != call->stream.in_kernel ||
                       (call->stream.in_kernel && latest->kernel.ticket != call->kernel.ticket));
        call->op_queue->latest = call;
    }
}

static void stream_add_stages(struct call **calls, size_t count)
{
    size_t sorted = 1;
    while (sorted < count && compare_stages(&calls[sorted - 1], &calls[sorted]) < 0)
        sorted++;
    if (sorted < count)
        qsort(calls, count, sizeof(struct call *), compare_stages);
    for (size_t first = 0, end; first < count; first = end) {
        size_t in_kernels = 0;
        for (end = first; end < count && calls[end]->stream.stage == calls[first]->stream.stage;
             end++)
            in_kernels += calls[end]->stream.in_kernel;
        stream_add_stage(calls + first, end - first - in_kernels, in_kernels);
    }
}

static coll_status stream_add_together(struct call **calls, size_t count, struct error *err)
{
    calls_number_stages(calls, count);
    bool forks = calls_need_two_streams(calls, count);
    for (size_t i = 0; forks && i < count; i++)
        stream_fork(calls[i], (uint32_t)count);
    stream_add_stages(calls, count);
    for (size_t i = 0; i < count; i++)
        if (call_only_waits(calls[i]) && !call_is_collective(calls[i]))
            stream_pass(calls[i]);
    for (size_t i = 0; forks && i < count; i++)
        if (calls[i]->stream.on_side_stream)
            stream_join(calls[i]);
    coll_status status = COLL_OK;
    for (size_t i = 0; i < count;) {
        struct coll_comm *comm = calls[i]->comm;
        comm_lock(comm);
        while (i < count && calls[i]->comm == comm)
            stream_finish(calls[i++]);
        comm_unlock(comm);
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
        while (end < count && !(calls[end]->stream.yields && call_is_collective(calls[end])))
            end++;
        for (size_t i = first; i < end; i++)
            if (calls[i]->stream.yields)
                hardware_queues_yield(calls[i], first_serial(calls + first, calls[i]));
        coll_status own = stream_add_together(calls + first, end - first, status ? &later : err);
        status = status ? status : own;
    }
    return status;
}
