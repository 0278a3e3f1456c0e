/*
 * Large collectives. A channel's chunks go through up to three stages, which all run in each step:
 *
 *   send     a chunk of the input, to the inboxes of the ranks that combine it;
 *   combine  what has arrived, into the output and, if the call is split, the receivers' inboxes;
 *   collect  the other workers' parts, if it is split.
 *
 * Each stage is BULK_LAG steps behind the one before. While the workers move one step's data, the
 * signallers tell the peers that the step before is done, and wait for theirs. That one counter
 * says both which slots are full and which are free, and its round trip is hidden.
 *
 * If all ranks offer their buffers, nothing is sent: the other stages read the peers' buffers. Only
 * a reduce's workers, which have no output, still use the root's inbox. No rank ever writes to
 * another's buffer. Two more signals then end the call. The first says that a rank has
 * read all, and the second that its peer's call was still under way by then.
 */
#pragma once

#include "kernels/direct/channel.h"
#include "kernels/direct/lease.h"
#include "kernels/direct/reduce.h"

enum stage { STAGE_SEND, STAGE_COMBINE, STAGE_COLLECT, STAGE_COUNT };

INLINE u32 bits_below(u32 bits, u32 rank)
{
    return (u32)__builtin_popcount(bits & ((1U << rank) - 1));
}

INLINE u32 bits_count(u32 bits)
{
    return (u32)__builtin_popcount(bits);
}

/* The place of `other` among the bits, starting after `rank`, so that ranks start on different
 * links. */
INLINE u32 bits_place(u32 bits, u32 rank, u32 other)
{
    u32 before = bits_below(bits, rank) + (bits >> rank & 1);
    return bits_below(bits, other) + (other > rank ? 0 : bits_count(bits)) - before;
}

/* The ranks that combine a part each, or none. */
INLINE u32 call_workers(const struct device_call *call)
{
    if (call->algorithm == ALGORITHM_DIRECT)
        return 0;
    return call->senders == call->receivers ? call->senders : call->senders ^ call->receivers;
}

/* What this rank's input (side 0) or output has for the peer, or from it. */
INLINE struct segment call_segment(const struct device_call *call, u32 side, u32 peer)
{
    if (call->algorithm == ALGORITHM_DIRECT)
        return call_block(call, side, peer);
    u64 whole = call->bytes[0], start = bits_below(call_workers(call), peer) * call->part;
    start = start < whole ? start : whole;
    return (struct segment){(side ? call->output : call->input) + start,
                            whole - start < call->part ? whole - start : call->part};
}

/* --- Headers --- */

/* With private counts, a header has the count of the block between its two ranks. */
INLINE u64 bulk_count(const struct device_call *call, u32 side, u32 peer)
{
    if (!(call->flags & CALL_PRIVATE_COUNTS))
        return call->header[HEADER_COUNT];
    u32 partners = side ? call_receives_from(call) : call_sends_to(call);
    const struct block_state *s = state();
    u32 rank = call->algorithm == ALGORITHM_PLAN ? s->batch.comm->ranks[peer] : peer;
    return partners >> peer & 1
               ? call_block(call, side, rank).bytes >> __builtin_ctz(format_size(call->format))
               : 0;
}

/* A peer reads its own segment of the input, and this rank's of the output. */
INLINE u64 bulk_offer(const struct device_call *call, u32 side, u32 peer)
{
    if (!(call->flags & CALL_OFFERS))
        return 0;
    const char *start = call_segment(call, side, side ? state()->table.rank : peer).start;
    return call->header[HEADER_OFFERS + side] + (u64)(start - (side ? call->output : call->input));
}

OUT_OF_LINE void bulk_headers_send(u32 index, u32 half)
{
    struct channel channel = channel_of(index, half);
    FOR_EACH_SIGNALLER(i, state()->table.layout.size * HEADER_WORDS) {
        u32 peer = i / HEADER_WORDS, word = i % HEADER_WORDS;
        channel_tell(channel, peer, word,
                     word == HEADER_COUNT    ? bulk_count(channel.call, 0, peer)
                     : word >= HEADER_OFFERS ? bulk_offer(channel.call, word - HEADER_OFFERS, peer)
                                             : channel_word(channel, word));
    }
}

OUT_OF_LINE void bulk_headers_receive(u32 index, u32 half)
{
    struct channel channel = channel_of(index, half);
    FOR_EACH_SIGNALLER(i, state()->table.layout.size * HEADER_WORDS)
        channel_listen(channel, i / HEADER_WORDS, i % HEADER_WORDS,
                       bulk_count(channel.call, 1, i / HEADER_WORDS));
}

/* These two read what all ranks' headers said. */
INLINE _Bool all_ranks_offer(void)
{
    u64 all = OFFER;
    NOT_UNROLLED
    for (u32 rank = 0; rank < state()->table.layout.size; rank++)
        all &= state()->heard[HEADER_OFFERS - HEADER_EXTRA][rank];
    return all;
}

OUT_OF_LINE u64 longest_heard(void)
{
    u64 longest = 0;
    NOT_UNROLLED
    for (u32 rank = 0; rank < state()->table.layout.size; rank++)
        longest = state()->heard[0][rank] > longest ? state()->heard[0][rank] : longest;
    return longest;
}

OUT_OF_LINE u32 private_rounds(u32 stride)
{
    u64 longest = longest_heard();
    return longest ? (u32)((longest + stride - 1) / stride) : 1;
}

/* --- Routes --- */

/* A block's plan for one call, in its registers. */
struct bulk {
    struct channel channel;
    _Bool pulls;
    u32 chunk;
};

INLINE u32 stage_lag(_Bool pulls, enum stage stage)
{
    return stage == STAGE_SEND ? 0 : (stage - pulls) * BULK_LAG;
}

/* Whether the peers' inputs (side 0) or results are read in place. */
INLINE _Bool bulk_reads(struct bulk bulk, u32 side)
{
    return bulk.pulls && !(side && call_workers(bulk.channel.call) & ~bulk.channel.call->receivers);
}

/* The ranks that this one passes its part on to, which may be itself. */
INLINE u32 bulk_forwards_to(struct bulk bulk)
{
    const struct device_call *call = bulk.channel.call;
    u32 own = 1U << state()->table.rank, workers = call_workers(call);
    if (!(workers & own))
        return 0;
    return bulk_reads(bulk, 1) ? own : call->flags & CALL_REDUCES ? call->receivers : workers;
}

/* The ranks for which a stage has a route. */
INLINE u32 stage_peers(struct bulk bulk, enum stage stage)
{
    const struct device_call *call = bulk.channel.call;
    u32 own = 1U << state()->table.rank, workers = call_workers(call);
    _Bool reduces = call->flags & CALL_REDUCES;
    if (stage == STAGE_SEND)
        return (call->senders & own && workers ? workers : call_sends_to(call)) &
               (bulk.pulls ? own : ~0U) & ~(reduces ? own : 0);
    if (stage == STAGE_COMBINE)
        return reduces ? 0 : workers ? bulk_forwards_to(bulk) : call_receives_from(call) & ~own;
    return call->receivers & own ? workers & ~own : 0;
}

/* The channel's share of a segment. */
INLINE struct segment bulk_segment(struct bulk bulk, u32 side, u32 peer)
{
    struct segment whole = call_segment(bulk.channel.call, side, peer);
    u32 skipped = bulk.channel.place * bulk.chunk;
    return (struct segment){whole.start + skipped,
                            whole.bytes > skipped ? whole.bytes - skipped : 0};
}

/* The first slot for the inputs (side 0) or for the results. */
INLINE char *bulk_slot(struct bulk bulk, u32 side, u32 sender, u32 receiver)
{
    const struct inbox_layout *layout = &state()->table.layout;
    return channel_mailbox(bulk.channel, sender, receiver) + mailbox_half(layout, 2) +
           (u64)(side * layout->chunk);
}

/* Where a peer's input (side 0) or result is read from. */
INLINE char *bulk_source(struct bulk bulk, u32 side, u32 peer)
{
    if (!bulk_reads(bulk, side))
        return bulk_slot(bulk, side, peer, state()->table.rank);
    return offer_address(peer, state()->heard[HEADER_OFFERS - HEADER_EXTRA + side][peer]) +
           (u64)(bulk.channel.place * bulk.chunk);
}

INLINE struct route route_find(struct bulk bulk, enum stage stage, u32 peer)
{
    const struct device_call *call = bulk.channel.call;
    u32 rank = state()->table.rank;
    _Bool forwards = stage == STAGE_COMBINE && call_workers(call);
    struct segment input = bulk_segment(bulk, 0, peer);
    struct segment output = bulk_segment(bulk, 1, forwards ? rank : peer);
    struct route route = {input.start,
                          output.start,
                          stage == STAGE_SEND ? input.bytes : output.bytes,
                          (u8)stage_lag(bulk.pulls, stage),
                          0,
                          0};
    /* A broadcast's root collects from its own input. */
    if (stage == STAGE_COMBINE || (stage == STAGE_COLLECT && call->senders != 1U << rank)) {
        route.from = bulk_source(bulk, stage == STAGE_COLLECT,
                                 forwards ? (u32)__builtin_ctz(call->senders) : peer);
        route.from_inbox = !bulk_reads(bulk, stage == STAGE_COLLECT);
    }
    if (peer != rank && (stage == STAGE_SEND || forwards)) {
        route.to = bulk_slot(bulk, forwards, rank, peer);
        route.to_inbox = 1;
    }
    route.bytes = route.from == route.to ? 0 : route.bytes;
    return route;
}

INLINE void stage_plan(struct bulk bulk, enum stage stage, u32 peer)
{
    struct block_state *s = state();
    u32 peers = stage_peers(bulk, stage), first = 0;
    UNROLLED
    for (enum stage earlier = STAGE_SEND; earlier < stage; earlier++)
        first += bits_count(stage_peers(bulk, earlier));
    if (peers >> peer & 1)
        s->routes[first + bits_place(peers, s->table.rank, peer)] = route_find(bulk, stage, peer);
    if (peer == 0)
        s->schedule.stage_ends[stage] = (u8)(first + bits_count(peers));
}

INLINE void reduction_plan(struct bulk bulk, u32 peer)
{
    struct block_state *s = state();
    const struct device_call *call = bulk.channel.call;
    u32 rank = s->table.rank, own = 1U << rank;
    u32 outputs = !(call->flags & CALL_REDUCES) ? 0
                  : call_workers(call)          ? bulk_forwards_to(bulk)
                                                : call->receivers & own;
    if (outputs && peer != rank)
        s->first_operands.inputs[peer] = bulk_source(bulk, 0, peer);
    if (outputs >> peer & 1 && peer != rank)
        s->first_operands.outputs[bits_place(outputs, rank, peer) + (outputs >> rank & 1)] =
            bulk_slot(bulk, 1, rank, peer);
    if (peer != rank)
        return;
    struct segment input = bulk_segment(bulk, 0, rank);
    s->first_operands.inputs[rank] = input.start;
    if (outputs & own)
        s->first_operands.outputs[0] = bulk_segment(bulk, 1, rank).start;
    s->schedule.reduced_bytes = outputs ? input.bytes : 0;
    s->schedule.outputs = (u8)bits_count(outputs);
    s->schedule.has_own_output = outputs & own;
}

OUT_OF_LINE void bulk_plan(u32 index, u32 half, _Bool pulls)
{
    struct block_state *s = state();
    const struct device_call *call = current_call();
    struct bulk bulk = {channel_of(index, half), pulls, pulls ? call->pulled_chunk : call->chunk};
    u32 size = s->table.layout.size;
    FOR_EACH_IN(0, 32, peer, size)
        stage_plan(bulk, STAGE_SEND, peer);
    FOR_EACH_IN(32, 32, peer, size)
        stage_plan(bulk, STAGE_COMBINE, peer);
    FOR_EACH_IN(64, 32, peer, size)
        stage_plan(bulk, STAGE_COLLECT, peer);
    FOR_EACH_IN(96, 32, peer, size)
        reduction_plan(bulk, peer);
    FOR_EACH_LOGGER(first, 1) {
        struct schedule *schedule = &s->schedule;
        schedule->first = RELAXED_LOAD(&s->batch.comm->steps[bulk.channel.number]);
        schedule->index = index;
        schedule->half = half;
        schedule->pulls = pulls;
        schedule->chunk = bulk.chunk;
        schedule->stride = call->channels * bulk.chunk;
        schedule->slot_stride = 2 * s->table.layout.chunk;
        schedule->lag = stage_lag(pulls, call_workers(call) ? STAGE_COLLECT : STAGE_COMBINE);
        schedule->rounds = call->flags & CALL_PRIVATE_COUNTS ? private_rounds(schedule->stride)
                           : pulls                           ? call->pulled_rounds
                                                             : call->rounds;
    }
}

/* --- Steps --- */

/* Finds the reduction's operands for a round. Its buffer alternates, as the one before is in use.
 */
INLINE void operands_advance(u32 round)
{
    struct block_state *s = state();
    FOR_EACH_LOGGER(i, s->schedule.reduced_bytes ? s->table.layout.size : 0) {
        struct operands *operands = &s->operands[round % 2];
        operands->inputs[i] = (const char *)s->first_operands.inputs[i] +
                              round_offset(round, i != s->table.rank && !s->schedule.pulls);
        if (i < s->schedule.outputs)
            operands->outputs[i] = (char *)s->first_operands.outputs[i] +
                                   round_offset(round, i || !s->schedule.has_own_output);
    }
}

/* Chunks lie whole packs apart, so the first round tells. */
OUT_OF_LINE void reduction_choose_loop(void)
{
    struct block_state *s = state();
    u64 all = (u64)s->first_operands.inputs[s->table.rank] | (u64)s->first_operands.outputs[0];
    NOT_UNROLLED
    for (u32 rank = 0; rank < (s->schedule.pulls ? s->table.layout.size : 0); rank++)
        all |= (u64)s->first_operands.inputs[rank];
    s->schedule.sums = current_call()->flags & CALL_PLAIN_SUM && all % VECTOR_BYTES == 0;
}

OUT_OF_LINE void step_reduce(u32 round)
{
    const struct schedule *schedule = &state()->schedule;
    u32 bytes = bytes_within(schedule->reduced_bytes, round_offset(round, 0), schedule->chunk);
    u32 quick = schedule->sums ? bytes - bytes % VECTOR_BYTES : 0;
    if (quick < bytes)
        block_fold(round % 2, quick, bytes);
#define SUM_BULK_IF(name, which)                                                                   \
    if (quick && current_call()->format == (which)) {                                              \
        bulk_sum_##name(round % 2, quick);                                                         \
        return;                                                                                    \
    }
    FOR_EACH_SUMMED_FORMAT(SUM_BULK_IF)
}

INLINE _Bool stage_has_chunk(enum stage stage, u32 step)
{
    return step - stage_lag(state()->schedule.pulls, stage) < state()->schedule.rounds;
}

/* The stages that have a chunk in a step are next to each other. */
INLINE void step_move(u32 step)
{
    const struct schedule *schedule = &state()->schedule;
    const u8 *ends = schedule->stage_ends;
    _Bool sends = stage_has_chunk(STAGE_SEND, step),
          combines = stage_has_chunk(STAGE_COMBINE, step);
    u32 first = sends ? 0 : ends[combines ? STAGE_SEND : STAGE_COMBINE];
    u32 end = stage_has_chunk(STAGE_COLLECT, step) ? ends[STAGE_COLLECT]
              : combines                           ? ends[STAGE_COMBINE]
              : sends                              ? ends[STAGE_SEND]
                                                   : first;
    if (first < end)
        block_copy(first, end - first, step, schedule->chunk);
    if (schedule->reduced_bytes && stage_has_chunk(STAGE_COMBINE, step))
        step_reduce(step - stage_lag(schedule->pulls, STAGE_COMBINE));
}

/* Tells the peers that the channel's steps before that number are done, and waits for theirs. */
INLINE void channel_meet(u64 number)
{
    const struct device_table *table = &state()->table;
    struct channel channel = channel_of(0, 0);
    FOR_EACH_SIGNALLER(peer, table->layout.size) {
        if (peer == table->rank)
            continue;
        fence(table->layout.one_gpu);
        RELAXED_STORE((u64 *)channel_mailbox(channel, table->rank, peer), number);
    }
    FOR_EACH_SIGNALLER(peer, table->layout.size) {
        const char *counter = channel_mailbox(channel, peer, table->rank);
        if (peer != table->rank && wait_for_counter(counter, number, LOOK_OFTEN))
            load_acquire((const u64 *)counter, table->layout.one_gpu);
    }
}

/*
 * A call's last steps do not wait for the peers, who may then be two rounds behind. The next call's
 * slots follow on, so its first steps need not wait either.
 */
OUT_OF_LINE void step_prepare_next(u32 step)
{
    const struct schedule *schedule = &state()->schedule;
    u32 working = schedule->rounds + schedule->lag;
    _Bool next_has_work = step + 1 < working && (schedule->rounds > 1 || step % BULK_LAG);
    operands_advance(step + 1 - stage_lag(schedule->pulls, STAGE_COMBINE));
    if (step && (next_has_work || step >= working))
        channel_meet(schedule->first + step);
}

INLINE _Bool call_needs_headers(const struct device_call *call)
{
    return call->flags & (CALL_OFFERS | CALL_PRIVATE_COUNTS);
}

INLINE _Bool bulk_run_steps(void)
{
    struct block_state *s = state();
    const struct schedule *schedule = &s->schedule;
    NOT_UNROLLED
    for (u32 step = 0; step < schedule->rounds + schedule->lag + 2 * schedule->pulls; step++) {
        if (THREAD_IS_CONTROL)
            step_prepare_next(step);
        if (THREAD_IS_WORKER)
            step_move(step);
        if (step == 0 && !call_needs_headers(current_call()) && THREAD_IS_CONTROL)
            bulk_headers_receive(schedule->index, schedule->half);
        if (!block_goes_on())
            return 0;
        if (step == 0)
            batch_note_meeting(schedule->index);
    }
    FOR_EACH_LOGGER(first, 1) {
        s->batch.comm->steps[channel_of(0, 0).number] =
            schedule->first + schedule->rounds + BULK_SLOTS;
        if (s->borrows)
            borrow_end();
    }
    return 1;
}

OUT_OF_LINE _Bool channel_run_bulk(u32 index, u32 half)
{
    const struct device_call *call = current_call();
    if (THREAD_IS_CONTROL)
        bulk_headers_send(index, half);
    if (call_needs_headers(call)) {
        FOR_EACH_LOGGER(first, call->flags & CALL_OFFERS ? 1 : 0) {
            state()->lends = 1;
            borrow_begin();
        }
        bulk_headers_receive(index, half);
        if (!block_goes_on())
            return 0;
    }
    bulk_plan(index, half, call->flags & CALL_OFFERS && all_ranks_offer());
    BLOCK_BARRIER();
    FOR_EACH_LOGGER(first, state()->schedule.reduced_bytes > 0)
        reduction_choose_loop();
    if (state()->schedule.pulls) {
        operands_advance(0);
        BLOCK_BARRIER();
    }
    return bulk_run_steps();
}
