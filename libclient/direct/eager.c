#include "libclient/direct/eager.h"

#include "kernels/cpu/cpu.h"
#include "libclient/comm/failure.h"
#include "libclient/memory/memory.h"

/* Without a pause, which can last as long as a cache line takes to come. */
#define QUICK_LOOKS 48

/* The steps of the fast path are inlined, so that a single call has no loops. */
#define FAST_STEP static inline __attribute__((always_inline))

/* --- The output --- */

/* `bounces` is NULL for inputs in the envelopes. */
FAST_STEP const char *attempt_input(const struct attempt *attempt, const struct shm *bounces,
                                    uint32_t peer)
{
    const struct envelope *envelope =
        op_queue_envelope(attempt->op_queue, peer, attempt->started.seq);
    if (peer == attempt->op_queue->self)
        return attempt->input;
    return bounces ? shm_bounce_buffer(bounces, envelope, envelope->second_bounce)
                   : (const char *)envelope->input;
}

FAST_STEP void attempt_reduce(const struct attempt *attempt, const struct shm *bounces,
                              uint64_t offset)
{
    const struct signature *signature = &attempt->signature;
    uint32_t size = attempt->op_queue->size;
    const void *inputs[MAX_LOCAL_RANKS];
    uint64_t factors[MAX_LOCAL_RANKS];
    void *output = attempt->output;
    for (uint32_t peer = 0; peer < size; peer++) {
        inputs[peer] = attempt_input(attempt, bounces, peer) + offset;
        factors[peer] = op_queue_envelope(attempt->op_queue, peer, attempt->started.seq)->factor;
    }
    struct reduce_job job = {inputs, &output, size, 1, .count = signature->count};
    job_set_arithmetic(
        &job, &(struct arithmetic){signature->dtype, signature->op, size, false, factors}, 0);
    reduce_on_cpu(&job);
}

FAST_STEP void attempt_deliver(const struct attempt *attempt, const struct shm *bounces)
{
    const struct signature *signature = &attempt->signature;
    const struct collective_traits *traits = signature_traits(signature);
    uint32_t self = attempt->op_queue->self, size = attempt->op_queue->size;
    uint64_t block = signature->count * dtype_size(signature->dtype);
    uint64_t offset = block * collective_block(traits, SIDE_INPUT, self);
    if (!attempt->spans[SIDE_OUTPUT])
        return;
    if (signature->collective == COLLECTIVE_TRANSFER) {
        memcpy(attempt->output, attempt_input(attempt, bounces, PAIR_SENDER),
               attempt->spans[SIDE_OUTPUT]);
        return;
    }
    if (traits->reduces) {
        attempt_reduce(attempt, bounces, offset);
        return;
    }
    for (uint32_t i = 0; i < size; i++) {
        uint32_t sender = self + i - (self + i < size ? 0 : size);
        if (!party_includes(traits->party[SIDE_INPUT], sender, signature->root))
            continue;
        const char *from = attempt_input(attempt, bounces, sender) + offset;
        char *to = attempt->output + block * collective_block(traits, SIDE_OUTPUT, sender);
        if (to != from)
            memcpy(to, from, block);
    }
}

void eager_deliver(const struct call *call, bool bounced)
{
    const struct operand *operands = call->spec.operands;
    struct attempt attempt = {call->op_queue,
                              call->spec.signature,
                              operands[SIDE_INPUT].base,
                              operands[SIDE_OUTPUT].base,
                              {operands[SIDE_INPUT].span, operands[SIDE_OUTPUT].span},
                              .started = {.seq = call->host.seq}};
    attempt_deliver(&attempt, bounced ? &call->comm->shm : NULL);
}

bool eager_outlasts_failure(struct coll_comm *comm, uint32_t sender)
{
    if (!comm->direct || comm->p2p || comm_member_of(comm, sender) == UINT32_MAX ||
        !comm_loss_is_untold(comm))
        return false;
    const struct op_queue *op_queue = op_queue_get(comm, op_queue_with(sender, true));
    if (!op_queue)
        return false;
    uint64_t seq = atomic_load(&op_queue->head->seq) + 1;
    const struct envelope *envelope = op_queue_envelope(op_queue, PAIR_SENDER, seq);
    return atomic_load(&envelope->seq) == seq && envelope->buffered;
}

/* --- The fast path --- */

FAST_STEP struct call_record attempt_record(const struct attempt *attempt)
{
    return (struct call_record){attempt->signature, attempt->started.seq, attempt->op_queue->number,
                                LANE_DIRECT, 0};
}

FAST_STEP uint64_t attempt_bytes(const struct attempt *attempt)
{
    return max_u64(attempt->spans[SIDE_INPUT], attempt->spans[SIDE_OUTPUT]);
}

FAST_STEP void attempt_publish(const struct attempt *attempt)
{
    uint64_t seq = attempt->started.seq;
    struct envelope *envelope = op_queue_envelope(attempt->op_queue, attempt->op_queue->self, seq);
    if (attempt->spans[SIDE_INPUT])
        memcpy(envelope->input, attempt->input, attempt->spans[SIDE_INPUT]);
    envelope_publish(envelope, seq, &attempt->signature, 0, LANE_DIRECT, attempt->buffered);
}

/* How many envelopes it must read, from the first rank's on. */
FAST_STEP uint32_t attempt_envelopes(const struct attempt *attempt)
{
    return attempt->signature.collective == COLLECTIVE_TRANSFER ? !attempt->buffered
                                                                : attempt->op_queue->size;
}

/* It looks at all envelopes each time, so that their cache lines travel together. */
FAST_STEP bool attempts_have_met(const struct attempt *attempts, size_t count)
{
    bool met = true;
    for (const struct attempt *attempt = attempts; attempt < attempts + count; attempt++) {
        uint64_t seq = attempt->started.seq;
        met &= !attempt->buffered || op_queue_has_room_after(attempt->op_queue, seq);
        for (uint32_t peer = 0; peer < attempt_envelopes(attempt); peer++)
            met &= atomic_load_explicit(&op_queue_envelope(attempt->op_queue, peer, seq)->seq,
                                        memory_order_acquire) == seq;
    }
    return met;
}

FAST_STEP bool attempts_await(const struct attempt *attempts, size_t count, struct backoff *backoff)
{
    unsigned quick_looks = backoff_core_is_shared() ? 0 : QUICK_LOOKS;
    for (unsigned looks = 0; !attempts_have_met(attempts, count); looks++)
        if (looks >= quick_looks && !backoff_pause(backoff))
            return false;
    return true;
}

FAST_STEP bool attempt_is_agreed(const struct coll_comm *comm, const struct attempt *attempt)
{
    for (uint32_t peer = 0; peer < attempt_envelopes(attempt); peer++) {
        const struct envelope *envelope =
            op_queue_envelope(attempt->op_queue, peer, attempt->started.seq);
        if (envelope->lane != LANE_DIRECT ||
            !signature_equal(&envelope->signature, &attempt->signature))
            return false;
    }
    return !attempt->buffered || !op_queue_receiver_is_gone(comm, attempt->op_queue);
}

/*
 * Fetching the cache lines of the next call's envelope spares that call the wait. If there are
 * several, a collective's peers will poll the first before it is written, and take it back.
 */
FAST_STEP void attempt_reclaim_envelope(const struct attempt *attempt)
{
    const struct envelope *next =
        op_queue_envelope(attempt->op_queue, attempt->op_queue->self, attempt->started.seq + 1);
    size_t end = offsetof(struct envelope, input) + attempt->spans[SIDE_INPUT];
    for (size_t at = end > CACHE_LINE && !attempt->buffered ? CACHE_LINE : 0; at < end;
         at += CACHE_LINE)
        prefetch_for_writing((const char *)next + at);
}

/* With no streams and no queued calls, nobody else takes a queue head or records a call. */
FAST_STEP void attempts_start(struct coll_comm *comm, struct attempt *attempts, size_t count)
{
    for (struct attempt *attempt = attempts; attempt < attempts + count; attempt++) {
        attempt->started.seq = queue_head_take(attempt->op_queue->head);
        attempt_publish(attempt);
    }
    for (struct attempt *attempt = attempts; attempt < attempts + count; attempt++) {
        /* A receive's message may be there, and can travel meanwhile. */
        if (attempt_envelopes(attempt) == 1)
            __builtin_prefetch(
                op_queue_envelope(attempt->op_queue, PAIR_SENDER, attempt->started.seq));
        struct call_record record = attempt_record(attempt);
        attempt->started.record =
            rank_block_record_alone(comm->rank_block, &record, attempt_bytes(attempt));
    }
    shm_wake(&comm->shm, EVERY_MEMBER);
    for (const struct attempt *attempt = attempts; attempt < attempts + count; attempt++)
        if (attempt->buffered) /* Its receiver is usually long done with the next envelope. */
            attempt_reclaim_envelope(attempt);
}

FAST_STEP void attempt_finish(struct coll_comm *comm, const struct attempt *attempt,
                              const struct backoff *backoff)
{
    attempt_deliver(attempt, NULL);
    if (attempt->signature.collective != COLLECTIVE_TRANSFER)
        attempt_reclaim_envelope(attempt);
    queue_head_release(attempt->op_queue->head, attempt->op_queue->tickets++);
    struct call_record record = attempt_record(attempt);
    stats_record(&comm->shm, comm->member, &record, attempt_bytes(attempt),
                 (struct timing){backoff->since, backoff->now});
}

/* Returns false if a rank wants something else, or takes so long that this one should sleep. */
FAST_STEP bool attempts_drive(struct coll_comm *comm, struct attempt *attempts, size_t count)
{
    struct backoff backoff = {0};
    attempts_start(comm, attempts, count);
    bool agreed = attempts_await(attempts, count, &backoff);
    for (size_t i = 0; i < count; i++) {
        attempts[i].started.waited_since = backoff.since;
        agreed = agreed && attempt_is_agreed(comm, &attempts[i]);
    }
    for (size_t i = 0; agreed && i < count; i++)
        attempt_finish(comm, &attempts[i], &backoff);
    return agreed;
}

/*
 * Looking for a GPU driver takes a lock, so it is spared where no buffer can be a GPU's. Until the
 * library has found one, it has no streams, and the progress thread only runs queued calls.
 */
FAST_STEP bool comm_is_left_alone(const struct coll_comm *comm, const struct attempt *attempts,
                                  size_t count)
{
    bool on_host = true;
    for (size_t i = 0; i < count; i++)
        on_host &= attempts[i].surely_on_host;
    return !atomic_load_explicit(&comm->needs_progress_thread, memory_order_acquire) &&
           !(on_host ? gpu_driver_was_found() : gpu_driver_in_use() != NULL);
}

/* Behind the checks, the rest would be taken for rare, and compiled for size. */
__attribute__((hot)) bool attempts_run(struct coll_comm *comm, struct attempt *attempts,
                                       size_t count)
{
    if (__builtin_expect(shm_halted(&comm->shm) || shm_is_traced(&comm->shm) ||
                             !comm_is_left_alone(comm, attempts, count),
                         0))
        return false;
    return count == 1 ? attempts_drive(comm, attempts, 1) : attempts_drive(comm, attempts, count);
}

/* --- Which calls may take it --- */

/* What lies between this and the program break is the heap. */
static uintptr_t first_break;

__attribute__((constructor)) static void break_note(void)
{
    first_break = (uintptr_t)sbrk(0);
}

FAST_STEP bool is_on_heap(const char *address)
{
    return (uintptr_t)address >= first_break && (uintptr_t)address < (uintptr_t)sbrk(0);
}

static struct checked_range range_check(struct coll_client *client, const char *base, uint64_t span)
{
    uint64_t changes = client->allocation_changes;
    struct allocation allocation;
    if (memory_find_host(client, base, &allocation))
        return (struct checked_range){(uintptr_t)allocation.base, allocation.bytes, changes, true};
    return (struct checked_range){(uintptr_t)base, span, changes, false};
}

/* Whether it is no NULL, and ends within its allocation if that is colld's. */
FAST_STEP bool buffer_is_plain(struct coll_comm *comm, struct attempt *attempt, enum side side)
{
    const char *base = side == SIDE_INPUT ? attempt->input : attempt->output;
    uint64_t span = attempt->spans[side];
    struct checked_range *last = &comm->calls.checked[side];
    if (!span)
        return true;
    if (last->changes != comm->client->allocation_changes ||
        !range_fits((uintptr_t)base - last->start, span, last->bytes)) {
        if (!base || span > UINTPTR_MAX - (uintptr_t)base)
            return false;
        *last = range_check(comm->client, base, span);
    }
    attempt->surely_on_host &= last->is_allocation || is_on_heap(base);
    return range_fits((uintptr_t)base - last->start, span, last->bytes);
}

FAST_STEP bool buffers_are_plain(struct coll_comm *comm, struct attempt *attempt)
{
    const struct signature *signature = &attempt->signature;
    const struct op_queue *op_queue = attempt->op_queue;
    const struct collective_traits *traits = signature_traits(signature);
    uint64_t block = signature->count * dtype_size(signature->dtype), *spans = attempt->spans;
    uintptr_t starts[SIDE_COUNT], own[SIDE_COUNT];
    for (int side = 0; side < SIDE_COUNT; side++) {
        const char *base = side == SIDE_INPUT ? attempt->input : attempt->output;
        spans[side] = block * signature_blocks(signature, side, op_queue->self, op_queue->size);
        starts[side] = (uintptr_t)base;
        own[side] = starts[side] + block * collective_block(traits, side, op_queue->self);
        if (!buffer_is_plain(comm, attempt, side))
            return false;
    }
    bool in_place = own[SIDE_INPUT] == own[SIDE_OUTPUT] &&
                    !(traits->per_rank[SIDE_INPUT] && traits->per_rank[SIDE_OUTPUT]);
    return in_place || starts[SIDE_INPUT] + spans[SIDE_INPUT] <= starts[SIDE_OUTPUT] ||
           starts[SIDE_OUTPUT] + spans[SIDE_OUTPUT] <= starts[SIDE_INPUT];
}

FAST_STEP bool attempt_stays_direct(const struct coll_comm *comm, const struct attempt *attempt)
{
    const struct op_queue *op_queue = attempt->op_queue;
    return op_queue && !op_queue_crosses_nodes(op_queue) &&
           !comm_reaches_switch_point(comm, SWITCH_DAEMON_LANE_HOST, &attempt->signature,
                                      op_queue->size);
}

FAST_STEP bool collective_is_plain(struct coll_comm *comm, struct attempt *attempt)
{
    const struct signature *signature = &attempt->signature;
    struct error ignored;
    attempt->op_queue = comm->op_queues.by_number[COLLECTIVE_OP_QUEUE];
    attempt->buffered = false;
    return !signature_validate(signature, comm->size, &ignored) &&
           signature->op != COLL_PREMUL_SUM && attempt_stays_direct(comm, attempt) &&
           eager_suits(comm, signature, comm->size) && buffers_are_plain(comm, attempt);
}

/* A blocking call to the rank itself needs more checks. */
FAST_STEP bool transfer_is_plain(struct coll_comm *comm, struct attempt *attempt,
                                 const struct arguments *arguments)
{
    uint32_t peer = (uint32_t)arguments->root;
    uint64_t bytes = arguments->count * dtype_size(arguments->dtype);
    enum side side = arguments->receives ? SIDE_OUTPUT : SIDE_INPUT;
    if (peer >= comm->size || peer == comm->rank || bytes > EAGER_BYTES)
        return false;
    attempt->op_queue = comm->op_queues.by_number[op_queue_with(peer, arguments->receives)];
    if (!attempt_stays_direct(comm, attempt))
        return false;
    attempt->signature.refused = attempt->op_queue->head->refused;
    attempt->buffered = !arguments->receives;
    attempt->spans[side] = bytes;
    attempt->spans[!side] = 0;
    return buffer_is_plain(comm, attempt, side);
}

/*
 * An op queue's first call takes the general path, which creates it. Looking for a GPU driver is
 * left to attempts_run(), which does it once for a group.
 */
__attribute__((hot)) bool attempt_prepare(struct attempt *attempt, struct coll_comm *comm,
                                          const struct arguments *arguments)
{
    if (arguments->options || arguments->length || arguments->count > EAGER_BYTES ||
        (unsigned)arguments->dtype >= DTYPE_COUNT || !comm->direct || comm->p2p ||
        shm_halted(&comm->shm) || gpu_driver_was_found())
        return false;
    attempt->signature = arguments_signature(arguments, comm);
    attempt->signature.count = arguments->count;
    attempt->input = arguments->buffers[SIDE_INPUT];
    attempt->output = (char *)arguments->buffers[SIDE_OUTPUT];
    attempt->started.seq = 0;
    attempt->surely_on_host = true;
    return arguments->collective == COLLECTIVE_TRANSFER
               ? transfer_is_plain(comm, attempt, arguments)
               : collective_is_plain(comm, attempt);
}

static struct address_range attempt_range(const struct attempt *attempt, enum side side)
{
    uintptr_t start = (uintptr_t)(side == SIDE_INPUT ? attempt->input : attempt->output);
    return (struct address_range){start, start + attempt->spans[side]};
}

bool attempts_are_apart(const struct attempt *a, const struct attempt *b)
{
    return a->op_queue != b->op_queue &&
           !ranges_overlap(attempt_range(a, SIDE_OUTPUT), attempt_range(b, SIDE_OUTPUT)) &&
           !ranges_overlap(attempt_range(a, SIDE_OUTPUT), attempt_range(b, SIDE_INPUT)) &&
           !ranges_overlap(attempt_range(a, SIDE_INPUT), attempt_range(b, SIDE_OUTPUT));
}

struct arguments attempt_arguments(const struct attempt *attempt)
{
    const struct signature *signature = &attempt->signature;
    uint32_t number = attempt->op_queue->number;
    bool pair = number != COLLECTIVE_OP_QUEUE;
    return (struct arguments){signature->collective,
                              .receives = pair && op_queue_receives(number),
                              .buffers = {attempt->input, attempt->output},
                              .count = signature->count,
                              .dtype = signature->dtype,
                              .op = signature->op,
                              .root = (int)(pair ? op_queue_peer(number) : signature->root)};
}
