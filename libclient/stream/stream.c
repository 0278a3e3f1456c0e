/*
 * A stream arrives at a call's gate, does the rank's part in moving the data, waits until the gate
 * opens and closes it again. It blocks at each wait, so a group's calls all arrive first, and those
 * that stage take turns round by round, in an order that is the same on every rank.
 *
 * A call that started before a failure is enqueued whole: once its stream has arrived, only its
 * waits keep the stream from moving on while the daemon still uses the buffers.
 */
#include "libclient/stream/stream.h"

#include "libclient/call/capture.h"
#include "libclient/call/poison.h"
#include "libclient/call/sync_points.h"
#include "libclient/comm/release.h"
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
static coll_status stream_hand_to_host(struct call **place, struct fault *fault)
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
    stand_in->gate = &comm->mapped_gates[gate];
    stand_in->capture = NULL;
    stand_in->poison = NULL;
    *place = stand_in;
    if (poison_prepare(stand_in, call, fault)) {
        call_free(call);
        return fault->status;
    }
    release_add_hold(comm);
    call->held_gate = board_gate(&comm->board, comm->member, gate);
    call->device = NULL;
    call_start(call);
    return COLL_OK;
}

static coll_status stream_submit(struct call **place, struct fault *fault)
{
    struct call *call = *place;
    VISIT(visit, call->device);
    if (device_check(call->device, visit.error, "use the stream's GPU", fault) ||
        gates_map(call->comm, call->device, fault) || capture_enter(call, &call->capture, fault))
        return fault->status;
    if (!call->capture && list_empty(&call->pieces) && call_needs_no_gpu(call) &&
        shapes_longest(call->order.shapes))
        return stream_hand_to_host(place, fault);
    if (relay_prepare(call, window_suits(call) ? LANE_GPU_DIRECT : LANE_DAEMON, fault) ||
        stream_take_gate(call, fault) || poison_prepare(call, call, fault))
        return fault->status;
    call->gate = &call->comm->mapped_gates[call->request.gate];
    return relay_submit(call, fault);
}

/* Whoever releases the streams halts the board first, and so sees the gate of a call that goes on.
 */
struct call *stream_start(struct call *call)
{
    struct coll_comm *comm = call->comm;
    struct fault fault;
    call->poison = NULL;
    if (!board_halted(&comm->board) && stream_submit(&call, &fault))
        comm_fail(comm, &fault);
    atomic_thread_fence(memory_order_seq_cst);
    call->enqueues = !board_halted(&comm->board);
    call->ordered = call->enqueues && !call->capture && call->track->replays.graphs;
    if (!call->enqueues && call->gate)
        atomic_store(&board_poison_order(&comm->board, comm->member, call->request.gate)->state,
                     POISON_NONE);
    queues_note(call);
    return call;
}

/* Puts the call in its track's order. Its GPU is current. */
static int stream_queue_up(struct call *call)
{
    return call->capture ? capture_arrive(call) : call->ordered ? replays_follow(call) : 0;
}

static int stream_make_way(struct call *call)
{
    return call->capture ? capture_pass(call) : call->ordered ? replays_precede(call) : 0;
}

static void stream_arrive(struct call *call)
{
    const struct order *order = &call->order;
    struct gate *own = board_gate(&call->comm->board, call->comm->member, call->request.gate);
    VISIT(visit, call->device);
    int error = visit.error ? visit.error : stream_queue_up(call);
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
    return call->enqueues && call->request.flags & REQUEST_SCRIPTED;
}

static bool call_has_rounds(const struct call *call)
{
    return call->enqueues && call_moves_data(call) && !call_is_scripted(call);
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
    if (relay_plan(call, &call->track->on_stream, stream_step, &fault)) {
        call->track->on_stream.executor.rounds = 0;
        comm_fail(call->comm, &fault);
    }
    stream_await_go(call, call->request.flags & REQUEST_GPU_DIRECT ? GO_DONE : GO_START);
}

static bool stream_add_round(struct call *call)
{
    VISIT(visit, call->device);
    return stream_ok(call, visit.error) && executor_advance(&call->track->on_stream.executor);
}

/*
 * Waits for the verdict on the call. In the daemon lane, the gate opens only for a success. Through
 * windows, the data is right if no rank's stream had been released by the time that it was read.
 */
static int stream_conclude(struct call *call)
{
    struct coll_comm *comm = call->comm;
    struct flag *flag = &board_gate(&comm->board, comm->member, call->request.gate)->go;
    struct flag *mapped = &call->gate->go;
    uint32_t least = GO_DONE;
    if (call->request.flags & REQUEST_GPU_DIRECT) {
        flag = &comm->board.intact[comm->member];
        mapped = comm->window->mapped_intact;
        least = 1;
    }
    int error = call->device->driver->stream_wait64(call->order.stream, mapped, least);
    return error ? error : poison_enqueue(call, &flag->value, mapped, least);
}

static void stream_pass(struct call *call)
{
    VISIT(visit, call->device);
    int error = visit.error ? visit.error : stream_conclude(call);
    if (!error)
        error = visit.driver->stream_write32(call->order.stream, &call->gate->go, 0);
    stream_ok(call, error ? error : stream_make_way(call));
}

/* A script that is alone in its group arrives by itself. */
static void stream_add_script(struct call *call, bool arrives)
{
    VISIT(visit, call->device);
    if (stream_ok(call, visit.error || !arrives ? visit.error : stream_queue_up(call)) &&
        script_enqueue(call, arrives))
        stream_ok(call, stream_make_way(call));
}

/* A wave holds at most one call of each track. */
static void stream_add_wave(struct call **calls, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (call_is_scripted(calls[i]))
            stream_add_script(calls[i], false);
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
        call->home = call->order.stream;
        call->aside =
            call->enqueues && call_moves_data(call) && strands & ((1U << call_strand(call)) - 1);
        if (call->aside)
            stream_ok(call,
                      sides_fork(call_sides(call), call->device, call->device,
                                 call_strand(call) == STRAND_SENDS ? SIDE_SENDS : SIDE_RECEIVES,
                                 &call->order.stream));
    }
}

static void stream_join(struct call *call)
{
    VISIT(visit, call->device);
    if (call->order.stream != call->home)
        stream_ok(call, visit.error ? visit.error
                                    : sides_join(call_sides(call), call->device, call->order.stream,
                                                 call->home));
    call->order.stream = call->home;
}

static void stream_finish(struct call *call)
{
    struct coll_comm *comm = call->comm;
    comm_lock(comm);
    if (call->enqueues && call->capture) {
        VISIT(visit, call->device);
        stream_ok(call, visit.error ? visit.error : capture_leave(call, call->capture));
        comm->calls_captured++;
    } else if (call->enqueues) {
        gate_lend(comm, call->request.gate, call->track, call->request.ticket);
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

static coll_status stream_add_together(struct call **calls, size_t count, struct fault *fault)
{
    if (count == 1 && call_is_scripted(calls[0]))
        stream_add_script(calls[0], true);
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
