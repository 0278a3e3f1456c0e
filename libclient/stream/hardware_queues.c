#include "libclient/stream/hardware_queues.h"

#include "libclient/p2p/p2p_buffer.h"
#include "libclient/progress/progress.h"

enum yield { YIELD_KERNELS = 1, YIELD_COPIES = 2 };

static bool order_leaves_gpu(const struct order *order)
{
    for (int side = 0; side < SIDE_COUNT; side++) {
        const struct operand *operand = &order->operands[side];
        if (operand->span && (!operand->device || operand->device->closed ||
                              operand->where.memory == GPU_MEMORY_MANAGED))
            return true;
    }
    return order->device_factor;
}

static bool call_copies_with_host(const struct call *call)
{
    list_for_each(struct call, piece, &call->pieces, in_queue)
        if (order_leaves_gpu(&piece->order))
            return true;
    return list_empty(&call->pieces) && order_leaves_gpu(&call->order);
}

static struct call *track_find_rival(const struct track *track, uint64_t serial)
{
    if (!track)
        return NULL;
    list_for_each(struct call, earlier, &track->queue, in_queue)
        if (earlier->serial < serial &&
            (call_touches_gpu(earlier) || earlier->order.device_factor || window_suits(earlier)))
            return earlier;
    return NULL;
}

static struct call *call_find_rival(const struct call *call, uint64_t serial, unsigned yields)
{
    struct call *rival = track_find_rival(call->track, serial);
    if (rival || !(yields & YIELD_COPIES))
        return rival;
    return track_find_rival(call->comm->tracks[COLLECTIVE_TRACK], serial);
}

void queues_note(struct call *call)
{
    struct track *track = call->track;
    call->serial = ++call->comm->last_serial;
    call->yields = 0;
    if (call_copies_with_host(call) && call_find_rival(call, call->serial, YIELD_COPIES))
        call->yields = YIELD_COPIES;
    if (!call_find_rival(call, call->serial, YIELD_KERNELS)) {
        track->has_follower = false;
    } else if (track->has_follower && track->follower != call->order.stream) {
        call->yields |= YIELD_KERNELS;
    } else {
        track->has_follower = true;
        track->follower = call->order.stream;
    }
}

void queues_yield(struct call *call, uint64_t serial)
{
    comm_lock(call->comm);
    for (struct call *rival; (rival = call_find_rival(call, serial, call->yields));)
        comm_drive(call->comm, &rival->done);
    comm_unlock(call->comm);
}
