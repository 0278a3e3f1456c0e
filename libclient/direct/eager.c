#include "libclient/direct/eager.h"

#include "libclient/memory/memory.h"

#define CACHE_LINE 64

struct attempt {
    struct coll_comm *comm;
    struct op_queue *op_queue;
    struct signature signature;
    uint64_t spans[SIDE_COUNT];
    uint64_t seq;
    uint32_t envelopes_seen;
    struct backoff backoff;
};

void eager_bind(struct op_queue *op_queue, uint64_t seq, uint64_t count)
{
    for (uint32_t peer = 0; peer < op_queue->size; peer++)
        op_queue->on_host.views[peer].of[BUFFER_SHOWN_INPUT] =
            (struct view){.base = (char *)op_queue_envelope(op_queue, peer, seq)->input,
                          .shape = {.count = count}};
}

static bool buffer_is_plain(struct coll_client *client, const char *base, uint64_t span)
{
    struct allocation allocation;
    return !span || (base && span <= UINTPTR_MAX - (uintptr_t)base &&
                     (!memory_find_host(client, base, &allocation) ||
                      span <= (uint64_t)(allocation.base + allocation.bytes - base)));
}

static bool buffers_are_plain(struct attempt *attempt, const struct arguments *arguments)
{
    const struct signature *signature = &attempt->signature;
    const struct op_queue *op_queue = attempt->op_queue;
    const struct collective_traits *traits = signature_traits(signature);
    uint64_t block = signature->count * dtype_size(signature->dtype), *spans = attempt->spans;
    uintptr_t starts[SIDE_COUNT], own[SIDE_COUNT];
    for (int side = 0; side < SIDE_COUNT; side++) {
        spans[side] = block * signature_blocks(signature, side, op_queue->self, op_queue->size);
        starts[side] = (uintptr_t)arguments->buffers[side];
        own[side] = starts[side] + block * collective_block(traits, side, op_queue->self);
        if (!buffer_is_plain(attempt->comm->client, arguments->buffers[side], spans[side]))
            return false;
    }
    bool in_place = own[SIDE_INPUT] == own[SIDE_OUTPUT] &&
                    !(traits->per_rank[SIDE_INPUT] && traits->per_rank[SIDE_OUTPUT]);
    return in_place || starts[SIDE_INPUT] + spans[SIDE_INPUT] <= starts[SIDE_OUTPUT] ||
           starts[SIDE_OUTPUT] + spans[SIDE_OUTPUT] <= starts[SIDE_INPUT];
}

static bool attempt_is_plain(struct attempt *attempt, const struct arguments *arguments)
{
    const struct coll_comm *comm = attempt->comm;
    const struct signature *signature = &attempt->signature;
    struct error ignored;
    if (signature->count > EAGER_BYTES || signature->dtype >= DTYPE_COUNT ||
        signature->op == COLL_PREMUL_SUM || signature_validate(signature, comm->size, &ignored))
        return false;
    return eager_suits(comm, signature, comm->size) &&
           !comm_reaches_switch_point(comm, SWITCH_DAEMON_LANE_HOST, signature, comm->size) &&
           !shm_is_traced(&comm->shm) && !gpu_driver_in_use() &&
           buffers_are_plain(attempt, arguments);
}

/* Returns false if a rank wants something else, or takes so long that this one should sleep. */
static bool attempt_meet(struct attempt *attempt)
{
    for (; attempt->envelopes_seen < attempt->op_queue->size; attempt->envelopes_seen++) {
        const struct envelope *envelope =
            op_queue_envelope(attempt->op_queue, attempt->envelopes_seen, attempt->seq);
        while (atomic_load_explicit(&envelope->seq, memory_order_acquire) != attempt->seq)
            if (!backoff_pause(&attempt->backoff))
                return false;
        if (envelope->lane != LANE_DIRECT ||
            !signature_equal(&envelope->signature, &attempt->signature))
            return false;
    }
    return true;
}

/*
 * All ranks have read the previous call's envelope, which the next call will overwrite. Fetching
 * its cache lines now spares that call the wait.
 */
static void attempt_reclaim_envelope(const struct attempt *attempt)
{
    const struct envelope *next =
        op_queue_envelope(attempt->op_queue, attempt->op_queue->self, attempt->seq + 1);
    for (size_t at = 0; at < offsetof(struct envelope, input) + attempt->spans[SIDE_INPUT];
         at += CACHE_LINE)
        prefetch_for_writing((const char *)next + at);
}

/* It waits only here, so that the executor is set up while the envelopes are on their way. */
static bool attempt_step(void *context, const struct work *work)
{
    if (!attempt_meet(context))
        return false;
    work_run_on_cpu(work);
    return true;
}

static bool attempt_run(struct attempt *attempt, const struct arguments *arguments)
{
    const struct signature *signature = &attempt->signature;
    struct op_queue *op_queue = attempt->op_queue;
    struct runner *runner = &op_queue->on_host;
    if (!runner_plan(runner,
                     &(struct direct_shape){op_queue->size, op_queue->self, signature->root,
                                            signature->collective, DIRECT_PULL, ACCESS_EAGER, 0}))
        return false;
    eager_bind(op_queue, attempt->seq, signature->count);
    for (int side = 0; side < SIDE_COUNT; side++)
        runner->views[op_queue->self].of[side] = (struct view){
            .base = (char *)arguments->buffers[side], .shape = {.count = signature->count}};
    runner->executor.execution = (struct execution){
        .plan = &runner->plan,
        .views = runner->views,
        .arithmetic = {signature->dtype, signature->op, op_queue->size, false, NULL},
        .count = signature->count,
        .chunk_bytes = EAGER_BYTES,
        .backend = attempt_step,
        .context = attempt};
    executor_start(&runner->executor);
    executor_advance(&runner->executor);
    return executor_done(&runner->executor) && attempt_meet(attempt);
}

bool eager_try(struct coll_comm *comm, const struct arguments *arguments,
               struct started_call *started)
{
    struct op_queue *op_queue = comm->op_queues.by_number[COLLECTIVE_OP_QUEUE];
    if (arguments->options || arguments->collective == COLLECTIVE_TRANSFER || !comm->direct ||
        !op_queue || comm->nodes > 1 || comm_is_busy(comm))
        return false;
    struct attempt attempt = {comm, op_queue, .signature = arguments_signature(arguments, comm)};
    attempt.signature.count = arguments->count;
    if (!attempt_is_plain(&attempt, arguments) ||
        !(attempt.seq = queue_head_acquire(op_queue->head, op_queue->tickets)))
        return false;

    struct envelope *envelope = op_queue_envelope(op_queue, op_queue->self, attempt.seq);
    if (attempt.spans[SIDE_INPUT])
        memcpy(envelope->input, arguments->buffers[SIDE_INPUT], attempt.spans[SIDE_INPUT]);
    envelope_publish(envelope, attempt.seq, &attempt.signature, 0, LANE_DIRECT);
    struct call_record record = {attempt.signature, attempt.seq, COLLECTIVE_OP_QUEUE, LANE_DIRECT,
                                 0};
    uint64_t bytes = max_u64(attempt.spans[SIDE_INPUT], attempt.spans[SIDE_OUTPUT]);
    struct call_record *entry = rank_block_record(comm->rank_block, &record, bytes);
    shm_wake(&comm->shm, EVERY_MEMBER);

    if (!attempt_run(&attempt, arguments)) {
        *started = (struct started_call){attempt.seq, entry, attempt.backoff.since};
        return false;
    }
    attempt_reclaim_envelope(&attempt);
    queue_head_release(op_queue->head, op_queue->tickets++);
    stats_record(&comm->shm, comm->member, &record, bytes,
                 (struct timing){attempt.backoff.since, attempt.backoff.now});
    return true;
}
