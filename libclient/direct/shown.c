#include "libclient/direct/shown.h"

#include "libclient/call/lease.h"
#include "libclient/comm/mapping.h"
#include "libclient/direct/bounce.h"
#include "libclient/direct/eager.h"
#include "libclient/direct/single_copy.h"

/* Staged data should still be in its writer's cache when it is read. */
#define STAGED_BYTES_PER_RANK (128 * KIB)
/* Beyond this, a ring for each pair of ranks would take too much memory if all of it were used. */
#define MOST_MEMBERS_SPREAD 16

uint64_t staged_chunk_bytes(const struct call *call)
{
    uint32_t size = call->op_queue->size;
    /* In a broadcast every rank reads all of a round, and waits for the first. */
    uint32_t shares = call->spec.signature.collective == COLLECTIVE_BROADCAST ? 2 : size;
    return plan_chunk_bytes(&call->spec.signature, size,
                            min_u64(STAGED_BYTES_PER_RANK * shares, call->comm->round_bytes));
}

/*
 * Writing lines that a reader still caches is slow. An input that is pulled has the whole ring to
 * itself, so it goes round all of that, and the next call starts where this one ends. A sum gains
 * more from the smaller footprint.
 */
static void ring_spread(struct call *call, struct placed_buffer *buffer)
{
    const struct shape *shape = &call->spec.shapes[SIDE_INPUT];
    struct ring *ring = call->ring;
    buffer->slot_bytes = power_of_two_floor(ring->slot_bytes / shape->blocks);
    buffer->offset = ring->cursor;
    uint64_t used = round_up(shape->count * dtype_size(call->spec.signature.dtype), 128);
    ring->cursor = (ring->cursor + used) % (RING_SLOTS * buffer->slot_bytes);
}

bool call_streams(const struct call *call)
{
    const struct signature *signature = &call->spec.signature;
    return tuning_switches(
        &call->comm->tuning, SWITCH_LARGE_OUTPUT,
        &(struct call_size){signature->collective, call->op_queue->size, 1,
                            shapes_longest(call->spec.shapes) * dtype_size(signature->dtype)});
}

/*
 * If each rank writes a part of all outputs, the input is read once, and a root that is in place
 * does its share. That halves the time of two ranks. More gain only if outputs bypass the cache.
 */
static bool push_offer(struct call *call, struct envelope *envelope)
{
    const struct call_spec *spec = &call->spec;
    if (spec->signature.collective != COLLECTIVE_BROADCAST ||
        (call->op_queue->size != 2 && !call_streams(call)))
        return false;
    if (call->op_queue->self == spec->signature.root)
        return spec->kept != NO_BLOCK && call->host.leased[SIDE_INPUT] && !envelope->single_copy;
    if (!lease_open(call, SIDE_OUTPUT))
        return false;
    envelope->buffers[SIDE_OUTPUT].region = spec->operands[SIDE_OUTPUT].region;
    envelope->buffers[SIDE_OUTPUT].offset = spec->operands[SIDE_OUTPUT].offset;
    return true;
}

/* The envelope has the extents of only the blocks that concern this node's ranks. */
static void shapes_offer(const struct call *call, struct envelope *envelope)
{
    counters_reset(&envelope->counters);
    for (int side = 0; side < SIDE_COUNT; side++) {
        const struct shape *shape = &call->spec.shapes[side];
        envelope->buffers[side] = (struct placed_buffer){.count = shape->count};
        for (uint32_t peer = 0; shape->extents && shape->blocks && peer < call->op_queue->locals;
             peer++)
            envelope->extents[side][peer] = shape->extents[call->comm->local_ranks[peer]];
    }
}

coll_status shown_offer(struct call *call, struct envelope *envelope, struct error *err)
{
    const struct call_spec *spec = &call->spec;
    if (op_queue_crosses_nodes(call->op_queue)) {
        shapes_offer(call, envelope);
        return COLL_OK;
    }
    if (call_is_eager(call)) {
        if (spec->operands[SIDE_INPUT].span)
            memcpy(envelope->input, spec->operands[SIDE_INPUT].base,
                   spec->operands[SIDE_INPUT].span);
        return COLL_OK;
    }
    envelope->single_copy = single_copy_offer(call, envelope);
    envelope->bounced = !envelope->single_copy && bounce_offer(call, envelope);
    if (call->host.way)
        single_copy_note_offered(call, envelope);
    shapes_offer(call, envelope);
    if (envelope->single_copy)
        envelope->buffers[SIDE_INPUT].offset = (uintptr_t)spec->operands[SIDE_INPUT].base;
    for (int side = 0; !envelope->single_copy && side < SIDE_COUNT; side++) {
        const struct operand *operand = &spec->operands[side];
        struct placed_buffer *buffer = &envelope->buffers[side];
        if (!operand->span || (side == SIDE_OUTPUT && call_pulls(call)))
            continue;
        if (!spec->overwrites && lease_open(call, side)) {
            buffer->region = operand->region;
            buffer->offset = operand->offset;
            continue;
        }
        if (op_queue_ring(call->comm, call->op_queue, RING_HOST, NULL, &call->ring, err))
            return err->status;
        buffer->region = call->ring->memory.region;
        buffer->offset = ring_offset(call->ring, side);
        buffer->slot_bytes = staged_chunk_bytes(call);
        if (call_pulls(call) && !signature_traits(&spec->signature)->reduces &&
            call->comm->shm.members <= MOST_MEMBERS_SPREAD)
            ring_spread(call, buffer);
    }
    envelope->may_push = push_offer(call, envelope);
    return COLL_OK;
}

struct shape envelope_shape(const struct call *call, uint32_t peer, enum side side)
{
    const struct signature *signature = &call->spec.signature;
    const struct collective_traits *traits = signature_traits(signature);
    const struct envelope *envelope = envelope_of(call, peer);
    bool extents = traits->counts != COUNTS_UNIFORM && traits->per_rank[side];
    uint32_t blocks = signature_blocks(
        signature, side, op_queue_rank(call->comm, call->op_queue, peer), call->op_queue->locals);
    return (struct shape){blocks, envelope->buffers[side].count,
                          extents && blocks ? envelope->extents[side] : NULL};
}

static bool all_may_push(const struct call *call)
{
    for (uint32_t peer = 0; peer < call->op_queue->size; peer++)
        if (!envelope_of(call, peer)->may_push)
            return false;
    return true;
}

/* A peer waits only for the ranks that use its buffer, so for the others it may be gone. */
static bool call_uses_buffer_of(const struct call *call, uint32_t peer, enum side side, bool pulls)
{
    const struct shape *output = &call->spec.shapes[SIDE_OUTPUT];
    const struct collective_traits *traits = signature_traits(&call->spec.signature);
    return !pulls || (side == SIDE_INPUT && output->blocks &&
                      shape_count(output, collective_block(traits, SIDE_OUTPUT, peer)));
}

static coll_status view_bind(struct call *call, uint32_t peer, enum side side, bool pulls,
                             struct view *view, struct error *err)
{
    const struct placed_buffer *buffer = &envelope_of(call, peer)->buffers[side];
    *view = (struct view){.shape = envelope_shape(call, peer, side),
                          .ring_bytes = buffer->slot_bytes * RING_SLOTS};
    if (peer == call->op_queue->self) {
        view->base = buffer->slot_bytes ? call->ring->memory.base + buffer->offset
                                        : call->spec.operands[side].base;
    } else if (side == SIDE_INPUT && envelope_of(call, peer)->single_copy) {
        view->base = (char *)(buffer->offset | REMOTE_ADDRESS);
    } else if (buffer->region && call_uses_buffer_of(call, peer, side, pulls)) {
        struct local_peer *other = &call->op_queue->peers[peer];
        if (mapping_hold(call->comm, other->member, buffer->region, &other->mappings[side], err))
            return err->status;
        view->base = other->mappings[side]->memory.base + buffer->offset;
    }
    return COLL_OK;
}

coll_status shown_bind(struct call *call, struct direct_shape *shape, struct error *err)
{
    bool any_ring = false, any_buffer = false, pushes = all_may_push(call);
    bool pulls = !pushes && call_pulls(call);
    for (uint32_t peer = 0; peer < call->op_queue->size; peer++) {
        for (int side = 0; side < SIDE_COUNT; side++) {
            struct view *view = &call->op_queue->on_host.views[peer].of[BUFFER_SHOWN_INPUT + side];
            if (view_bind(call, peer, side, pulls, view, err))
                return err->status;
            const struct placed_buffer *buffer = &envelope_of(call, peer)->buffers[side];
            any_ring |= buffer->slot_bytes != 0;
            any_buffer |=
                (buffer->region && !buffer->slot_bytes) || envelope_of(call, peer)->single_copy;
        }
    }
    shape->access = !any_ring ? ACCESS_SHARED : any_buffer ? ACCESS_STAGED : ACCESS_RINGS;
    shape->algorithm =
        (uint8_t)(pushes ? DIRECT_PUSH : direct_choose(shape->collective, shape->access));
    return COLL_OK;
}
