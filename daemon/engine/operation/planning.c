#include "daemon/engine/operation/planning.h"

#include "daemon/device/gpu.h"
#include "daemon/device/region.h"
#include "daemon/device/scratch.h"
#include "daemon/engine/operation/engine_runner.h"
#include "daemon/engine/state/failure.h"
#include "plan/node/node.h"

/* A round that stays on GPUs. Each costs a time slice there, yet none should hog the GPU. */
#define GPU_ROUND_BYTES (1024 * MIB)

static const struct request *first_request(const struct engine_operation *operation)
{
    return &operation->queue->member_queues[0].current->request;
}

void operation_bind(struct engine_operation *operation, uint32_t index, enum side side,
                    struct view view)
{
    operation->views[index].of[BUFFER_SHOWN_INPUT + side] = view;
    operation->devices[side][index] = view.device;
}

static struct view call_view(const struct engine_call *call, enum side side)
{
    const struct placed_buffer *buffer = &call->request.buffers[side];
    const struct region *region = call->regions[side];
    /* A buffer without data counts as lying with the other, so that it changes no plan. */
    const struct region *place = region ? region : call->regions[!side];
    return (struct view){.base = region ? region->base + buffer->offset : NULL,
                         .shape = call->shapes[side],
                         .ring_bytes = buffer->slot_bytes * RING_SLOTS,
                         .device = (int16_t)(place ? place->device->number : PLAN_HOST)};
}

bool operation_plan(struct engine_operation *operation, enum runner_purpose purpose,
                    const struct signature *signature, const struct execution *execution)
{
    const struct engine_queue *queue = operation->queue;
    struct node_shape shape = {
        .placement = queue->placement,
        .self = queue->self,
        .root = signature->root,
        .collective = signature->collective,
        .algorithm = node_choose(&queue->comm->rank_map->tuning, signature->collective,
                                 queue->placement, execution->count * dtype_size(signature->dtype)),
        .hip_gpus = gpus_of_vendor(GPU_HIP),
        .no_peer_access = queue->comm->rank_map->no_peer_access,
        .wide_partials = arithmetic_widens_partials(&execution->arithmetic),
        .scaled_inputs = arithmetic_scales_inputs(&execution->arithmetic),
        .devices = {operation->devices[SIDE_INPUT], operation->devices[SIDE_OUTPUT]}};
    return plan_node(&operation->runners[purpose].plan, &shape);
}

/* Rounds may be as long as the members' slots allow if the plan involves only GPUs. */
static uint64_t operation_chunk_bytes(const struct engine_operation *operation)
{
    const struct engine_queue *queue = operation->queue;
    const struct signature *signature = &first_request(operation)->signature;
    uint64_t usual = plan_chunk_bytes(signature, queue->placement->size,
                                      round_bytes(&queue->comm->rank_map->placement));
    uint64_t longest = plan_chunk_bytes(signature, queue->placement->size, GPU_ROUND_BYTES);
    if (queue->placement->node_count > 1 || operation->runners[PURPOSE_DATA].plan.scratch_blocks)
        return usual;
    for (uint32_t index = 0; index < queue->member_queue_count; index++) {
        for (int side = 0; side < SIDE_COUNT; side++) {
            const struct view *view = &operation->views[index].of[BUFFER_SHOWN_INPUT + side];
            if (view->base && view->device == PLAN_HOST)
                return usual;
            if (view->ring_bytes)
                longest = min_u64(longest, view->ring_bytes / RING_SLOTS);
        }
    }
    return longest;
}

static uint64_t operation_cost(const struct engine_operation *operation)
{
    uint64_t bytes = sizeof *operation;
    for (const struct engine_runner *runner = operation->runners;
         runner < operation->runners + PURPOSE_COUNT; runner++)
        if (runner->started)
            bytes += (runner->user.scratch ? runner->user.scratch->bytes : 0) +
                     runner->plan.step_count * sizeof(struct step) +
                     runner->plan.ref_count * sizeof(struct ref);
    return bytes;
}

/*
 * The quota may be charged after the start, because scratch gets its pages only when a step uses
 * it, and no step starts after a failure.
 */
void operation_start_runner(struct engine_operation *operation, enum runner_purpose purpose,
                            bool planned, const struct execution *execution)
{
    struct engine_comm *comm = operation->queue->comm;
    struct engine_runner *runner = &operation->runners[purpose];
    engine_runner_start(runner, operation->queue, purpose, planned, execution);
    runner->user.allowance = &comm->schedule.allowance;
    struct error err;
    if (charge_take(&operation->charge, comm->rank_map->account, QUOTA_HOST_MEMORY,
                    operation_cost(operation), &err))
        engine_comm_fail_with(comm, err.status, "\"%s\": no working memory for a call: %s",
                              comm->rank_map->name, err.text);
}

void operation_start_data(struct engine_operation *operation, uint64_t longest)
{
    struct engine_queue *queue = operation->queue;
    const struct request *request = first_request(operation);
    const struct signature *signature = &request->signature;
    for (uint32_t index = 0; index < queue->member_queue_count; index++) {
        const struct engine_call *call = queue->member_queues[index].current;
        operation->factors[index] = call->factor;
        for (int side = 0; side < SIDE_COUNT; side++)
            operation_bind(operation, index, side, call_view(call, side));
    }
    struct call_size size = {signature->collective, queue->placement->size,
                             queue->placement->node_count, longest * dtype_size(signature->dtype)};
    struct execution execution = {
        .views = operation->views,
        .arithmetic = {.dtype = signature->dtype,
                       .op = signature->op,
                       .ranks = queue->placement->size,
                       .narrow_partials = flags_allow_narrow_partials(queue->comm->rank_map->flags),
                       .factors = operation->factors},
        .count = longest,
        .streaming = size.nodes == 1 &&
                     tuning_switches(&queue->comm->rank_map->tuning, SWITCH_LARGE_OUTPUT, &size)};
    plan_reset(&operation->runners[PURPOSE_DATA].plan);
    bool planned =
        !execution.count || operation_plan(operation, PURPOSE_DATA, signature, &execution);
    execution.chunk_bytes = operation_chunk_bytes(operation);
    operation_start_runner(operation, PURPOSE_DATA, planned, &execution);
}

void operation_start_signature_check(struct engine_operation *operation)
{
    struct engine_queue *queue = operation->queue;
    struct engine_runner *runner = &operation->runners[PURPOSE_SIGNATURE_CHECK];
    struct view *views = operation->signature_check_views.of;
    views[BUFFER_SHOWN_INPUT] = host_view(&operation->own, 1, sizeof operation->own);
    views[BUFFER_SHOWN_OUTPUT] = host_view(&operation->all, 1, sizeof operation->all);
    struct execution execution = {.views = &operation->signature_check_views,
                                  .arithmetic = {.dtype = COLL_UINT8},
                                  .count = sizeof operation->own,
                                  .chunk_bytes = round_bytes(&queue->comm->rank_map->placement)};
    operation_start_runner(
        operation, PURPOSE_SIGNATURE_CHECK,
        plan_signature_check(&runner->plan, queue->placement->node_count, queue->self), &execution);
}
