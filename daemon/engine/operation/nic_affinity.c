#include "daemon/engine/operation/nic_affinity.h"

#include "daemon/device/gpu.h"
#include "daemon/engine/state/thread.h"

#define KNOWN_GPUS 64

static struct nic_affinity {
    bool placed; /* `rails` is known */
    bool tried;  /* the others are */
    bool reached;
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
            net_rails_near(engine_thread.net, gpu_device_info(gpus_find(gpu))->pci_address);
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
        net_reaches(engine_thread.net, affinity->memory, affinity->ordinal, view->base, 1);
    return affinity->reached;
}

/* Eager data must lie in host memory. Sizes alone decide what is eager, so that both ends agree. */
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
    if (shape->placement->node_count == 1 || !net_info(engine_thread.net)->gpu_memory ||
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

/*
 * Data that is staged for one GPU prefers that GPU's rails too. Data in which all of a node's GPUs
 * have a part prefers none, or it would crowd the rails of one.
 */
void nic_affinity_place(struct net_transfer *transfer, const struct engine_runner *runner,
                        const struct step *step)
{
    int16_t gpu =
        engine_runner_device(runner, step_inputs(&runner->plan, step)); /* its only operand */
    const struct collective_traits *traits =
        signature_traits(&runner->queue->member_queues[0].current->request.signature);
    if (gpu != PLAN_HOST) {
        transfer->memory = affinities[gpu].memory;
        transfer->device = affinities[gpu].ordinal;
    } else if (runner->queue->member_queue_count == 1 ||
               (!traits->reduces && traits->per_rank[SIDE_INPUT])) {
        gpu = engine_runner_device(runner, &step->measure.ref);
    }
    transfer->rails = gpu_rails(gpu);
}
