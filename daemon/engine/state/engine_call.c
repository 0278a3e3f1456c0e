#include "daemon/engine/state/engine_call.h"

#include "daemon/device/region.h"
#include "proto/recorder.h"

/* Room for far more than a rank's queued and captured calls, with their counts. */
#define MAX_CALL_BYTES (256 * MIB)

static size_t call_cost(size_t extent_count)
{
    return sizeof(struct engine_call) + extent_count * sizeof(struct extent);
}

struct engine_call *engine_call_new(struct member *member, size_t extent_count, struct error *err)
{
    size_t cost = call_cost(extent_count);
    bool allowed = atomic_fetch_add(&member->shared.call_bytes, cost) + cost <= MAX_CALL_BYTES;
    struct engine_call *call = allowed ? malloc(cost) : NULL;
    if (!call) {
        atomic_fetch_sub(&member->shared.call_bytes, cost);
        error_format(err, allowed ? COLL_ERR_NO_MEMORY : COLL_ERR_LIMIT,
                     "\"%s\": colld has no room for more calls of %s", member->comm->rank_map->name,
                     RANK_NAME(member->comm->rank_map->global_ranks, member->rank));
        return NULL;
    }
    *call = (struct engine_call){.member = member};
    list_init(&call->in_list);
    if (!charge_take(&call->charge, member->comm->rank_map->account, QUOTA_HOST_MEMORY, cost, err))
        return call;
    atomic_fetch_sub(&member->shared.call_bytes, cost);
    free(call);
    return NULL;
}

static struct region *call_find_region(const struct engine_call *call, enum side side)
{
    const struct member *member = call->member;
    return region_find_mapped(call->request.buffers[side].region,
                              member->comm->rank_map->owners[member->index]);
}

struct engine_call *engine_call_decode(struct member *member, const Colld__Submit *submit,
                                       struct error *err)
{
    const Colld__Buffer *buffers[SIDE_COUNT] = {submit->input, submit->output};
    size_t counts[SIDE_COUNT];
    for (int side = 0; side < SIDE_COUNT; side++)
        counts[side] = buffers[side] ? buffers[side]->n_extents / 2 : 0;
    struct engine_call *call =
        engine_call_new(member, counts[SIDE_INPUT] + counts[SIDE_OUTPUT], err);
    if (!call)
        return NULL;
    request_decode(&call->request, submit);
    struct extent *extents = call->extents;
    for (int side = 0; side < SIDE_COUNT; extents += counts[side++]) {
        /* Not later: the next message may release the region, if this graph never runs. */
        call->regions[side] = call_find_region(call, side);
        call->extent_counts[side] = counts[side];
        if (counts[side])
            memcpy(extents, buffers[side]->extents, counts[side] * sizeof *extents);
    }
    return call;
}

struct engine_call *engine_call_of_buffered(const struct member_queue *sender, uint64_t seq,
                                            struct error *err)
{
    struct envelope *envelope = envelope_at(sender->envelopes, seq);
    struct signature signature = *(const volatile struct signature *)&envelope->signature;
    const struct rank_map *rank_map = sender->member->comm->rank_map;
    if (signature_validate(&signature, 1, err) || signature.collective != COLLECTIVE_TRANSFER ||
        signature.count > EAGER_BYTES / dtype_size(signature.dtype)) {
        error_format(err, COLL_ERR_INVALID, "\"%s\": a buffered send of %s is invalid",
                     rank_map->name, RANK_NAME(rank_map->global_ranks, sender->member->rank));
        return NULL;
    }
    struct engine_call *call = engine_call_new(sender->member, 0, err);
    if (!call)
        return NULL;
    call->request = (struct request){.signature = signature, .op_queue = sender->number};
    call->shapes[SIDE_INPUT] = (struct shape){.blocks = 1, .count = signature.count};
    call->buffered_input = signature.count ? (char *)envelope->input : NULL;
    call->seq = seq;
    return call;
}

void engine_call_drop_regions(struct engine_call *call)
{
    for (int side = 0; side < SIDE_COUNT; side++) {
        region_drop(call->regions[side]);
        call->regions[side] = NULL;
    }
}

static void call_drop_references(struct engine_call *call)
{
    list_remove(&call->in_list);
    call->watch = NULL;
    engine_call_drop_regions(call);
}

void engine_call_destroy(struct engine_call *call)
{
    call_drop_references(call);
    charge_refund(&call->charge);
    atomic_fetch_sub(&call->member->shared.call_bytes,
                     call_cost(call->extent_counts[SIDE_INPUT] + call->extent_counts[SIDE_OUTPUT]));
    free(call);
}

/* A call from the shm segment is kept for the next one, so that a warm rank costs no allocation. */
void engine_call_free(struct engine_call *call)
{
    if (!call->from_shm) {
        engine_call_destroy(call);
        return;
    }
    call_drop_references(call);
    list_append(&call->member->spare_calls, &call->in_list);
}

void engine_call_describe(const struct engine_call *call, char *text, size_t size)
{
    struct call_record record =
        shm_record_of(call->member->comm->shm, call->member->index, call->request.op_queue,
                      &call->request.signature, call->seq, LANE_DAEMON);
    rank_map_describe_call(call->member->comm->rank_map, &record, text, size);
}

static coll_status call_check_shape(struct engine_call *call, enum side side, uint32_t rank,
                                    uint32_t size, struct error *err)
{
    const struct signature *signature = &call->request.signature;
    const struct collective_traits *traits = signature_traits(signature);
    struct shape *shape = &call->shapes[side];
    *shape = (struct shape){.blocks = signature_blocks(signature, side, rank, size)};
    bool varies = traits->counts != COUNTS_UNIFORM;
    if (call->extent_counts[side] != (varies && traits->per_rank[side] ? shape->blocks : 0))
        return error_set(err, COLL_ERR_INVALID, "the number of counts is wrong");
    if (call->extent_counts[side]) {
        shape->extents = call->extents + (side ? call->extent_counts[SIDE_INPUT] : 0);
        for (uint32_t block = 0; block < shape->blocks; block++)
            shape->count = max_u64(shape->count, shape->extents[block].count);
    } else if (shape->blocks) {
        shape->count = varies ? call->request.buffers[side].count : signature->count;
    }
    if (shape_span(shape, signature->dtype) == UINT64_MAX)
        return error_set(err, COLL_ERR_INVALID, "a count is too large");
    return COLL_OK;
}

/* A slot must hold a round's chunk of a block. */
static uint64_t call_least_slot(const struct engine_call *call, uint32_t size, uint64_t span)
{
    const struct signature *signature = &call->request.signature;
    if (signature->collective == COLLECTIVE_TRANSFER)
        return min_u64(span, node_round_bytes(placement_of_pair(true)));
    return plan_chunk_bytes(signature, size,
                            node_round_bytes(&call->member->comm->rank_map->placement));
}

static coll_status call_check_buffer(struct engine_call *call, enum side side, uint32_t size,
                                     struct error *err)
{
    const struct request *request = &call->request;
    const struct placed_buffer *buffer = &request->buffers[side];
    uint64_t span = shape_span(&call->shapes[side], request->signature.dtype);
    uint64_t slot = buffer->slot_bytes, other_slot = request->buffers[!side].slot_bytes;
    if (slot) {
        if (slot != power_of_two_floor(slot) || slot > MAX_SLOT_BYTES || !span ||
            slot < call_least_slot(call, size, span) || (other_slot && other_slot != slot))
            return error_set(err, COLL_ERR_INVALID, "a ring's slots have a wrong size");
        span = slot * RING_SLOTS * call->shapes[side].blocks;
    }
    if (!span) {
        region_drop(call->regions[side]);
        call->regions[side] = NULL;
        return COLL_OK;
    }
    if (!call->regions[side] && !(call->regions[side] = call_find_region(call, side)))
        return error_set(err, COLL_ERR_INVALID, "a buffer was freed, or never was this client's");
    if (!range_fits(buffer->offset, span, call->regions[side]->bytes))
        return error_set(err, COLL_ERR_INVALID, "a buffer reaches past its allocation");
    return COLL_OK;
}

coll_status engine_call_check(struct engine_call *call, struct error *err)
{
    const struct request *request = &call->request;
    const struct member *member = call->member;
    const struct shm *shm = member->comm->shm;
    bool pair = request->op_queue != COLLECTIVE_OP_QUEUE;
    uint32_t size = pair ? 2 : shm->size;
    uint32_t rank = pair ? op_queue_receives(request->op_queue) : member->rank;
    if (request->op_queue >= op_queue_count(shm->size) || request->sync_point >= SHM_SYNC_POINTS)
        return error_set(err, COLL_ERR_INVALID, "its op queue or sync point does not exist");
    bool on_stream = request->flags & REQUEST_ON_STREAM;
    if (request->flags & ~REQUEST_FLAGS || (on_stream && !request->id) ||
        (request->flags & REQUEST_PERSISTENT && (!on_stream || request->flags & REQUEST_RELEASES)))
        return error_set(err, COLL_ERR_INVALID, "its flags make no sense");
    if (signature_validate(&request->signature, size, err))
        return err->status;
    if (pair != (request->signature.collective == COLLECTIVE_TRANSFER) ||
        (pair && request->signature.root))
        return error_set(err, COLL_ERR_INVALID, "its collective does not suit its op queue");
    for (int side = 0; side < SIDE_COUNT; side++)
        if (call_check_shape(call, side, rank, size, err) ||
            call_check_buffer(call, side, size, err))
            return err->status;
    call->sync_point = shm_sync_point(shm, member->index, request->sync_point);
    return COLL_OK;
}
