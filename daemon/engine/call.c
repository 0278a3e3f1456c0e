/* A rank's request, copied into the daemon's own memory and checked there. */
#include "base/text.h"
#include "daemon/device/region.h"
#include "daemon/engine/internal.h"

/* Room for far more than a rank's queued and captured calls, with their counts. */
#define MAX_CALL_BYTES (256 * MIB)

static size_t call_cost(size_t extent_count)
{
    return sizeof(struct call) + extent_count * sizeof(struct extent);
}

struct call *call_new(struct member *member, size_t extent_count, struct fault *fault)
{
    size_t cost = call_cost(extent_count);
    bool allowed = atomic_fetch_add(&member->call_bytes, cost) + cost <= MAX_CALL_BYTES;
    struct call *call = allowed ? malloc(cost) : NULL;
    if (!call) {
        atomic_fetch_sub(&member->call_bytes, cost);
        fault_format(fault, allowed ? COLL_ERR_NO_MEMORY : COLL_ERR_LIMIT,
                     "\"%s\": colld has no room for more calls of rank %u",
                     member->team->roster->name, member->rank);
        return NULL;
    }
    *call = (struct call){.member = member};
    list_init(&call->in_list);
    if (!charge_take(&call->charge, member->team->roster->account, QUOTA_HOST_MEMORY, cost, fault))
        return call;
    atomic_fetch_sub(&member->call_bytes, cost);
    free(call);
    return NULL;
}

static struct region *call_find_region(const struct call *call, enum side side)
{
    const struct member *member = call->member;
    return region_find(call->request.buffers[side].region,
                       member->team->roster->owners[member->index]);
}

struct call *call_decode(struct member *member, const Colld__Submit *submit, struct fault *fault)
{
    const Colld__Buffer *buffers[SIDE_COUNT] = {submit->input, submit->output};
    size_t counts[SIDE_COUNT];
    for (int side = 0; side < SIDE_COUNT; side++)
        counts[side] = buffers[side] ? buffers[side]->n_extents / 2 : 0;
    struct call *call = call_new(member, counts[SIDE_INPUT] + counts[SIDE_OUTPUT], fault);
    if (!call)
        return NULL;
    request_decode(&call->request, submit);
    struct extent *extents = call->extents;
    for (int side = 0; side < SIDE_COUNT; extents += counts[side++]) {
        /* Now, in the socket's order: a graph that never ran may be followed by a Release. */
        call->regions[side] = call_find_region(call, side);
        call->extent_counts[side] = counts[side];
        if (counts[side])
            memcpy(extents, buffers[side]->extents, counts[side] * sizeof *extents);
    }
    return call;
}

static void call_let_go(struct call *call)
{
    list_remove(&call->in_list);
    call->watch = NULL;
    for (int side = 0; side < SIDE_COUNT; side++) {
        region_drop(call->regions[side]);
        call->regions[side] = NULL;
    }
}

void call_destroy(struct call *call)
{
    call_let_go(call);
    charge_refund(&call->charge);
    atomic_fetch_sub(&call->member->call_bytes,
                     call_cost(call->extent_counts[SIDE_INPUT] + call->extent_counts[SIDE_OUTPUT]));
    free(call);
}

/* A call from the board is kept for the next one, so that a warm rank costs no allocation. */
void call_free(struct call *call)
{
    if (!call->from_board) {
        call_destroy(call);
        return;
    }
    call_let_go(call);
    list_append(&call->member->spare_calls, &call->in_list);
}

void call_describe(const struct call *call, char *text, size_t size)
{
    struct record record = {
        .signature = call->request.signature, .turn = call->turn, .track = call->request.track};
    roster_describe_call(call->member->team->roster, &record, text, size);
}

static coll_status call_check_shape(struct call *call, enum side side, uint32_t rank, uint32_t size,
                                    struct fault *fault)
{
    const struct signature *signature = &call->request.signature;
    const struct collective_traits *traits = signature_traits(signature);
    struct shape *shape = &call->shapes[side];
    *shape = (struct shape){.blocks = signature_blocks(signature, side, rank, size)};
    bool varies = traits->counts != COUNTS_UNIFORM;
    if (call->extent_counts[side] != (varies && traits->per_rank[side] ? shape->blocks : 0))
        return fault_set(fault, COLL_ERR_INVALID, "the number of counts is wrong");
    if (call->extent_counts[side]) {
        shape->extents = call->extents + (side ? call->extent_counts[SIDE_INPUT] : 0);
        for (uint32_t block = 0; block < shape->blocks; block++)
            shape->count = max_u64(shape->count, shape->extents[block].count);
    } else if (shape->blocks) {
        shape->count = varies ? call->request.buffers[side].count : signature->count;
    }
    if (shape_span(shape, signature->dtype) == UINT64_MAX)
        return fault_set(fault, COLL_ERR_INVALID, "a count is too large");
    return COLL_OK;
}

static coll_status call_check_buffer(struct call *call, enum side side, uint32_t size,
                                     struct fault *fault)
{
    const struct request *request = &call->request;
    const struct placed_buffer *buffer = &request->buffers[side];
    uint64_t span = shape_span(&call->shapes[side], request->signature.dtype);
    uint64_t slot = buffer->slot_bytes, other_slot = request->buffers[!side].slot_bytes;
    if (slot) {
        if (slot != power_of_two_floor(slot) || slot > 1024 * MIB || !span ||
            slot < plan_chunk_bytes(&request->signature, size,
                                    round_bytes(&call->member->team->roster->placement)) ||
            (other_slot && other_slot != slot))
            return fault_set(fault, COLL_ERR_INVALID, "a ring's slots have a wrong size");
        span = slot * RING_SLOTS * call->shapes[side].blocks;
    }
    if (!span || request->flags & REQUEST_GPU_DIRECT) {
        region_drop(call->regions[side]);
        call->regions[side] = NULL;
        return COLL_OK;
    }
    if (!call->regions[side] && !(call->regions[side] = call_find_region(call, side)))
        return fault_set(fault, COLL_ERR_INVALID, "a buffer was freed, or never was this client's");
    if (!range_fits(buffer->offset, span, call->regions[side]->bytes))
        return fault_set(fault, COLL_ERR_INVALID, "a buffer reaches past its allocation");
    return COLL_OK;
}

coll_status call_check(struct call *call, struct fault *fault)
{
    const struct request *request = &call->request;
    const struct member *member = call->member;
    const struct board *board = member->team->board;
    bool pair = request->track != COLLECTIVE_TRACK;
    uint32_t size = pair ? 2 : board->size;
    uint32_t rank = pair ? track_receives(request->track) : member->rank;
    if (request->track >= track_count(board->size) || request->gate >= BOARD_GATES)
        return fault_set(fault, COLL_ERR_INVALID, "its track or gate does not exist");
    bool on_stream = request->flags & REQUEST_ON_STREAM;
    if (request->flags & ~REQUEST_FLAGS || (on_stream && !request->id) ||
        (!on_stream && request->flags & (REQUEST_PERSISTENT | REQUEST_SCRIPTED)) ||
        (request->flags & REQUEST_SCRIPTED && !(request->flags & REQUEST_GPU_DIRECT)) ||
        (request->flags & REQUEST_GPU_DIRECT && member->team->roster->placement.node_count > 1))
        return fault_set(fault, COLL_ERR_INVALID, "its flags make no sense");
    if (signature_check(&request->signature, size, fault))
        return fault->status;
    if (pair != (request->signature.collective == COLLECTIVE_TRANSFER) ||
        (pair && request->signature.root))
        return fault_set(fault, COLL_ERR_INVALID, "its collective does not suit its track");
    for (int side = 0; side < SIDE_COUNT; side++)
        if (call_check_shape(call, side, rank, size, fault) ||
            call_check_buffer(call, side, size, fault))
            return fault->status;
    call->gate = board_gate(board, member->index, request->gate);
    return COLL_OK;
}
