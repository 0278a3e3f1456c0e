/*
 * One call of all of an op queue's members. Across nodes the agreement runs beside the data, which
 * costs no latency, and the operation succeeds only when both are through. Private counts need the
 * agreement first, because it tells how many rounds there are.
 */
#include "daemon/device/device.h"
#include "daemon/device/region.h"
#include "daemon/device/scratch.h"
#include "daemon/engine/operation/engine_runner.h"
#include "daemon/engine/operation/signature_check.h"
#include "plan/node/node.h"

/* A round that stays on GPUs. Each costs a turn on the GPU, yet none should hog it. */
#define GPU_ROUND_BYTES (1024 * MIB)
#define SPARE_OPERATIONS 8
/* How long a weight counts on the links after its engine comm last had a long call there. */
#define WEIGHT_LINGERS (100 * MILLISECOND)
/* For this long after a short call on the links, other engine comms keep the queues there short. */
#define COURTESY_LINGERS (2 * MILLISECOND)
#define COURTEOUS_ROUNDS 1

struct engine_operation {
    struct engine_queue *queue;
    struct engine_operation *next_spare;
    struct signature_summary own, all;
    bool agreed;
    struct charge charge;
    struct engine_runner runners[PURPOSE_COUNT];
    struct views signature_check_views;
    uint64_t *audit; /* [member queue][side][rank] */
    int16_t devices[SIDE_COUNT][MAX_LOCAL_RANKS];
    uint64_t factors[MAX_LOCAL_RANKS];
    struct views views[MAX_LOCAL_RANKS];
};

static struct engine_operation *spare_operations;
static uint32_t spare_count;

static const struct request *first_request(const struct engine_operation *operation)
{
    return &operation->queue->member_queues[0].current->request;
}

static void operation_bind(struct engine_operation *operation, uint32_t index, enum side side,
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

static bool operation_plan(struct engine_operation *operation, enum runner_purpose purpose,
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
        .wide_partials = arithmetic_widens_partials(&execution->arithmetic),
        .scaled_inputs = arithmetic_scales_inputs(&execution->arithmetic),
        .devices = {operation->devices[SIDE_INPUT], operation->devices[SIDE_OUTPUT]}};
    shape.reached_gpus = nic_affinity_reached_gpus(&shape, signature, execution);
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

/* Fresh scratch costs nothing until the run's first step, which a failed engine comm never starts.
 */
static void operation_start_runner(struct engine_operation *operation, enum runner_purpose purpose,
                                   bool planned, const struct execution *execution)
{
    struct engine_comm *comm = operation->queue->comm;
    struct engine_runner *runner = &operation->runners[purpose];
    engine_runner_start(runner, operation->queue, purpose, planned, execution);
    runner->user.allowance = &comm->allowance;
    struct error err;
    if (charge_take(&operation->charge, comm->rank_map->account, QUOTA_HOST_MEMORY,
                    operation_cost(operation), &err))
        engine_comm_fail_with(comm, err.status, "\"%s\": no working memory for a call: %s",
                              comm->rank_map->name, err.text);
}

static void operation_start_data(struct engine_operation *operation, uint64_t longest)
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
        .count = request->flags & REQUEST_GPU_DIRECT ? 0 : longest,
        .streaming = size.nodes == 1 &&
                     tuning_switches(&queue->comm->rank_map->tuning, SWITCH_LARGE_OUTPUT, &size)};
    operation->runners[PURPOSE_DATA].is_incast =
        queue->is_pair || signature_traits(signature)->per_rank[SIDE_INPUT];
    plan_reset(&operation->runners[PURPOSE_DATA].plan);
    bool planned =
        !execution.count || operation_plan(operation, PURPOSE_DATA, signature, &execution);
    execution.chunk_bytes = operation_chunk_bytes(operation);
    operation_start_runner(operation, PURPOSE_DATA, planned, &execution);
}

static struct view host_view(void *base, uint32_t blocks, uint64_t count)
{
    return (struct view){.base = base, .shape = {blocks, count, NULL}, .device = PLAN_HOST};
}

static void operation_start_signature_check(struct engine_operation *operation)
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

static uint64_t *audit_counts(const struct engine_operation *operation, uint32_t index,
                              enum side side)
{
    return operation->audit + (size_t)(2 * index + side) * operation->queue->placement->size;
}

/* Some private count is not the one expected. An alltoall of the counts finds out whose. */
static void count_audit_start(struct engine_operation *operation)
{
    struct engine_queue *queue = operation->queue;
    uint32_t size = queue->placement->size;
    operation->audit =
        calloc((size_t)queue->member_queue_count * SIDE_COUNT * size, sizeof(uint64_t));
    for (uint32_t index = 0; operation->audit && index < queue->member_queue_count; index++) {
        for (uint32_t rank = 0; rank < size; rank++)
            audit_counts(operation, index, SIDE_INPUT)[rank] =
                member_queue_count_with(queue, index, SIDE_INPUT, rank);
        for (int side = 0; side < SIDE_COUNT; side++)
            operation_bind(operation, index, side,
                           host_view(audit_counts(operation, index, side), size, 1));
    }
    struct signature signature = {.collective = COLLECTIVE_ALLTOALL, .dtype = COLL_UINT64};
    struct execution execution = {.views = operation->views,
                                  .arithmetic = {.dtype = COLL_UINT64},
                                  .count = 1,
                                  .chunk_bytes = round_bytes(&queue->comm->rank_map->placement)};
    bool planned =
        operation->audit && operation_plan(operation, PURPOSE_AUDIT, &signature, &execution);
    operation_start_runner(operation, PURPOSE_AUDIT, planned, &execution);
}

/* The node that finds the fault tells the others, which just wait. */
static void count_audit_finish(struct engine_operation *operation)
{
    const struct engine_queue *queue = operation->queue;
    for (uint32_t index = 0; index < queue->member_queue_count; index++)
        for (uint32_t rank = 0; rank < queue->placement->size; rank++)
            if (!member_queue_expects(queue, index, rank,
                                      audit_counts(operation, index, SIDE_OUTPUT)[rank]))
                return;
    engine_runner_stop(&operation->runners[PURPOSE_AUDIT]);
}

static void operation_conclude_check(struct engine_operation *operation)
{
    engine_runner_stop(&operation->runners[PURPOSE_SIGNATURE_CHECK]);
    if (!signature_check_conclude(&operation->all, operation->queue))
        return;
    queue_note_all_arrived(operation->queue);
    operation->agreed = !operation->all.balance;
    /* Scratch is sized by this, and another node may have sent anything. */
    uint64_t longest = max_u64(operation->all.longest, operation->own.longest);
    if (!operation->agreed)
        count_audit_start(operation);
    else if (!operation->runners[PURPOSE_DATA].started)
        operation_start_data(operation, min_u64(longest, MAX_BUFFER_BYTES));
}

/* No member is in a call, so their counters can start again from zero. */
static bool queue_prepare_gpu_direct(struct engine_queue *queue)
{
    uint32_t direct = 0;
    for (uint32_t i = 0; i < queue->member_queue_count; i++)
        direct += !!(queue->member_queues[i].current->request.flags & REQUEST_GPU_DIRECT);
    if (direct && direct != queue->member_queue_count) {
        engine_comm_fail_with(queue->comm, COLL_ERR_INVALID, "\"%s\": ranks chose different lanes",
                              queue->comm->rank_map->name);
        return false;
    }
    for (uint32_t i = 0; i < direct; i++)
        counters_reset(&queue->comm->shm->gpu_counters[queue->member_queues[i].member->index]);
    return true;
}

struct engine_operation *operation_start(struct engine_queue *queue)
{
    struct signature_summary own;
    if (!signature_check_begin(&own, queue) || !queue_prepare_gpu_direct(queue))
        return NULL;
    struct engine_operation *operation = spare_operations;
    if (operation) {
        spare_operations = operation->next_spare;
        spare_count--;
    } else if (!(operation = calloc(1, sizeof *operation))) {
        engine_comm_fail_with(queue->comm, COLL_ERR_NO_MEMORY, "colld is out of memory");
        return NULL;
    }
    operation->queue = queue;
    engine_comm_begin_use(queue->comm,
                          USE_HOST); /* Each step looks whether the shm segment has halted. */
    operation->own = own;
    operation->agreed = queue->placement->node_count == 1;
    queue->operations++;
    if (operation->agreed)
        queue_note_all_arrived(queue);
    else
        operation_start_signature_check(operation);
    if (operation->agreed || signature_traits(&own.first.signature)->counts != COUNTS_PRIVATE)
        operation_start_data(operation, own.longest);
    return operation;
}

/*
 * A link serves what it is given in order, so engine comms share it by the rounds that they have in
 * flight. The heaviest has a full pipeline, and the others their part of one, on average over the
 * rounds.
 */
static void link_share_adjust(struct engine_runner *runner)
{
    static uint64_t heaviest, seen, short_comm, short_seen;
    struct executor *executor = &runner->executor;
    const struct rank_map *rank_map = runner->queue->comm->rank_map;
    uint64_t weight = rank_map->weight, now = clock_now();
    if (executor->rounds == 1) {
        short_comm = rank_map->id;
        short_seen = now;
        return;
    }
    if (weight >= heaviest || now - seen > WEIGHT_LINGERS) {
        heaviest = weight;
        seen = now;
    }
    bool courteous = short_comm != rank_map->id && now - short_seen < COURTESY_LINGERS;
    uint64_t part = (courteous ? COURTEOUS_ROUNDS : executor->depth) * weight;
    executor->most_in_flight =
        (uint32_t)max_u64((executor->oldest * part % heaviest + part) / heaviest, 1);
}

bool operation_advance(struct engine_operation *operation)
{
    bool moved = engine_runner_advance(&operation->runners[PURPOSE_SIGNATURE_CHECK]);
    if (engine_runner_done(&operation->runners[PURPOSE_SIGNATURE_CHECK]))
        operation_conclude_check(operation);
    moved |= engine_runner_advance(&operation->runners[PURPOSE_AUDIT]);
    if (engine_runner_done(&operation->runners[PURPOSE_AUDIT]))
        count_audit_finish(operation);
    struct engine_runner *data = &operation->runners[PURPOSE_DATA];
    if (!engine_runner_advance(data))
        return moved;
    if (operation->queue->placement->node_count > 1)
        link_share_adjust(data);
    return true;
}

bool operation_succeeded(const struct engine_operation *operation)
{
    return operation->agreed && engine_runner_done(&operation->runners[PURPOSE_DATA]) &&
           !operation->queue->comm->failed;
}

bool operation_is_quiet(const struct engine_operation *operation)
{
    for (int purpose = 0; purpose < PURPOSE_COUNT; purpose++)
        if (operation->runners[purpose].outstanding)
            return false;
    return true;
}

static void operation_destroy(struct engine_operation *operation)
{
    for (int purpose = 0; purpose < PURPOSE_COUNT; purpose++)
        plan_clear(&operation->runners[purpose].plan);
    free(operation);
}

void operation_free(struct engine_operation *operation)
{
    if (!operation)
        return;
    for (int purpose = 0; purpose < PURPOSE_COUNT; purpose++)
        engine_runner_stop(&operation->runners[purpose]);
    engine_comm_end_use(operation->queue->comm, USE_HOST);
    charge_refund(&operation->charge);
    free(operation->audit);
    operation->audit = NULL;
    if (spare_count == SPARE_OPERATIONS) {
        operation_destroy(operation);
        return;
    }
    operation->next_spare = spare_operations;
    spare_operations = operation;
    spare_count++;
}

void operations_clear(void)
{
    while (spare_operations) {
        struct engine_operation *operation = spare_operations;
        spare_operations = operation->next_spare;
        operation_destroy(operation);
    }
    spare_count = 0;
    transfers_clear();
}
