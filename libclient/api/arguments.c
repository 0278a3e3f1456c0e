#include "libclient/api/arguments.h"

#include <collclient_private.h>

#define FIRST_CALL_SIZE (offsetof(coll_call, factor) + sizeof(void *))

static const char *buffer_name(const struct arguments *arguments, enum side side)
{
    if (arguments->collective == COLLECTIVE_TRANSFER)
        return "buf";
    return side == SIDE_INPUT ? "send" : "recv";
}

/* Leaves *device NULL for host memory. */
static coll_status pointer_locate(struct coll_client *client, const struct gpu_driver *driver,
                                  const void *pointer, struct gpu_pointer *where,
                                  struct device **device, struct fault *fault)
{
    *device = NULL;
    if (!driver)
        return COLL_OK;
    driver->pointer_describe(pointer, where);
    if (where->memory != GPU_MEMORY_DEVICE && where->memory != GPU_MEMORY_MANAGED)
        return COLL_OK;
    return device_get(client, where->device, device, fault);
}

static coll_status read_factor(struct call *call, const struct gpu_driver *driver,
                               const void *factor, struct fault *fault)
{
    struct order *order = &call->order;
    struct gpu_pointer where;
    if (!factor)
        return fault_set(fault, COLL_ERR_INVALID, "op premul_sum needs call->factor");
    if (pointer_locate(call->comm->client, driver, factor, &where, &order->factor_device, fault))
        return fault->status;
    if (order->factor_device)
        order->device_factor = factor;
    else
        memcpy(&order->factor, factor, coll_dtype_size(order->signature.dtype));
    return COLL_OK;
}

static coll_status read_options(const coll_call *given, struct call *call,
                                const struct gpu_driver *driver, coll_request ***request,
                                struct fault *fault)
{
    struct order *order = &call->order;
    coll_call options = {0};
    if (given && options_read(&options, sizeof options, FIRST_CALL_SIZE, given, "call", fault))
        return fault->status;
    if (options.flags & ~(COLL_ON_STREAM | CALL_MAY_SWAP) || options.reserved)
        return fault_set(fault, COLL_ERR_INVALID, "call->flags %#x or ->reserved is unknown",
                         options.flags);
    if (options.flags & COLL_ON_STREAM && options.request)
        return fault_set(fault, COLL_ERR_INVALID, "a call on a stream cannot have a request");
    if (options.stream && !(options.flags & COLL_ON_STREAM))
        return fault_set(fault, COLL_ERR_INVALID, "call->stream needs the flag COLL_ON_STREAM");
    /* A process without a GPU has no stream with earlier work, so the call is in order at once. */
    bool on_stream = options.flags & COLL_ON_STREAM && driver;
    order->way = on_stream ? WAY_STREAM : (enum way)(options.request != NULL);
    order->stream = on_stream ? options.stream : NULL;
    order->timeout_ms = options.timeout_ms ? min_u64(options.timeout_ms, MAX_TIMEOUT_MS)
                                           : call->comm->invitation.options.timeout_ms;
    order->may_swap = options.flags & CALL_MAY_SWAP;
    order->factor = 0;
    order->device_factor = NULL;
    order->factor_device = NULL;
    *request = options.request;
    if (order->signature.op != COLL_PREMUL_SUM)
        return COLL_OK;
    return read_factor(call, driver, options.factor, fault);
}

static coll_status read_signature(const struct arguments *arguments, struct call *call,
                                  struct fault *fault)
{
    struct coll_comm *comm = call->comm;
    bool pair = arguments->collective == COLLECTIVE_TRANSFER;
    if (pair && (uint32_t)arguments->root >= comm->size)
        return fault_set(fault, COLL_ERR_INVALID, "peer %d is not a rank from 0 to %u",
                         arguments->root, comm->size - 1);
    call->order.signature = arguments_signature(arguments, comm);
    if (signature_check(&call->order.signature, comm->size, fault))
        return fault->status;
    call->track = track_get(comm, pair ? track_with((uint32_t)arguments->root, arguments->receives)
                                       : COLLECTIVE_TRACK);
    if (!call->track)
        return fault_set(fault, COLL_ERR_NO_MEMORY, "out of memory");
    if (pair)
        call->order.signature.refused = atomic_load(&call->track->seat->refused);
    return COLL_OK;
}

static coll_status read_extents(struct call *call, enum side side, const size_t *counts,
                                const size_t *offsets, struct fault *fault)
{
    struct shape *shape = &call->order.shapes[side];
    if (!counts)
        return fault_set(fault, COLL_ERR_INVALID, "the array of counts is NULL");
    if (!call->extents &&
        !(call->extents = calloc((size_t)SIDE_COUNT * shape->blocks, sizeof *call->extents)))
        return fault_set(fault, COLL_ERR_NO_MEMORY, "out of memory");
    struct extent *extents = call->extents + (size_t)side * shape->blocks;
    uint64_t end = 0;
    shape->count = 0;
    for (uint32_t block = 0; block < shape->blocks; block++) {
        extents[block] = (struct extent){offsets ? offsets[block] : end, counts[block]};
        end += counts[block];
        shape->count = max_u64(shape->count, counts[block]);
    }
    shape->extents = extents;
    return COLL_OK;
}

static coll_status read_shapes(const struct arguments *arguments, struct call *call,
                               struct fault *fault)
{
    struct signature *signature = &call->order.signature;
    const struct collective_traits *traits = signature_traits(signature);
    const struct track *track = call->track;
    for (int side = 0; side < SIDE_COUNT; side++) {
        struct shape *shape = &call->order.shapes[side];
        uint32_t blocks = signature_blocks(signature, side, track->self, track->size);
        *shape = (struct shape){blocks, blocks ? arguments->count : 0, NULL};
        bool second = side == SIDE_OUTPUT && traits->per_rank[SIDE_INPUT];
        if (traits->counts != COUNTS_UNIFORM && traits->per_rank[side] && blocks &&
            read_extents(call, side, second ? arguments->recv_counts : arguments->counts,
                         second ? arguments->recv_offsets : arguments->offsets, fault))
            return fault->status;
    }
    if (traits->counts == COUNTS_UNIFORM)
        signature->count = arguments->count;
    if (traits->counts == COUNTS_PUBLIC) {
        enum side divided = traits->per_rank[SIDE_INPUT] ? SIDE_INPUT : SIDE_OUTPUT;
        uint64_t digest = 0;
        for (uint32_t rank = 0; rank < track->size; rank++)
            digest = hash_mix(digest, arguments->counts[rank]);
        signature->digest = (uint32_t)digest;
        signature->count = call->order.shapes[divided].count;
        call->order.shapes[!divided].count = arguments->counts[track->self];
    }
    return COLL_OK;
}

/* HIP knows ranges that are mapped side by side only one at a time. Those can be staged. */
static size_t gpu_room(struct operand *operand)
{
    const struct gpu_driver *driver = operand->device->driver;
    struct gpu_pointer last = operand->where;
    size_t room = (size_t)(last.base + last.bytes - operand->base);
    while (driver->vendor == GPU_HIP && room < operand->span) {
        driver->pointer_describe(operand->base + room, &last);
        if (last.memory != GPU_MEMORY_DEVICE || last.base != operand->base + room)
            break;
        operand->where.exportable = false;
        room += last.bytes;
    }
    return room;
}

static coll_status read_operand(const struct arguments *arguments, struct call *call,
                                enum side side, const struct gpu_driver *driver,
                                struct fault *fault)
{
    struct operand *operand = &call->order.operands[side];
    const char *name = buffer_name(arguments, side);
    operand->base = (char *)arguments->buffers[side];
    operand->span = shape_span(&call->order.shapes[side], call->order.signature.dtype);
    operand->device = NULL;
    operand->region = operand->offset = 0;
    if (!operand->span)
        return COLL_OK;
    if (operand->span > UINTPTR_MAX - (uintptr_t)operand->base || operand->span == UINT64_MAX)
        return fault_set(fault, COLL_ERR_INVALID,
                         "a count or an offset is too large: %s may have at most %zu bytes", name,
                         (size_t)MAX_BUFFER_BYTES);
    if (!operand->base)
        return fault_set(fault, COLL_ERR_INVALID, "%s is NULL", name);
    struct allocation allocation;
    size_t room = SIZE_MAX;
    if (memory_find_host(call->comm->client, operand->base, &allocation)) {
        operand->region = allocation.region;
        operand->offset = (uint64_t)(operand->base - allocation.base);
        room = allocation.bytes - operand->offset;
    } else if (pointer_locate(call->comm->client, driver, operand->base, &operand->where,
                              &operand->device, fault)) {
        return fault->status;
    } else if (operand->device) {
        room = gpu_room(operand);
    }
    if (operand->span > room)
        return fault_set(fault, COLL_ERR_INVALID,
                         "%s needs %zu bytes, but its allocation ends after %zu", name,
                         (size_t)operand->span, room);
    return COLL_OK;
}

/* --- Overlaps --- */

struct range {
    uintptr_t start, end;
};

static struct range block_range(const struct order *order, enum side side, uint32_t block)
{
    size_t element = dtype_size(order->signature.dtype);
    uintptr_t start =
        (uintptr_t)order->operands[side].base + shape_offset(&order->shapes[side], block) * element;
    return (struct range){start, start + shape_count(&order->shapes[side], block) * element};
}

static bool ranges_overlap(struct range a, struct range b)
{
    return max_u64(a.start, b.start) < min_u64(a.end, b.end);
}

/* Also notes how the call is in place. */
static bool buffers_overlap_illegally(struct call *call)
{
    struct order *order = &call->order;
    const struct collective_traits *traits = signature_traits(&order->signature);
    struct range spans[SIDE_COUNT];
    for (int side = 0; side < SIDE_COUNT; side++) {
        spans[side].start = (uintptr_t)order->operands[side].base;
        spans[side].end = spans[side].start + order->operands[side].span;
    }
    order->overwrites = order->signature.collective == COLLECTIVE_ALLTOALL &&
                        spans[SIDE_INPUT].start == spans[SIDE_OUTPUT].start;
    order->kept = order->overwrites ? call->track->self : NO_BLOCK;
    if (order->overwrites || !ranges_overlap(spans[SIDE_INPUT], spans[SIDE_OUTPUT]))
        return false;
    bool has_in_place = !traits->per_rank[SIDE_INPUT] || !traits->per_rank[SIDE_OUTPUT];
    for (uint32_t i = 0; i < order->shapes[SIDE_INPUT].blocks; i++) {
        for (uint32_t j = 0; j < order->shapes[SIDE_OUTPUT].blocks; j++) {
            struct range input = block_range(order, SIDE_INPUT, i);
            struct range output = block_range(order, SIDE_OUTPUT, j);
            bool in_place = has_in_place && input.start == output.start &&
                            i == collective_block(traits, SIDE_INPUT, call->track->self) &&
                            j == collective_block(traits, SIDE_OUTPUT, call->track->self);
            if (!in_place && ranges_overlap(input, output))
                return true;
            if (in_place && !traits->reduces)
                order->kept = j;
        }
    }
    return false;
}

/* Blocks usually ascend, and only one that does not is compared with those before it. */
static bool output_blocks_overlap(const struct order *order)
{
    const struct shape *shape = &order->shapes[SIDE_OUTPUT];
    uintptr_t end = 0;
    for (uint32_t i = 0; shape->extents && i < shape->blocks; i++) {
        struct range block = block_range(order, SIDE_OUTPUT, i);
        if (block.start == block.end)
            continue;
        for (uint32_t j = 0; block.start < end && j < i; j++)
            if (ranges_overlap(block, block_range(order, SIDE_OUTPUT, j)))
                return true;
        end = max_u64(end, block.end);
    }
    return false;
}

coll_status arguments_read(const struct arguments *arguments, struct call *call,
                           coll_request ***request, struct fault *fault)
{
    const struct gpu_driver *driver = gpu_driver_in_use();
    if (read_signature(arguments, call, fault) ||
        read_options(arguments->options, call, driver, request, fault) ||
        read_shapes(arguments, call, fault) ||
        read_operand(arguments, call, SIDE_INPUT, driver, fault) ||
        read_operand(arguments, call, SIDE_OUTPUT, driver, fault))
        return fault->status;
    if (buffers_overlap_illegally(call))
        return fault_set(fault, COLL_ERR_INVALID,
                         "send and recv overlap, and not as the in-place form has them");
    if (output_blocks_overlap(&call->order))
        return fault_set(fault, COLL_ERR_INVALID, "the blocks of recv overlap");
    return COLL_OK;
}
