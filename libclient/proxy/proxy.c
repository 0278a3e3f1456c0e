#include "libclient/proxy/proxy.h"

#include "libclient/call/lease.h"
#include "libclient/call/sync_points.h"
#include "libclient/p2p/p2p_buffer.h"
#include "libclient/progress/failure.h"

/* Returns with *staged set if the buffer cannot be shared. */
static coll_status relay_share(struct call *call, enum side side, bool *staged, struct fault *fault)
{
    struct operand *operand = &call->order.operands[side];
    bool may_share = list_empty(&call->pieces) && !(side == SIDE_INPUT && call->order.overwrites);
    if (may_share && operand->device) {
        if (memory_import(call->comm->client, operand->device, &operand->where, &operand->region,
                          fault))
            return fault->status;
        operand->offset = (uint64_t)(operand->base - operand->where.base);
    }
    *staged = !may_share || !(operand->device ? operand->region : loan_open(call, side));
    call->request.buffers[side].region = operand->region;
    call->request.buffers[side].offset = operand->offset;
    if (*staged && !call->device)
        call->device = operand->device;
    return COLL_OK;
}

static enum ring_kind relay_ring_kind(const struct call *call)
{
    if (!call->device)
        return RING_HOST;
    /* A group's transfers advance in step, for which their slots must have one size. */
    const struct signature *signature = &call->order.signature;
    bool small = call->track->number == COLLECTIVE_TRACK &&
                 shapes_longest(call->order.shapes) * dtype_size(signature->dtype) <=
                     plan_chunk_bytes(signature, call->track->size, call->comm->round_bytes);
    return small ? RING_GPU_SMALL : RING_GPU_LARGE;
}

static coll_status relay_place(struct call *call, struct fault *fault)
{
    bool staged[SIDE_COUNT] = {false};
    for (int side = 0; side < SIDE_COUNT; side++)
        if (call->order.operands[side].span && relay_share(call, side, &staged[side], fault))
            return fault->status;
    if (!staged[SIDE_INPUT] && !staged[SIDE_OUTPUT])
        return COLL_OK;
    if (track_ring(call->comm, call->track, relay_ring_kind(call), call->device, &call->ring,
                   fault))
        return fault->status;
    for (int side = 0; side < SIDE_COUNT; side++) {
        struct placed_buffer *buffer = &call->request.buffers[side];
        if (!staged[side])
            continue;
        buffer->region = call->ring->memory.region;
        buffer->offset = ring_offset(call->ring, side);
        buffer->slot_bytes =
            plan_chunk_bytes(&call->order.signature, call->track->size, call->ring->slot_bytes);
    }
    return COLL_OK;
}

static void relay_show_placement(const struct call *call)
{
    const struct operand *operands = call->order.operands;
    const struct device *device = operands[operands[SIDE_INPUT].device == NULL].device;
    if (device && !call->comm->window)
        atomic_store_explicit(&call->comm->desk->gpu_placement,
                              device->closed ? GPU_PLACEMENT_THROUGH_HOST : GPU_PLACEMENT_DAEMON,
                              memory_order_relaxed);
}

coll_status relay_prepare(struct call *call, enum lane lane, struct fault *fault)
{
    const struct order *order = &call->order;
    call->request = (struct request){.signature = order->signature,
                                     .ticket = call->ticket,
                                     .timeout_ms = order->timeout_ms,
                                     .factor = order->factor,
                                     .track = call->track->number};
    for (int side = 0; side < SIDE_COUNT; side++)
        call->request.buffers[side].count = order->shapes[side].count;
    if (lane == LANE_GPU_DIRECT) {
        call->request.flags = REQUEST_GPU_DIRECT;
        return COLL_OK;
    }
    coll_status status = relay_place(call, fault);
    relay_show_placement(call);
    return status;
}

coll_status relay_submit(struct call *call, struct fault *fault)
{
    struct coll_comm *comm = call->comm;
    struct desk *desk = comm->desk;
    const struct shape *shapes = call->order.shapes;
    uint32_t submitted = atomic_load_explicit(&desk->submitted, memory_order_relaxed);
    if (!comm->client->daemon_lane_only && !shapes[SIDE_INPUT].extents &&
        !shapes[SIDE_OUTPUT].extents && !(call->request.flags & REQUEST_PERSISTENT) &&
        submitted - atomic_load_explicit(&desk->accepted, memory_order_acquire) < BOARD_QUEUE) {
        desk->queue[submitted % BOARD_QUEUE] = call->request;
        atomic_store_explicit(&desk->submitted, submitted + 1, memory_order_release);
        comm_ring(comm);
        return COLL_OK;
    }
    struct request_message message;
    request_encode(&message, &call->request, shapes);
    message.submit.handle = comm->handle;
    return client_tell(comm->client, ASK(SUBMIT), &message.submit, fault);
}

static bool relay_plan_staging(struct call *call, struct runner *runner)
{
    struct execution *run = &runner->executor.run;
    uint32_t blocks[SIDE_COUNT] = {0};
    for (int side = 0; side < SIDE_COUNT; side++) {
        const struct placed_buffer *buffer = &call->request.buffers[side];
        const struct shape *shape = &call->order.shapes[side];
        if (!buffer->slot_bytes)
            continue;
        blocks[side] = shape->blocks;
        run->count = max_u64(run->count, shape->count);
        run->chunk_bytes = buffer->slot_bytes;
        runner->views->of[side] = call_own_view(call, side);
        runner->views->of[BUFFER_SHOWN_INPUT + side] =
            (struct view){.base = call->ring->memory.base + buffer->offset,
                          .shape = *shape,
                          .ring_bytes = buffer->slot_bytes * RING_SLOTS};
    }
    runner->planned = (struct direct_shape){0};
    return plan_staging(&runner->plan, blocks, call->order.kept);
}

coll_status relay_plan(struct call *call, struct runner *runner, executor_backend *backend,
                       struct fault *fault)
{
    const struct signature *signature = &call->order.signature;
    runner->executor.run = (struct execution){
        .plan = &runner->plan,
        .views = runner->views,
        .arithmetic = {.dtype = signature->dtype, .op = signature->op, .ranks = call->track->size},
        .chunk_bytes = call->comm->round_bytes,
        .backend = backend,
        .context = call};
    bool planned = true;
    if (call->request.flags & REQUEST_GPU_DIRECT)
        planned = window_plan(call, runner);
    else if (request_is_staged(&call->request))
        planned = relay_plan_staging(call, runner);
    if (!planned)
        return fault_set(fault, COLL_ERR_NO_MEMORY, "out of memory");
    executor_start(&runner->executor);
    return COLL_OK;
}

struct relay_flag relay_flag(const struct call *call, const struct work *work, struct gate *gate,
                             struct counters *counters)
{
    const struct step *step = work->step;
    uint32_t rounds = (uint32_t)work->round + 1;
    bool waits = step->kind == STEP_WAIT;
    if (call->request.flags & REQUEST_GPU_DIRECT) {
        uint32_t member = waits ? step->peer : call->comm->member;
        return (struct relay_flag){&counters[member].of[step->tag].flag.value, rounds};
    }
    return waits ? (struct relay_flag){&gate->go.value, GO_START + rounds}
                 : (struct relay_flag){&gate->filled, rounds};
}

int relay_move(struct call *call, const struct work *work)
{
    if (work->step->kind == STEP_COPY)
        return call_copy(call, work->job.outputs[0], work->job.inputs[0], work->bytes);
    call->unfinished = true;
    return gpu_program_reduce(call->device->program, &work->job, call_stream(call));
}

/* --- Driven by the host --- */

static bool host_move(struct call *call, const struct work *work)
{
    if (!call->device) {
        track_run_work(call->track, work);
        return true;
    }
    VISIT(visit, call->device);
    return call_gpu_ok(call, call->device, visit.error ? visit.error : relay_move(call, work),
                       "move data on the GPU");
}

static bool host_step(void *context, const struct work *work)
{
    struct call *call = context;
    bool windows = call->request.flags & REQUEST_GPU_DIRECT;
    if (work->step->kind == STEP_COPY || work->step->kind == STEP_REDUCE)
        return host_move(call, work);
    struct relay_flag flag = relay_flag(call, work, call->gate, call->comm->board.gpu_counters);
    if (work->step->kind == STEP_WAIT) {
        call->rings = !windows;
        return atomic_load_explicit(flag.word, memory_order_acquire) >= flag.value;
    }
    if (!call_work_finished(call))
        return false;
    atomic_store_explicit(flag.word, flag.value, memory_order_release);
    if (!windows)
        comm_ring(call->comm);
    return true;
}

static bool gate_is_open(struct call *call)
{
    call->rings = true;
    return atomic_load_explicit(&call->gate->go.value, memory_order_acquire) == GO_DONE;
}

static enum progress phase_move(struct call *call)
{
    struct executor *executor = &call->track->on_host.executor;
    if (executor_advance(executor))
        return PROGRESS_SOME;
    if (!executor_done(executor) || !call_work_finished(call) || !gate_is_open(call))
        return PROGRESS_NONE;
    /* A failure releases the others' streams, which then signal whatever they hold. */
    if (call->request.flags & REQUEST_GPU_DIRECT && board_halted(&call->comm->board))
        return PROGRESS_NONE;
    atomic_store_explicit(&call->gate->go.value, 0, memory_order_relaxed);
    gate_return(call->comm, call->request.gate);
    return PROGRESS_DONE;
}

/* With windows, the gate opens to let the ranks start. */
static enum progress phase_agreement(struct call *call)
{
    return gate_is_open(call) ? call_enter(call, phase_move) : PROGRESS_NONE;
}

static enum progress relay_fail(struct call *call, struct fault *fault)
{
    comm_fail(call->comm, fault);
    return call_enter(call, phase_failed);
}

static enum progress phase_submit(struct call *call)
{
    struct coll_comm *comm = call->comm;
    struct request *request = &call->request;
    struct fault fault;
    if (gate_take(comm, &request->gate, &fault))
        return relay_fail(call, &fault);
    call->rings = false;
    if (request->gate == NO_GATE)
        return PROGRESS_NONE;
    call->gate = board_gate(&comm->board, comm->member, request->gate);
    if (relay_submit(call, &fault) || relay_plan(call, &call->track->on_host, host_step, &fault))
        return relay_fail(call, &fault);
    return call_enter(call, request->flags & REQUEST_GPU_DIRECT ? phase_agreement : phase_move);
}

enum progress relay_begin(struct call *call, enum lane lane)
{
    struct fault fault;
    call->record->lane = lane;
    call->lent[SIDE_INPUT] = call->lent[SIDE_OUTPUT] = false; /* No rank used what it offered. */
    if (lane == LANE_GPU_DIRECT)
        call->device = call->comm->device;
    if (relay_prepare(call, lane, &fault))
        return relay_fail(call, &fault);
    return call_enter(call, phase_submit);
}
