/*
 * A stream arrives at a call's gate, does the rank's part in moving the data, waits until the gate
 * opens and closes it again. It blocks at each wait, so a group's calls all arrive first, and those
 * that stage take turns round by round, in an order that is the same on every rank.
 */
#include "libclient/stream.h"

#include "libclient/capture.h"
#include "libclient/gates.h"
#include "libclient/progress.h"
#include "libclient/queues.h"
#include "libclient/relay.h"
#include "libclient/script.h"
#include "libclient/window.h"

#define LAST_DEFAULT_STREAM 2 /* both vendors: the null, legacy and per-thread ones */

static bool stream_ok(struct call *call, int error)
{
    return call_gpu_ok(call, call->device, error, "enqueue on the stream");
}

static bool call_is_live(const struct call *call)
{
    return !board_halted(&call->comm->board);
}

/* A default stream is that of the buffers' GPU or else the communicator's, not the current one. */
static coll_status stream_find_device(struct call *call, struct fault *fault)
{
    const struct operand *operands = call->order.operands;
    struct device *own = operands[operands[SIDE_INPUT].device == NULL].device;
    call->device = own ? own : call->comm->device;
    if (call->device && (uintptr_t)call->order.stream <= LAST_DEFAULT_STREAM)
        return COLL_OK;
    int ordinal;
    if (gpu_driver_in_use()->stream_device(call->order.stream, &ordinal))
        return fault_set(fault, COLL_ERR_INVALID, "the stream belongs to no GPU");
    return device_get(call->comm->client, ordinal, &call->device, fault);
}

coll_status stream_check(struct call *call, struct fault *fault)
{
    const struct coll_comm *comm = call->comm;
    if (stream_find_device(call, fault))
        return fault->status;
    if (comm->window && call->track->number == COLLECTIVE_TRACK && call->device != comm->device)
        return fault_set(fault, COLL_ERR_INVALID,
                         "the stream is on device %d, but the communicator on device %d",
                         call->device->ordinal, comm->device->ordinal);
    return COLL_OK;
}

static coll_status stream_take_gate(struct call *call, struct fault *fault)
{
    struct coll_comm *comm = call->comm;
    struct request *request = &call->request;
    request->flags |= REQUEST_ON_STREAM | (call->order.device_factor ? REQUEST_FACTOR_IN_GATE : 0);
    request->id = ++comm->last_id ? comm->last_id : ++comm->last_id;
    request->flags |= script_suits(call) ? REQUEST_SCRIPTED : 0;
    if (call->capture) {
        request->flags |= REQUEST_PERSISTENT;
        return capture_take_gate(call, call->capture, &request->gate, fault);
    }
    request->ticket = call->track->tickets++;
    return gate_await(comm, &request->gate, fault);
}

static bool call_needs_no_gpu(const struct call *call)
{
    return !call_touches_gpu(call) && !call->order.device_factor && !window_suits(call);
}

/*
 * A copy of pageable memory would wait for its stream inside the driver, and so block the caller.
 * Where it can, the host drives the call instead, while a stand-in holds the stream at a gate.
 */
static coll_status stream_hand_to_host(struct call **place, struct gate *mapped,
                                       struct fault *fault)
{
    struct call *call = *place;
    struct coll_comm *comm = call->comm;
    uint32_t gate;
    if (gate_await(comm, &gate, fault))
        return fault->status;
    struct call *stand_in = call_new(comm);
    if (!stand_in)
        return fault_set(fault, COLL_ERR_NO_MEMORY, "out of memory");
    stand_in->track = call->track;
    stand_in->order = (struct order){.way = WAY_STREAM, .stream = call->order.stream};
    stand_in->request = (struct request){.gate = gate, .id = 1, .ticket = call->track->tickets};
    stand_in->device = call->device;
    stand_in->gate = &mapped[gate];
    stand_in->capture = NULL;
    *place = stand_in;
    call->held_gate = board_gate(&comm->board, comm->member, gate);
    call->device = NULL;
    call_start(call);
    return COLL_OK;
}

static coll_status stream_submit(struct call **place, struct fault *fault)
{
    struct call *call = *place;
    VISIT(visit, call->device);
    struct gate *mapped;
    if (device_check(call->device, visit.error, "use the stream's GPU", fault) ||
        gates_map(call->comm, call->device, &mapped, fault) ||
        capture_enter(call, &call->capture, fault))
        return fault->status;
    if (!call->capture && list_empty(&call->pieces) && call_needs_no_gpu(call) &&
        shapes_longest(call->order.shapes))
        return stream_hand_to_host(place, mapped, fault);
    if (relay_prepare(call, window_suits(call) ? LANE_GPU_DIRECT : LANE_DAEMON, fault) ||
        stream_take_gate(call, fault) || relay_submit(call, fault))
        return fault->status;
    call->gate = &mapped[call->request.gate];
    return COLL_OK;
}

struct call *stream_start(struct call *call)
{
    struct fault fault;
    if (call_is_live(call) && stream_submit(&call, &fault))
        comm_fail(call->comm, &fault);
    queues_note(call);
    return call;
}

static void stream_arrive(struct call *call)
{
    const struct order *order = &call->order;
    struct gate *own = board_gate(&call->comm->board, call->comm->member, call->request.gate);
    VISIT(visit, call->device);
    int error = visit.error;
    if (!error && order->device_factor)
        error = visit.driver->stream_copy(order->stream, &own->factor, order->device_factor,
                                          dtype_size(order->signature.dtype));
    if (!error)
        error = visit.driver->stream_write32(order->stream, &call->gate->arrived, call->request.id);
    stream_ok(call, error);
}

static bool stream_step(void *context, const struct work *work)
{
    struct call *call = context;
    const struct gpu_driver *driver = call->device->driver;
    if (work->step->kind == STEP_COPY || work->step->kind == STEP_REDUCE)
        return stream_ok(call, relay_move(call, work));
    const struct window *window = call->comm->window;
    struct relay_flag flag =
        relay_flag(call, work, call->gate, window ? window->mapped_counters : NULL);
    if (work->step->kind == STEP_WAIT)
        return stream_ok(call, driver->stream_wait64(call->order.stream, flag.word, flag.value));
    return stream_ok(call, driver->stream_write32(call->order.stream, flag.word, flag.value));
}

static bool call_moves_data(const struct call *call)
{
    return call->request.flags & REQUEST_GPU_DIRECT || request_is_staged(&call->request);
}

static bool call_is_scripted(const struct call *call)
{
    return call_is_live(call) && call->request.flags & REQUEST_SCRIPTED;
}

static bool call_has_rounds(const struct call *call)
{
    return call_is_live(call) && call_moves_data(call) && !call_is_scripted(call);
}

static void stream_await_go(struct call *call, uint32_t go)
{
    VISIT(visit, call->device);
    stream_ok(call, visit.error
                        ? visit.error
                        : visit.driver->stream_wait64(call->order.stream, &call->gate->go, go));
}

static void stream_begin_rounds(struct call *call)
{
    struct fault fault;
    if (relay_plan(call, &call->track->on_stream, stream_step, &fault))
        comm_fail(call->comm, &fault);
    else
        stream_await_go(call, call->request.flags & REQUEST_GPU_DIRECT ? GO_DONE : GO_START);
}

static bool stream_add_round(struct call *call)
{
    VISIT(visit, call->device);
    return stream_ok(call, visit.error) && executor_advance(&call->track->on_stream.executor);
}

static void stream_pass(struct call *call)
{
    void *stream = call->order.stream;
    VISIT(visit, call->device);
    int error = visit.error;
    if (!error && !(call->request.flags & REQUEST_GPU_DIRECT))
        error = visit.driver->stream_wait64(stream, &call->gate->go, GO_DONE);
    stream_ok(call, error ? error : visit.driver->stream_write32(stream, &call->gate->go, 0));
}

/* A wave holds at most one call of each track. */
static void stream_add_wave(struct call **calls, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (call_is_scripted(calls[i]))
            script_enqueue(calls[i], false);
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
        keys[i][0] = call->track->number == COLLECTIVE_TRACK;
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
        calls[i]->track->waves = 0;
    for (size_t i = 0; i < count; i++)
        calls[i]->wave = calls[i]->track->waves++;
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
    if (call->track->number == COLLECTIVE_TRACK)
        return STRAND_COLLECTIVES;
    return track_receives(call->track->number) ? STRAND_RECEIVES : STRAND_SENDS;
}

static struct sides *call_sides(struct call *call)
{
    return call->capture ? &call->capture->sides : &call->comm->sides;
}

/*
 * A peer may finish its receive before it starts its send, so in one group, sends, receives and
 * collectives must not take turns. All but one of these strands go to side streams.
 */
static void stream_fork(struct call **calls, size_t count)
{
    unsigned strands = 0;
    for (size_t i = 0; i < count; i++)
        if (call_is_live(calls[i]) && call_moves_data(calls[i]))
            strands |= 1U << call_strand(calls[i]);
    for (size_t i = 0; i < count; i++) {
        struct call *call = calls[i];
        call->home = call->order.stream;
        call->aside = call_is_live(call) && call_moves_data(call) &&
                      strands & ((1U << call_strand(call)) - 1);
        if (call->aside)
            stream_ok(call, sides_fork(call_sides(call), call->device, call_strand(call) - 1,
                                       &call->order.stream));
    }
}

static void stream_join(struct call *call)
{
    if (call->order.stream != call->home)
        stream_ok(call, sides_join(call_sides(call), call->order.stream, call->home));
    call->order.stream = call->home;
}

static void stream_finish(struct call *call)
{
    struct coll_comm *comm = call->comm;
    comm_lock(comm);
    if (call_is_live(call) && call->capture) {
        VISIT(visit, call->device);
        stream_ok(call, visit.error ? visit.error : capture_leave(call, call->capture));
    } else if (call_is_live(call)) {
        gate_lend(comm, call->request.gate, call->track, call->request.ticket);
    }
    list_for_each(struct call, piece, &call->pieces, in_queue)
        call_free(piece);
    call_free(call);
    comm_unlock(comm);
}

static void stream_add_steps(struct call **calls, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (call_is_live(calls[i]))
            stream_arrive(calls[i]);
    stream_fork(calls, count);
    stream_add_waves(calls, count);
    for (size_t i = 0; i < count; i++)
        if (calls[i]->aside)
            stream_join(calls[i]);
    for (size_t i = 0; i < count; i++)
        if (call_is_live(calls[i]) && !call_moves_data(calls[i]))
            stream_pass(calls[i]);
}

static coll_status stream_add_together(struct call **calls, size_t count, struct fault *fault)
{
    if (count == 1 && call_is_scripted(calls[0]))
        script_enqueue(calls[0], true);
    else
        stream_add_steps(calls, count);
    coll_status status = COLL_OK;
    for (size_t i = 0; i < count; i++) {
        struct coll_comm *comm = calls[i]->comm;
        stream_finish(calls[i]);
        if (!status && board_halted(&comm->board))
            status = comm_verdict(comm, fault);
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
coll_status stream_enqueue(struct call **calls, size_t count, struct fault *fault)
{
    coll_status status = COLL_OK;
    struct fault later;
    for (size_t first = 0, end = 1; first < count; first = end++) {
        while (end < count &&
               !(calls[end]->yields && call_strand(calls[end]) == STRAND_COLLECTIVES))
            end++;
        for (size_t i = first; i < end; i++)
            if (calls[i]->yields)
                queues_yield(calls[i], first_serial(calls + first, calls[i]));
        coll_status own = stream_add_together(calls + first, end - first, status ? &later : fault);
        status = status ? status : own;
    }
    return status;
}
