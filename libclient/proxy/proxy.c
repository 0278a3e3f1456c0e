#include "libclient/proxy/proxy.h"

#include "libclient/call/lease.h"
#include "libclient/gpu/sync_points.h"
#include "libclient/p2p/p2p_buffer.h"
#include "libclient/progress/failure.h"

/* Returns with *staged set if the buffer cannot be shared. */
static coll_status proxy_share(struct call *call, enum side side, bool *staged, struct error *err)
{
    struct operand *operand = &call->spec.operands[side];
    bool may_share = list_empty(&call->pieces) && !(side == SIDE_INPUT && call->spec.overwrites);
    if (may_share && operand->device) {
        if (memory_import(call->comm->client, operand->device, &operand->where, &operand->region,
                          err))
            return err->status;
        operand->offset = (uint64_t)(operand->base - operand->where.base);
    }
    *staged = !may_share || !(operand->device ? operand->region : lease_open(call, side));
    call->request.buffers[side].region = operand->region;
    call->request.buffers[side].offset = operand->offset;
    if (*staged && !call->device)
        call->device = operand->device;
    return COLL_OK;
}

static enum ring_kind proxy_ring_kind(const struct call *call)
{
    if (!call->device)
        return RING_HOST;
    /* A group's transfers advance in step, for which their slots must have one size. */
    const struct signature *signature = &call->spec.signature;
    bool small = call->op_queue->number == COLLECTIVE_OP_QUEUE &&
                 shapes_longest(call->spec.shapes) * dtype_size(signature->dtype) <=
                     plan_chunk_bytes(signature, call->op_queue->size, call->comm->round_bytes);
    return small ? RING_GPU_SMALL : RING_GPU_LARGE;
}

static coll_status proxy_place(struct call *call, struct error *err)
{
    bool staged[SIDE_COUNT] = {false};
    for (int side = 0; side < SIDE_COUNT; side++)
        if (call->spec.operands[side].span && proxy_share(call, side, &staged[side], err))
            return err->status;
    if (!staged[SIDE_INPUT] && !staged[SIDE_OUTPUT])
        return COLL_OK;
    if (op_queue_ring(call->comm, call->op_queue, proxy_ring_kind(call), call->device, &call->ring,
                      err))
        return err->status;
    for (int side = 0; side < SIDE_COUNT; side++) {
        struct placed_buffer *buffer = &call->request.buffers[side];
        if (!staged[side])
            continue;
        buffer->region = call->ring->memory.region;
        buffer->offset = ring_offset(call->ring, side);
        buffer->slot_bytes =
            plan_chunk_bytes(&call->spec.signature, call->op_queue->size, call->ring->slot_bytes);
    }
    return COLL_OK;
}

static void proxy_publish_placement(const struct call *call)
{
    const struct operand *operands = call->spec.operands;
    const struct client_device *device = operands[operands[SIDE_INPUT].device == NULL].device;
    if (device && !call->comm->p2p)
        atomic_store_explicit(&call->comm->rank_block->gpu_placement,
                              device->closed ? GPU_PLACEMENT_THROUGH_HOST : GPU_PLACEMENT_DAEMON,
                              memory_order_relaxed);
}

coll_status proxy_prepare(struct call *call, enum lane lane, struct error *err)
{
    const struct call_spec *spec = &call->spec;
    call->request = (struct request){.signature = spec->signature,
                                     .ticket = call->ticket,
                                     .timeout_ms = spec->timeout_ms,
                                     .factor = spec->factor,
                                     .op_queue = call->op_queue->number};
    for (int side = 0; side < SIDE_COUNT; side++)
        call->request.buffers[side].count = spec->shapes[side].count;
    if (lane == LANE_GPU_DIRECT) {
        call->request.flags = REQUEST_GPU_DIRECT;
        return COLL_OK;
    }
    coll_status status = proxy_place(call, err);
    proxy_publish_placement(call);
    return status;
}

coll_status proxy_submit(struct call *call, struct error *err)
{
    struct coll_comm *comm = call->comm;
    struct rank_block *rank_block = comm->rank_block;
    const struct shape *shapes = call->spec.shapes;
    uint32_t submitted = atomic_load_explicit(&rank_block->submitted, memory_order_relaxed);
    if (!comm->client->daemon_lane_only && !shapes[SIDE_INPUT].extents &&
        !shapes[SIDE_OUTPUT].extents && !(call->request.flags & REQUEST_PERSISTENT) &&
        submitted - atomic_load_explicit(&rank_block->accepted, memory_order_acquire) < SHM_QUEUE) {
        rank_block->queue[submitted % SHM_QUEUE] = call->request;
        atomic_store_explicit(&rank_block->submitted, submitted + 1, memory_order_release);
        comm_wake_daemon(comm);
        return COLL_OK;
    }
    struct request_message message;
    request_encode(&message, &call->request, shapes);
    message.submit.handle = comm->handle;
    return client_send(comm->client, RPC(SUBMIT), &message.submit, err);
}

static bool proxy_plan_staging(struct call *call, struct runner *runner)
{
    struct execution *run = &runner->executor.execution;
    uint32_t blocks[SIDE_COUNT] = {0};
    for (int side = 0; side < SIDE_COUNT; side++) {
        const struct placed_buffer *buffer = &call->request.buffers[side];
        const struct shape *shape = &call->spec.shapes[side];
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
    return plan_staging(&runner->plan, blocks, call->spec.kept);
}

coll_status proxy_plan(struct call *call, struct runner *runner, executor_backend *backend,
                       struct error *err)
{
    const struct signature *signature = &call->spec.signature;
    runner->executor.execution = (struct execution){.plan = &runner->plan,
                                                    .views = runner->views,
                                                    .arithmetic = {.dtype = signature->dtype,
                                                                   .op = signature->op,
                                                                   .ranks = call->op_queue->size},
                                                    .chunk_bytes = call->comm->round_bytes,
                                                    .backend = backend,
                                                    .context = call};
    bool planned = true;
    if (call->request.flags & REQUEST_GPU_DIRECT)
        planned = p2p_plan(call, runner);
    else if (request_is_staged(&call->request))
        planned = proxy_plan_staging(call, runner);
    if (!planned)
        return error_set(err, COLL_ERR_NO_MEMORY, "out of memory");
    executor_start(&runner->executor);
    return COLL_OK;
}

struct proxy_flag proxy_flag(const struct call *call, const struct work *work,
                             struct sync_point *sync_point, struct counters *counters)
{
    const struct step *step = work->step;
    uint32_t rounds = (uint32_t)work->round + 1;
    bool waits = step->kind == STEP_WAIT;
    if (call->request.flags & REQUEST_GPU_DIRECT) {
        uint32_t member = waits ? step->peer : call->comm->member;
        return (struct proxy_flag){&counters[member].of[step->tag].flag.value, rounds};
    }
    return waits ? (struct proxy_flag){&sync_point->go.value, GO_START + rounds}
                 : (struct proxy_flag){&sync_point->filled, rounds};
}

int proxy_move(struct call *call, const struct work *work)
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
        op_queue_run_work(call->op_queue, work);
        return true;
    }
    DEVICE_GUARD(guard, call->device);
    return call_gpu_ok(call, call->device, guard.error ? guard.error : proxy_move(call, work),
                       "move data on the GPU");
}

static bool host_step(void *context, const struct work *work)
{
    struct call *call = context;
    bool gpu_direct = call->request.flags & REQUEST_GPU_DIRECT;
    if (work->step->kind == STEP_COPY || work->step->kind == STEP_REDUCE)
        return host_move(call, work);
    struct proxy_flag flag = proxy_flag(call, work, call->sync_point, call->comm->shm.gpu_counters);
    if (work->step->kind == STEP_WAIT) {
        call->will_be_woken = !gpu_direct;
        return atomic_load_explicit(flag.word, memory_order_acquire) >= flag.value;
    }
    if (!call_work_finished(call))
        return false;
    atomic_store_explicit(flag.word, flag.value, memory_order_release);
    if (!gpu_direct)
        comm_wake_daemon(call->comm);
    return true;
}

static bool sync_point_is_released(struct call *call)
{
    call->will_be_woken = true;
    return atomic_load_explicit(&call->sync_point->go.value, memory_order_acquire) == GO_DONE;
}

static enum call_progress phase_move(struct call *call)
{
    struct executor *executor = &call->op_queue->on_host.executor;
    if (executor_advance(executor))
        return PROGRESS_SOME;
    if (!executor_done(executor) || !call_work_finished(call) || !sync_point_is_released(call))
        return PROGRESS_NONE;
    /* A failure releases the others' streams, which then signal whatever they hold. */
    if (call->request.flags & REQUEST_GPU_DIRECT && shm_halted(&call->comm->shm))
        return PROGRESS_NONE;
    atomic_store_explicit(&call->sync_point->go.value, 0, memory_order_relaxed);
    sync_point_return(call->comm, call->request.sync_point);
    return PROGRESS_DONE;
}

/* With p2p buffers, the sync point opens to let the ranks start. */
static enum call_progress phase_signature_check(struct call *call)
{
    return sync_point_is_released(call) ? call_enter(call, phase_move) : PROGRESS_NONE;
}

static enum call_progress proxy_fail(struct call *call, struct error *err)
{
    comm_fail(call->comm, err);
    return call_enter(call, phase_failed);
}

static enum call_progress phase_submit(struct call *call)
{
    struct coll_comm *comm = call->comm;
    struct request *request = &call->request;
    struct error err;
    if (sync_point_take(comm, &request->sync_point, &err))
        return proxy_fail(call, &err);
    call->will_be_woken = false;
    if (request->sync_point == NO_SYNC_POINT)
        return PROGRESS_NONE;
    call->sync_point = shm_sync_point(&comm->shm, comm->member, request->sync_point);
    if (proxy_submit(call, &err) || proxy_plan(call, &call->op_queue->on_host, host_step, &err))
        return proxy_fail(call, &err);
    return call_enter(call,
                      request->flags & REQUEST_GPU_DIRECT ? phase_signature_check : phase_move);
}

enum call_progress proxy_begin(struct call *call, enum lane lane)
{
    struct error err;
    call->record->lane = lane;
    call->leased[SIDE_INPUT] = call->leased[SIDE_OUTPUT] =
        false; /* No rank used what it offered. */
    if (lane == LANE_GPU_DIRECT)
        call->device = call->comm->device;
    if (proxy_prepare(call, lane, &err))
        return proxy_fail(call, &err);
    return call_enter(call, phase_submit);
}
