#include "libclient/proxy/submit.h"

#include "libclient/call/lease.h"
#include "libclient/gpu/capture.h"
#include "libclient/gpu/copy.h"
#include "libclient/gpu/whole.h"
#include "libclient/memory/import.h"

/*
 * Each round is a few operations on the stream. The driver queues about a thousand, and then holds
 * the caller until the peer comes, which may need that caller's next call.
 */
#define MOST_STREAM_OPERATIONS 192
#define SPAN_OVER_RING 8

static coll_status proxy_import(struct call *call, enum side side, struct error *err)
{
    struct operand *operand = &call->spec.operands[side];
    const struct operand *input = &call->spec.operands[SIDE_INPUT];
    struct request *request = &call->proxy.request;
    bool captured = call->spec.mode == MODE_STREAM && call->stream.capture;
    struct import_use use = {operand->device, captured, call->stream.shares_group,
                             max_u64(input->span, call->spec.operands[SIDE_OUTPUT].span)};
    struct import import = {input->region, request->flags & REQUEST_RELEASES_INPUT};
    bool in_input = side == SIDE_OUTPUT && request->buffers[SIDE_INPUT].region && input->device &&
                    input->where.id == operand->where.id;
    coll_status status =
        in_input ? COLL_OK : memory_import(call->comm->client, &operand->where, use, &import, err);
    operand->offset = (uint64_t)(operand->base - operand->where.base);
    request->buffers[side].region = operand->region = import.region;
    request->flags |= import.is_brief ? request_releases(side) : 0;
    return status;
}

/* Returns with *staged set if the buffer cannot be shared. */
static coll_status proxy_share(struct call *call, enum side side, bool *staged, struct error *err)
{
    struct operand *operand = &call->spec.operands[side];
    bool may_share = list_empty(&call->pieces) && !(side == SIDE_INPUT && call->spec.overwrites);
    if (may_share && operand->device && proxy_import(call, side, err))
        return err->status;
    *staged = !may_share || !(operand->device ? operand->region : lease_open(call, side));
    call->proxy.request.buffers[side].region = operand->region;
    call->proxy.request.buffers[side].offset = operand->offset;
    if (*staged && !call->device)
        call->device = operand->device;
    return COLL_OK;
}

static enum ring_kind proxy_ring_kind(const struct call *call)
{
    const struct signature *signature = &call->spec.signature;
    bool tiny = signature->collective == COLLECTIVE_TRANSFER &&
                signature->count * dtype_size(signature->dtype) <= TINY_SLOT_BYTES;
    if (!call->device)
        return tiny ? RING_HOST_TINY : RING_HOST;
    if (copy_needs_host_ring(call))
        return tiny ? RING_PINNED_TINY : RING_PINNED;
    if (tiny)
        return RING_GPU_TINY;
    bool small = call->op_queue->number == COLLECTIVE_OP_QUEUE &&
                 shapes_longest(call->spec.shapes) * dtype_size(signature->dtype) <=
                     plan_chunk_bytes(signature, call->op_queue->size, call->comm->round_bytes);
    return small ? RING_GPU_SMALL : RING_GPU_LARGE;
}

static void proxy_bound_rounds(struct call *call, const bool staged[SIDE_COUNT])
{
    const struct signature *signature = &call->spec.signature;
    uint64_t longest = shapes_longest(call->spec.shapes) * dtype_size(signature->dtype);
    uint64_t chunk = plan_chunk_bytes(signature, call->op_queue->size, call->ring->slot_bytes);
    uint64_t operations = 2, span = 0; /* A round has a signal, a wait and a copy for each block. */
    for (int side = 0; side < SIDE_COUNT; side++) {
        operations += staged[side] ? call->spec.shapes[side].blocks : 0;
        span = max_u64(span, staged[side] ? call->spec.operands[side].span : 0);
    }
    uint64_t most = min_u64(span / SPAN_OVER_RING / SIDE_COUNT / RING_SLOTS, MAX_SLOT_BYTES);
    uint64_t slot_bytes = call->ring->slot_bytes;
    for (;
         divide_up(longest, chunk) * operations > MOST_STREAM_OPERATIONS && 2 * slot_bytes <= most;
         chunk *= 2)
        slot_bytes *= 2;
    call->ring = ring_widen(call->comm->client, call->ring, slot_bytes);
}

static coll_status proxy_place(struct call *call, struct error *err)
{
    bool staged[SIDE_COUNT] = {false};
    for (int side = 0; side < SIDE_COUNT; side++)
        if (call->spec.operands[side].span && proxy_share(call, side, &staged[side], err))
            return err->status;
    if (!staged[SIDE_INPUT] && !staged[SIDE_OUTPUT])
        return COLL_OK;
    if (call->stream.shares_group)
        return whole_place(call, err);
    if (op_queue_ring(call->comm, call->op_queue, proxy_ring_kind(call), call->device, &call->ring,
                      err))
        return err->status;
    if (call->spec.mode == MODE_STREAM && call->device)
        proxy_bound_rounds(call, staged);
    for (int side = 0; side < SIDE_COUNT; side++) {
        struct placed_buffer *buffer = &call->proxy.request.buffers[side];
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

coll_status proxy_prepare(struct call *call, struct error *err)
{
    const struct call_spec *spec = &call->spec;
    struct coll_client *client = call->comm->client;
    if (client->lost && call->comm->reattaches && client_await_daemon(client, err))
        return err->status;
    call->proxy.generation = client->rpc.generation;
    call->proxy.request = (struct request){.signature = spec->signature,
                                           .ticket = call->host.ticket,
                                           .timeout_ms = spec->timeout_ms,
                                           .factor = spec->factor,
                                           .op_queue = call->op_queue->number};
    for (int side = 0; side < SIDE_COUNT; side++)
        call->proxy.request.buffers[side].count = spec->shapes[side].count;
    coll_status status = proxy_place(call, err);
    proxy_publish_placement(call);
    return status;
}

static coll_status request_send(struct coll_comm *comm, const struct request *request,
                                const struct shape shapes[SIDE_COUNT], struct error *err)
{
    struct request_message message;
    request_encode(&message, request, shapes);
    message.submit.handle = comm_handle(comm);
    return client_send(comm->client, RPC(SUBMIT), &message.submit, err);
}

coll_status proxy_submit(struct call *call, struct error *err)
{
    struct coll_comm *comm = call->comm;
    struct rank_block *rank_block = comm->rank_block;
    const struct shape *shapes = call->spec.shapes;
    uint32_t submitted = atomic_load_explicit(&rank_block->submitted, memory_order_relaxed);
    struct request *request = &call->proxy.request;
    if (request->flags & REQUEST_PERSISTENT && capture_keep(call, err))
        return err->status;
    /* Whoever loses the daemon says so and then reads the counts, so one sees the other. */
    comm->requests += !(request->flags & REQUEST_PERSISTENT);
    if (comm->client->lost || call->proxy.generation != comm->client->rpc.generation)
        return rpc_lost(&comm->client->rpc, err);
    if (!comm->client->daemon_lane_only && !shapes[SIDE_INPUT].extents &&
        !shapes[SIDE_OUTPUT].extents &&
        !(request->flags & (REQUEST_PERSISTENT | REQUEST_RELEASES)) &&
        submitted - atomic_load_explicit(&rank_block->accepted, memory_order_acquire) < SHM_QUEUE) {
        rank_block->queue[submitted % SHM_QUEUE] = *request;
        atomic_store_explicit(&rank_block->submitted, submitted + 1, memory_order_release);
        comm_wake_daemon(comm);
        return COLL_OK;
    }
    coll_status status = request_send(comm, request, shapes, err);
    request->flags &= ~REQUEST_RELEASES; /* That is now up to the daemon. */
    return status;
}

/* A graph whose memory has been freed cannot run again, and needs no request. */
static coll_status request_resubmit(struct coll_comm *comm, struct captured_request *kept,
                                    struct error *err)
{
    for (int side = 0; side < SIDE_COUNT; side++) {
        struct placed_buffer *buffer = &kept->request.buffers[side];
        const struct operand *operand = &kept->operands[side];
        struct gpu_pointer where;
        bool staged = buffer->slot_bytes || (kept->whole && operand->span);
        if (staged)
            buffer->region = kept->ring->memory.region;
        if (staged || !operand->span)
            continue;
        operand->device->driver->pointer_describe(operand->base, &where);
        if (where.memory != GPU_MEMORY_DEVICE || where.id != operand->where.id)
            return COLL_OK;
        struct import_use use = {operand->device, .is_captured = true, .stages_whole = true};
        struct import import;
        if (memory_import(comm->client, &where, use, &import, err))
            return err->status;
        if (!(buffer->region = import.region))
            return error_set(err, COLL_ERR_DEVICE, "colld can no longer use a graph's buffer");
    }
    return request_send(comm, &kept->request, kept->shapes, err);
}

coll_status proxy_resubmit_graphs(struct coll_comm *comm, struct error *err)
{
    list_for_each(struct capture, capture, &comm->streams.captures, node)
        for (uint32_t i = 0; i < capture->request_count; i++)
            if (request_resubmit(comm, &capture->requests[i], err))
                return err->status;
    return COLL_OK;
}
