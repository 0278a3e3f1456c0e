#include "libclient/stream/hardware_queues.h"

#include "libclient/p2p/p2p.h"
#include "libclient/progress/progress.h"

enum yield { YIELD_KERNELS = 1, YIELD_COPIES = 2 };

static bool spec_leaves_gpu(const struct call_spec *spec)
{
    for (int side = 0; side < SIDE_COUNT; side++) {
        const struct operand *operand = &spec->operands[side];
        if (operand->span && (!operand->device || operand->device->closed ||
                              operand->where.memory == GPU_MEMORY_MANAGED))
            return true;
    }
    return spec->device_factor;
}

static bool call_copies_with_host(const struct call *call)
{
    list_for_each(struct call, piece, &call->pieces, in_queue)
        if (spec_leaves_gpu(&piece->spec))
            return true;
    return list_empty(&call->pieces) && !call->stream.in_kernel && spec_leaves_gpu(&call->spec);
}

static struct call *op_queue_find_blocker(const struct op_queue *op_queue, uint64_t serial)
{
    if (!op_queue)
        return NULL;
    list_for_each(struct call, earlier, &op_queue->calls, in_queue)
        if (earlier->serial < serial &&
            (call_touches_gpu(earlier) || earlier->spec.device_factor || p2p_suits(earlier)))
            return earlier;
    return NULL;
}

static struct call *call_find_blocker(const struct call *call, uint64_t serial, unsigned yields)
{
    struct call *blocker = op_queue_find_blocker(call->op_queue, serial);
    if (blocker || !(yields & YIELD_COPIES))
        return blocker;
    return op_queue_find_blocker(call->comm->op_queues.by_number[COLLECTIVE_OP_QUEUE], serial);
}

void hardware_queues_note(struct call *call)
{
    struct op_queue *op_queue = call->op_queue;
    call->serial = ++call->comm->calls.last_serial;
    call->stream.yields = 0;
    if (call_copies_with_host(call) && call_find_blocker(call, call->serial, YIELD_COPIES))
        call->stream.yields = YIELD_COPIES;
    if (!call_find_blocker(call, call->serial, YIELD_KERNELS)) {
        op_queue->has_follower = false;
    } else if ((op_queue->has_follower && op_queue->follower != call->spec.stream) ||
               (call->device && call->device->info.queues == 1)) {
        call->stream.yields |= YIELD_KERNELS;
    } else {
        op_queue->has_follower = true;
        op_queue->follower = call->spec.stream;
    }
}

void hardware_queues_yield(struct call *call, uint64_t serial)
{
    comm_lock(call->comm);
    for (struct call *blocker; (blocker = call_find_blocker(call, serial, call->stream.yields));)
        comm_drive(call->comm, &blocker->done);
    comm_unlock(call->comm);
}
