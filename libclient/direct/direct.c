#include "libclient/direct/direct.h"

#include "libclient/call/lease.h"
#include "libclient/comm/failure.h"
#include "libclient/direct/bounce.h"
#include "libclient/direct/eager.h"
#include "libclient/direct/network.h"
#include "libclient/direct/shown.h"
#include "libclient/direct/single_copy.h"
#include "libclient/proxy/proxy.h"

#include <errno.h>

/* Between rounds a rank notices a failure, and serves its other calls. */
#define SHARED_CHUNK_BYTES (16 * MIB)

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

static coll_status direct_prepare(struct call *call, struct error *err)
{
    struct op_queue *op_queue = call->op_queue;
    struct runner *runner = &op_queue->on_host;
    const struct signature *signature = &call->spec.signature;
    struct direct_shape shape = {op_queue->size, op_queue->self, signature->root,
                                 .collective = signature->collective};
    if (shown_bind(call, &shape, err))
        return err->status;
    for (int side = 0; side < SIDE_COUNT; side++)
        runner->views[op_queue->self].of[side] = call_own_view(call, side);
    if (!runner_plan(runner, &shape))
        return error_set(err, COLL_ERR_NO_MEMORY, "out of memory");
    for (uint32_t peer = 0; signature->op == COLL_PREMUL_SUM && peer < op_queue->size; peer++)
        runner->factors[peer] = envelope_of(call, peer)->factor;
    runner->executor.execution = (struct execution){
        .plan = &runner->plan,
        .views = runner->views,
        .arithmetic = {signature->dtype, signature->op, op_queue->size, false, runner->factors},
        .count = shapes_longest(call->spec.shapes),
        .chunk_bytes = shape.access == ACCESS_STAGED || shape.access == ACCESS_RINGS
                           ? staged_chunk_bytes(call)
                           : SHARED_CHUNK_BYTES,
        .streaming = call_streams(call),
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

static enum call_progress direct_wait(struct call *call)
{
    call->host.has_waited = true;
    return PROGRESS_NONE;
}

static void direct_note_met(struct call *call)
{
    call->host.direct = true;
    if (call->host.timing.started && call->host.has_waited)
        call->host.timing.met = clock_now();
}

/* The daemon explains a receiver that has gone without the message. */
static enum call_progress phase_buffered(struct call *call)
{
    struct op_queue *op_queue = call->op_queue;
    if (op_queue_receiver_is_gone(call->comm, op_queue) &&
        !op_queue_receiver_started(op_queue, call->host.seq))
        return proxy_begin(call);
    if (!op_queue_has_room_after(op_queue, call->host.seq))
        return direct_wait(call);
    direct_note_met(call);
    return PROGRESS_DONE;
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
            return gone ? proxy_begin(call) : direct_wait(call);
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
    direct_note_met(call);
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
    call->host.has_waited = call->host.early.seq || call->comm->p2p;
    return call_enter(call, call_is_buffered(call) ? phase_buffered : phase_envelopes);
}
