#include "libclient/direct/direct.h"

#include "libclient/call/lease.h"
#include "libclient/comm/failure.h"
#include "libclient/comm/mapping.h"
#include "libclient/direct/bounce.h"
#include "libclient/direct/eager.h"
#include "libclient/direct/network.h"
#include "libclient/direct/single_copy.h"
#include "libclient/proxy/proxy.h"

#include <errno.h>

/* Staged data should still be in its writer's cache when it is read. */
#define STAGED_BYTES_PER_RANK (128 * KIB)
/* Between rounds a rank notices a failure, and serves its other calls. */
#define SHARED_CHUNK_BYTES (16 * MIB)
/* Beyond this, a ring for each pair of ranks would take too much memory if all of it were used. */
#define MOST_MEMBERS_SPREAD 16

static bool call_is_eager(const struct call *call)
{
    return eager_suits(call->comm, &call->spec.signature, call->op_queue->size);
}

static uint64_t staged_chunk_bytes(const struct call *call)
{
    uint32_t size = call->op_queue->size;
    return plan_chunk_bytes(&call->spec.signature, size,
                            min_u64(STAGED_BYTES_PER_RANK * size, call->comm->round_bytes));
}

static bool call_pulls(const struct call *call)
{
    return direct_choose(call->spec.signature.collective, ACCESS_STAGED) == DIRECT_PULL;
}

/*
 * Writing lines that a reader still caches is slow. An input that is pulled has the whole ring to
 * itself, so it goes round all of that, and the next call starts where this one ends.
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

coll_status direct_offer(struct call *call, struct envelope *envelope, struct error *err)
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
        if (call_pulls(call) && call->comm->shm.members <= MOST_MEMBERS_SPREAD)
            ring_spread(call, buffer);
    }
    return COLL_OK;
}

static struct envelope *envelope_of(const struct call *call, uint32_t peer)
{
    return op_queue_envelope(call->op_queue, peer, call->host.seq);
}

static bool direct_move(struct call *call, const struct work *work)
{
    struct op_queue *op_queue = call->op_queue;
    const struct ref *input = step_inputs(&op_queue->on_host.plan, work->step);
    /* The other algorithms pass each line to and fro, so streaming gains them nothing. */
    if (op_queue->on_host.planned.algorithm != DIRECT_PULL)
        work_run_on_cpu(work);
    else if (input->buffer == BUFFER_SHOWN_INPUT && envelope_of(call, input->member)->single_copy)
        return single_copy_read(call, op_queue->peers[input->member].member, work);
    else
        op_queue_run_work(op_queue, work);
    return true;
}

/* A rank that has failed halts the shm segment and then tries the lock, so one sees the other. */
static bool direct_move_borrowed(struct call *call, const struct work *work)
{
    pthread_mutex_t *access = &envelope_of(call, call->op_queue->self)->access;
    if (pthread_mutex_trylock(access))
        return false;
    bool moved = !shm_halted(&call->comm->shm) && direct_move(call, work);
    pthread_mutex_unlock(access);
    return moved;
}

/* A peer that has yet to publish its envelope will find the shm segment halted. */
bool direct_peers_have_let_go(struct call *call)
{
    atomic_thread_fence(memory_order_seq_cst);
    for (uint32_t peer = 0; !op_queue_crosses_nodes(call->op_queue) && peer < call->op_queue->size;
         peer++) {
        struct envelope *envelope = envelope_of(call, peer);
        if (atomic_load(&envelope->seq) != call->host.seq || envelope->lane != LANE_DIRECT)
            continue;
        int error = pthread_mutex_trylock(&envelope->access);
        if (error == EBUSY)
            return false;
        if (error == EOWNERDEAD)
            pthread_mutex_consistent(&envelope->access);
        pthread_mutex_unlock(&envelope->access);
    }
    return true;
}

static bool direct_step(void *context, const struct work *work)
{
    struct call *call = context;
    const struct step *step = work->step;
    if (step->kind == STEP_WAIT) {
        struct flag *flag = &envelope_of(call, step->peer)->counters.of[step->tag].flag;
        return atomic_load_explicit(&flag->value, memory_order_acquire) > work->round;
    }
    if (step->kind != STEP_SIGNAL) {
        enum direct_access access = call->op_queue->on_host.planned.access;
        if (access == ACCESS_SHARED || access == ACCESS_STAGED)
            return direct_move_borrowed(call, work);
        return direct_move(call, work);
    }
    /* A rank that failed may have changed what this one has just read. */
    atomic_thread_fence(memory_order_acquire);
    if (shm_halted(&call->comm->shm) || !lease_check(call))
        return false;
    struct flag *flag = &envelope_of(call, call->op_queue->self)->counters.of[step->tag].flag;
    atomic_store_explicit(&flag->value, (uint32_t)work->round + 1, memory_order_release);
    call->comm->calls.owes_wake = true;
    return true;
}

static enum call_progress direct_end(struct call *call)
{
    if (call->host.way)
        single_copy_note_done(call);
    return PROGRESS_DONE;
}

static enum call_progress phase_run(struct call *call)
{
    struct executor *executor = &call->op_queue->on_host.executor;
    bool moved = executor_advance(executor);
    return executor_done(executor) ? direct_end(call) : (enum call_progress)moved;
}

static struct shape envelope_shape(const struct call *call, uint32_t peer, enum side side)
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

/* Every rank checks every pair, so that all go to the daemon or none. */
static bool private_counts_match(const struct call *call)
{
    const struct collective_traits *traits = signature_traits(&call->spec.signature);
    for (uint32_t sender = 0; sender < call->op_queue->locals; sender++) {
        struct shape input = envelope_shape(call, sender, SIDE_INPUT);
        for (uint32_t receiver = 0; input.blocks && receiver < call->op_queue->locals; receiver++) {
            struct shape output = envelope_shape(call, receiver, SIDE_OUTPUT);
            if (output.blocks &&
                shape_count(&input, collective_block(traits, SIDE_INPUT, receiver)) !=
                    shape_count(&output, collective_block(traits, SIDE_OUTPUT, sender)))
                return false;
        }
    }
    return true;
}

/* A peer waits only for the ranks that use its buffer, so for the others it may be gone. */
static bool call_uses_buffer_of(const struct call *call, uint32_t peer)
{
    const struct shape *output = &call->spec.shapes[SIDE_OUTPUT];
    const struct collective_traits *traits = signature_traits(&call->spec.signature);
    return !call_pulls(call) ||
           (output->blocks && shape_count(output, collective_block(traits, SIDE_OUTPUT, peer)));
}

static coll_status bind_shown(struct call *call, uint32_t peer, enum side side, struct view *view,
                              struct error *err)
{
    const struct placed_buffer *buffer = &envelope_of(call, peer)->buffers[side];
    *view = (struct view){.shape = envelope_shape(call, peer, side),
                          .ring_bytes = buffer->slot_bytes * RING_SLOTS};
    if (peer == call->op_queue->self) {
        view->base = buffer->slot_bytes ? call->ring->memory.base + buffer->offset
                                        : call->spec.operands[side].base;
    } else if (side == SIDE_INPUT && envelope_of(call, peer)->single_copy) {
        view->base = (char *)(buffer->offset | REMOTE_ADDRESS);
    } else if (buffer->region && call_uses_buffer_of(call, peer)) {
        struct local_peer *other = &call->op_queue->peers[peer];
        if (mapping_hold(call->comm, other->member, buffer->region, &other->mappings[side], err))
            return err->status;
        view->base = other->mappings[side]->memory.base + buffer->offset;
    }
    return COLL_OK;
}

static coll_status bind_buffers(struct call *call, struct direct_shape *shape, struct error *err)
{
    bool any_ring = false, any_buffer = false;
    for (uint32_t peer = 0; peer < call->op_queue->size; peer++) {
        for (int side = 0; side < SIDE_COUNT; side++) {
            struct view *view = &call->op_queue->on_host.views[peer].of[BUFFER_SHOWN_INPUT + side];
            if (bind_shown(call, peer, side, view, err))
                return err->status;
            const struct placed_buffer *buffer = &envelope_of(call, peer)->buffers[side];
            any_ring |= buffer->slot_bytes != 0;
            any_buffer |=
                (buffer->region && !buffer->slot_bytes) || envelope_of(call, peer)->single_copy;
        }
    }
    shape->access = !any_ring ? ACCESS_SHARED : any_buffer ? ACCESS_STAGED : ACCESS_RINGS;
    return COLL_OK;
}

static coll_status direct_prepare(struct call *call, struct error *err)
{
    struct op_queue *op_queue = call->op_queue;
    struct runner *runner = &op_queue->on_host;
    const struct signature *signature = &call->spec.signature;
    struct direct_shape shape = {op_queue->size, op_queue->self, signature->root,
                                 .collective = signature->collective};
    uint64_t count = shapes_longest(call->spec.shapes);
    uint64_t bytes = count * dtype_size(signature->dtype);
    if (bind_buffers(call, &shape, err))
        return err->status;
    for (int side = 0; side < SIDE_COUNT; side++)
        runner->views[op_queue->self].of[side] = call_own_view(call, side);
    shape.algorithm = (uint8_t)direct_choose(signature->collective, shape.access);
    if (!runner_plan(runner, &shape))
        return error_set(err, COLL_ERR_NO_MEMORY, "out of memory");
    for (uint32_t peer = 0; signature->op == COLL_PREMUL_SUM && peer < op_queue->size; peer++)
        runner->factors[peer] = envelope_of(call, peer)->factor;
    runner->executor.execution = (struct execution){
        .plan = &runner->plan,
        .views = runner->views,
        .arithmetic = {signature->dtype, signature->op, op_queue->size, false, runner->factors},
        .count = count,
        .chunk_bytes = shape.access == ACCESS_STAGED || shape.access == ACCESS_RINGS
                           ? staged_chunk_bytes(call)
                           : SHARED_CHUNK_BYTES,
        .streaming =
            tuning_switches(&call->comm->tuning, SWITCH_LARGE_OUTPUT,
                            &(struct call_size){signature->collective, op_queue->size, 1, bytes}),
        .backend = direct_step,
        .context = call};
    executor_start(&runner->executor);
    return COLL_OK;
}

static uint64_t longest_local_block(const struct call *call)
{
    uint64_t longest = call->spec.signature.count;
    bool private = signature_traits(&call->spec.signature)->counts == COUNTS_PRIVATE;
    for (uint32_t peer = 0; private && peer < call->op_queue->locals; peer++)
        for (int side = 0; side < SIDE_COUNT; side++)
            longest = max_u64(longest, envelope_of(call, peer)->buffers[side].count);
    return longest;
}

static enum call_progress phase_envelopes(struct call *call)
{
    const struct op_queue *op_queue = call->op_queue;
    const struct signature *signature = &call->spec.signature;
    for (; call->host.envelopes_seen < op_queue->locals; call->host.envelopes_seen++) {
        const struct envelope *envelope = envelope_of(call, call->host.envelopes_seen);
        if (atomic_load_explicit(&envelope->seq, memory_order_acquire) != call->host.seq) {
            const struct rank_block *rank_block =
                &call->comm->shm.rank_blocks[op_queue->peers[call->host.envelopes_seen].member];
            bool gone =
                atomic_load(&rank_block->left) && atomic_load(&envelope->seq) != call->host.seq;
            return gone ? proxy_begin(call) : PROGRESS_NONE;
        }
        if (!signature_equal(&envelope->signature, signature))
            return proxy_begin(call);
        if (envelope->lane != LANE_DIRECT)
            return proxy_begin(call);
    }
    if ((signature_traits(signature)->counts == COUNTS_PRIVATE && !private_counts_match(call)) ||
        comm_reaches_switch_point(call->comm, SWITCH_DAEMON_LANE_HOST, signature, op_queue->size))
        return proxy_begin(call);
    if (op_queue_crosses_nodes(op_queue))
        return network_begin(call, longest_local_block(call));
    call->host.direct = true;
    if (call->host.timing.started)
        call->host.timing.met = clock_now();
    if (call->host.way)
        single_copy_note_met(call);
    bool eager = call_is_eager(call);
    if (eager || all_have_bounced(call)) {
        eager_deliver(call, !eager);
        return direct_end(call);
    }
    struct error err;
    if (!direct_prepare(call, &err))
        return call_enter(call, phase_run);
    if (err.status == COLL_ERR_TIMEOUT) /* A peer has yet to bring its buffer to a new daemon. */
        call->host.will_be_woken = false;
    else
        comm_fail(call->comm, &err);
    return PROGRESS_NONE;
}

enum call_progress direct_begin(struct call *call)
{
    if (!call->op_queue->peers)
        return network_begin(call, call->spec.signature.count);
    call->host.envelopes_seen = 0;
    return call_enter(call, phase_envelopes);
}
