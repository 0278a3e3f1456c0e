#include "daemon/engine/operation/engine_runner.h"

#include "daemon/device/scratch.h"
#include "daemon/engine/operation/signature_check.h"

#define SPARE_TRANSFERS 1024
#define KNOWN_GPUS 64

struct transfer {
    struct net_transfer net;
    struct engine_runner *runner;
    uint32_t *pending;
    bool holds_streams; /* it uses memory that a rank's stream would overwrite once released */
    struct transfer *next_spare;
};

static struct transfer *spare_transfers;
static uint32_t spare_count;

/* How the network stands to each GPU, found out when first needed. */
static struct nic_affinity {
    bool placed, tried, reached;
    uint32_t rails;
    enum net_memory memory;
    int ordinal;
} affinities[KNOWN_GPUS];

static uint32_t gpu_rails(int16_t gpu)
{
    if (gpu == PLAN_HOST || gpu >= KNOWN_GPUS)
        return 0;
    struct nic_affinity *affinity = &affinities[gpu];
    if (!affinity->placed)
        affinity->rails =
            net_rails_near(engine_net(), gpu_device_info(gpus_find(gpu))->pci_address);
    affinity->placed = true;
    return affinity->rails;
}

static bool view_is_reached(const struct view *view)
{
    if (!view->base || view->device == PLAN_HOST || view->device >= KNOWN_GPUS)
        return false;
    struct nic_affinity *affinity = &affinities[view->device];
    if (affinity->tried)
        return affinity->reached;
    const struct device *device = gpus_find(view->device);
    struct gpu_pointer pointer = gpu_device_describe_pointer(device, view->base);
    affinity->tried = true;
    affinity->memory = gpu_device_vendor(device) == GPU_CUDA ? NET_MEMORY_CUDA : NET_MEMORY_HIP;
    affinity->ordinal = pointer.device;
    affinity->reached =
        pointer.memory == GPU_MEMORY_DEVICE &&
        net_reaches(engine_net(), affinity->memory, affinity->ordinal, view->base, 1);
    return affinity->reached;
}

/* Sizes alone decide that, since both ends must agree. */
static bool call_may_have_eager_transfers(const struct node_shape *shape,
                                          const struct signature *signature, uint64_t count)
{
    uint64_t element = dtype_size(signature->dtype), nodes = shape->placement->node_count;
    uint64_t first = min_u64(count * element, plan_chunk_bytes(signature, shape->placement->size,
                                                               round_bytes(shape->placement)));
    const struct collective_traits *traits = signature_traits(signature);
    if (traits->counts != COUNTS_UNIFORM)
        return true;
    bool divides = signature->collective == COLLECTIVE_BROADCAST
                       ? nodes > 2
                       : traits->reduces && !traits->per_rank[SIDE_INPUT];
    if (!divides)
        return first <= NET_EAGER_BYTES;
    /* The last part gives up what the others gain by rounding. */
    return first / nodes <= NET_EAGER_BYTES + nodes * PLAN_PART_ALIGNMENT * element;
}

uint64_t nic_affinity_reached_gpus(const struct node_shape *shape,
                                   const struct signature *signature,
                                   const struct execution *execution)
{
    if (shape->placement->node_count == 1 || !net_info(engine_net())->gpu_memory ||
        call_may_have_eager_transfers(shape, signature, execution->count))
        return 0;
    uint64_t gpus = 0;
    for (uint32_t member = 0; member < placement_members(shape->placement, shape->self); member++) {
        for (int side = 0; side < SIDE_COUNT; side++) {
            const struct view *view = &execution->views[member].of[BUFFER_SHOWN_INPUT + side];
            if (view_is_reached(view))
                gpus |= (uint64_t)1 << view->device;
        }
    }
    return gpus;
}

static int16_t ref_device(const struct engine_runner *runner, const struct ref *ref)
{
    if (ref->buffer == BUFFER_SCRATCH)
        return PLAN_HOST;
    return runner->executor.execution.views[ref->member].of[ref->buffer].device;
}

/*
 * Data that is staged for one GPU prefers that GPU's rails too. What all of a node's GPUs have a
 * part in must not crowd on the rails of one.
 */
static void nic_affinity_place(struct net_transfer *transfer, const struct engine_runner *runner,
                               const struct step *step)
{
    int16_t gpu = ref_device(runner, step_inputs(&runner->plan, step)); /* its only operand */
    const struct collective_traits *traits =
        signature_traits(&runner->queue->member_queues[0].current->request.signature);
    if (gpu != PLAN_HOST) {
        transfer->memory = affinities[gpu].memory;
        transfer->device = affinities[gpu].ordinal;
    } else if (runner->queue->member_queue_count == 1 ||
               (!traits->reduces && traits->per_rank[SIDE_INPUT])) {
        gpu = ref_device(runner, &step->measure.ref);
    }
    transfer->rails = gpu_rails(gpu);
}

static void transfer_done(struct net_transfer *net, bool delivered)
{
    struct transfer *transfer = CONTAINER_OF(net, struct transfer, net);
    struct engine_comm *comm = transfer->runner->queue->comm;
    --*transfer->pending;
    transfer->runner->outstanding--;
    if (transfer->holds_streams)
        engine_comm_end_use(comm, USE_GPU);
    /* The net says why in a moment, and no call may succeed meanwhile. */
    if (!delivered)
        transfer->runner->broken = true;
    engine_thread_wake(comm);
    if (spare_count == SPARE_TRANSFERS) {
        free(transfer);
        return;
    }
    transfer->next_spare = spare_transfers;
    spare_transfers = transfer;
    spare_count++;
}

static bool send_reads_stream_buffer(const struct engine_runner *runner, const struct work *work)
{
    const struct ref *ref = step_inputs(&runner->plan, work->step);
    return runner->purpose == PURPOSE_DATA && ref->buffer != BUFFER_SCRATCH &&
           runner->queue->member_queues[ref->member].current->request.flags & REQUEST_ON_STREAM;
}

static bool transfer_start(struct engine_runner *runner, const struct work *work)
{
    const struct engine_queue *queue = runner->queue;
    struct transfer *transfer = spare_transfers;
    if (transfer) {
        spare_transfers = transfer->next_spare;
        spare_count--;
    } else if (!(transfer = malloc(sizeof *transfer))) {
        engine_comm_fail_with(queue->comm, COLL_ERR_NO_MEMORY, "colld is out of memory");
        return false;
    }
    bool sends = work->step->kind == STEP_SEND;
    uint32_t node = work->step->peer;
    uint64_t pair = (uint64_t)1 << 63 | (uint64_t)queue->pair[0] << 32 | queue->pair[1];
    size_t eager_bytes = runner->is_incast && !work->step->bundle ? queue->comm->incast_eager_bytes
                                                                  : NET_EAGER_BYTES;
    transfer->runner = runner;
    transfer->pending = work->pending;
    transfer->net = (struct net_transfer){
        .node = queue->is_pair ? queue->comm->rank_map->placement.node_of[queue->pair[node]] : node,
        .label = {.operation = queue->operations * PURPOSE_COUNT + runner->purpose,
                  .op_queue = queue->is_pair ? pair : 0,
                  .round = (uint32_t)work->round,
                  .tag = work->step->tag},
        .data = sends ? (void *)work->job.inputs[0] : work->job.outputs[0],
        .bytes = work->bytes,
        /* No node gets two operations ahead of another, so first rounds cannot pile up. */
        .eager = work->round == 0 && work->bytes <= eager_bytes,
        .done = transfer_done};
    if (!transfer->net.eager)
        nic_affinity_place(&transfer->net, runner, work->step);
    ++*work->pending;
    runner->outstanding++;
    transfer->holds_streams = transfer->net.memory != NET_MEMORY_HOST ||
                              (sends && send_reads_stream_buffer(runner, work));
    if (transfer->holds_streams && !engine_comm_begin_use(queue->comm, USE_GPU)) {
        transfer_done(&transfer->net, false);
        return false;
    }
    (sends ? net_send : net_receive)(queue->comm->net_comm, &transfer->net);
    return true;
}

static void device_finished(struct device_user *user, const struct error *err)
{
    struct engine_runner *runner = CONTAINER_OF(user, struct engine_runner, user);
    struct engine_comm *comm = runner->queue->comm;
    runner->outstanding--;
    if (err)
        engine_comm_fail(comm, err);
    engine_comm_end_use(comm, USE_GPU);
    engine_thread_wake(comm);
}

static struct device *device_find(int number)
{
    return number == PLAN_HOST ? &host_device : gpus_find(number);
}

static bool runner_compute(struct engine_runner *runner, const struct work *work)
{
    struct engine_comm *comm = runner->queue->comm;
    if (runner->purpose == PURPOSE_SIGNATURE_CHECK) {
        signature_check_merge(work->job.outputs[0], work->job.inputs[0], work->job.inputs[1]);
        return true;
    }
    struct error err;
    struct device *device = device_find(work->step->device);
    bool on_gpu = device != &host_device;
    enum device_start start = DEVICE_FULL;
    if (!on_gpu || engine_comm_begin_use(comm, USE_GPU))
        start = device->ops->start(device, work, &runner->user, &err);
    if (on_gpu && start != DEVICE_PENDING)
        engine_comm_end_use(comm, USE_GPU);
    if (start == DEVICE_PENDING) {
        runner->outstanding++;
    } else if (start == DEVICE_FULL) {
        comm->polling = true;
    } else if (start == DEVICE_FAILED) {
        engine_comm_fail(comm, &err);
    }
    return start == DEVICE_DONE || start == DEVICE_PENDING;
}

/* A member's slots may be larger than a round, and it may have fewer than the others. */
static uint64_t call_slots_before(const struct engine_call *call, uint64_t bytes, bool begun)
{
    const struct placed_buffer *buffers = call->request.buffers;
    uint64_t slot = 0, longest = 0;
    for (int side = 0; side < SIDE_COUNT; side++) {
        if (buffers[side].slot_bytes) {
            slot = buffers[side].slot_bytes;
            longest = max_u64(longest, call->shapes[side].count);
        }
    }
    if (!slot)
        return 0;
    longest *= dtype_size(call->request.signature.dtype);
    if (bytes >= longest)
        return divide_up(longest, slot);
    return begun ? divide_up(bytes, slot) : bytes / slot;
}

static bool staging_is_filled(const struct engine_runner *runner, uint64_t round)
{
    uint64_t end = (round + 1) * runner->executor.execution.chunk_bytes;
    for (uint32_t i = 0; i < runner->queue->member_queue_count; i++) {
        const struct engine_call *call = runner->queue->member_queues[i].current;
        uint64_t slots = call_slots_before(call, end, true);
        if (slots && atomic_load_explicit(&call->sync_point->filled, memory_order_acquire) < slots)
            return false;
    }
    return true;
}

static void staging_signal_done(const struct engine_runner *runner, uint64_t round)
{
    uint64_t end = (round + 1) * runner->executor.execution.chunk_bytes;
    uint32_t members = 0;
    for (uint32_t i = 0; i < runner->queue->member_queue_count; i++) {
        const struct engine_call *call = runner->queue->member_queues[i].current;
        uint64_t slots = call_slots_before(call, end, false);
        if (!slots)
            continue;
        atomic_store_explicit(&call->sync_point->go.value, GO_START + (uint32_t)slots,
                              memory_order_release);
        members |= member_bit(call->member->index);
    }
    if (members)
        shm_wake(runner->queue->comm->shm, members);
}

static bool runner_step(void *context, const struct work *work)
{
    struct engine_runner *runner = context;
    if (runner->queue->comm->failed || runner->broken || shm_halted(runner->queue->comm->shm))
        return false;
    switch (work->step->kind) {
    case STEP_WAIT:
        return runner->purpose != PURPOSE_DATA || staging_is_filled(runner, work->round);
    case STEP_SIGNAL:
        if (runner->purpose == PURPOSE_DATA)
            staging_signal_done(runner, work->round);
        return true;
    case STEP_SEND:
    case STEP_RECEIVE:
        return transfer_start(runner, work);
    default:
        return runner_compute(runner, work);
    }
}

void engine_runner_start(struct engine_runner *runner, struct engine_queue *queue,
                         enum runner_purpose purpose, bool planned,
                         const struct execution *execution)
{
    runner->queue = queue;
    runner->purpose = purpose;
    runner->user = (struct device_user){.finished = device_finished};
    struct execution *own = &runner->executor.execution;
    *own = *execution;
    own->plan = &runner->plan;
    own->pipeline = &runner->pipeline;
    own->backend = runner_step;
    own->context = runner;
    executor_start(&runner->executor);
    size_t bytes = planned ? executor_scratch_bytes(&runner->executor) : 0;
    if (!planned || (bytes && !(runner->user.scratch = scratch_take(bytes)))) {
        engine_comm_fail_with(queue->comm, COLL_ERR_NO_MEMORY, "colld is out of memory");
        return;
    }
    own->scratch = bytes ? runner->user.scratch->base : NULL;
    runner->started = true;
}

void engine_runner_stop(struct engine_runner *runner)
{
    scratch_return(runner->user.scratch);
    runner->user.scratch = NULL;
    runner->started = runner->broken = false;
}

void transfers_clear(void)
{
    while (spare_transfers) {
        struct transfer *transfer = spare_transfers;
        spare_transfers = transfer->next_spare;
        free(transfer);
    }
    spare_count = 0;
}
