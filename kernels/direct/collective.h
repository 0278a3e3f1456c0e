/*
 * Collectives in the gpu-direct lane. A call has some channels, each of which is a block that takes
 * every n-th chunk, and talks only to the same channel of the other ranks. In every call, a channel
 * sends each peer a header and waits for theirs. So no rank is ever more than one call ahead on a
 * channel, and two halves of lines are enough.
 *
 * Bulk data moves in steps. In step t a channel
 *
 *   sends     chunk t of the input, to the ranks that combine it;
 *   combines  what arrived of chunk t - 1, into the output and, if split, the receivers' inboxes;
 *   collects  the others' parts of chunk t - 2, if split.
 *
 * Before a step it waits until every peer has finished the step before. That one counter says both
 * that the half which it is about to read is full, and that the half which it will write is free.
 */
#pragma once

#include "kernels/direct/lines.h"
#include "kernels/direct/move.h"

/* Who this rank deals with in a call: a bit for each rank, which may be this one. */
struct roles {
    u32 workers;
    u32 sends_to;
    u32 combines_from;
    u32 forwards_to;
    u32 collects_from;
};

/* A block's part in one call. It fits two registers, so that the stages can be functions. */
struct channel {
    u8 index;  /* of the call in the batch */
    u8 number; /* of the channel */
    u8 place;  /* among the call's channels */
    u32 tag;
};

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

INLINE struct roles channel_roles(struct channel channel)
{
    const struct device_call *call = batch_call(channel.index);
    u32 own = 1U << state()->table.rank, senders = call->senders, receivers = call->receivers;
    if (call->algorithm == ALGORITHM_DIRECT)
        return (struct roles){.sends_to = senders & own ? receivers : 0,
                              .combines_from = receivers & own ? senders : 0};
    u32 workers = senders == receivers ? senders : senders ^ receivers;
    /* A broadcast's root collects from its own input. */
    return (struct roles){.workers = workers,
                          .sends_to = senders & own ? workers : 0,
                          .combines_from = workers & own ? senders : 0,
                          .forwards_to = !(workers & own)             ? 0
                                         : call->flags & CALL_REDUCES ? receivers
                                                                      : workers,
                          .collects_from = receivers & own ? workers & ~own : 0};
}

INLINE u64 part_bytes(u64 bytes, u32 workers)
{
    return ((bytes + workers - 1) / workers + 127) / 128 * 128;
}

/* The block of this rank's input (side 0) or output that concerns the peer. */
INLINE struct segment call_block(const struct device_call *call, u32 side, u32 peer)
{
    char *base = side ? call->output : call->input;
    if (call->extents[side]) {
        const u64 *extent = &state()->words[call->extents[side] + 2 * peer];
        return (struct segment){base + extent[0], extent[1]};
    }
    _Bool per_rank = call->flags & (side ? CALL_OUTPUT_PER_RANK : CALL_INPUT_PER_RANK);
    return (struct segment){base + (per_rank ? peer * call->bytes[side] : 0), call->bytes[side]};
}

INLINE struct segment call_segment(struct channel channel, u32 side, u32 peer)
{
    const struct device_call *call = batch_call(channel.index);
    if (call->algorithm == ALGORITHM_DIRECT)
        return call_block(call, side, peer);
    u64 whole = call->bytes[0],
        part = part_bytes(whole, bits_count(channel_roles(channel).workers));
    u64 start = bits_below(channel_roles(channel).workers, peer) * part;
    start = start < whole ? start : whole;
    return (struct segment){(side ? call->output : call->input) + start,
                            whole - start < part ? whole - start : part};
}

/* What `sender` writes for `receiver`, of which one is this rank. */
INLINE char *channel_mailbox(struct channel channel, u32 sender, u32 receiver)
{
    const struct device_table *table = &state()->table;
    return table->inboxes[receiver] +
           inbox_mailbox(&table->layout, channel.number,
                         rank_distance(&table->layout, receiver, sender));
}

INLINE char *channel_header(struct channel channel, u32 sender, u32 receiver)
{
    return channel_mailbox(channel, sender, receiver) +
           mailbox_lines(&state()->table.layout, channel.tag % 2);
}

/* With private counts, a header has the count of the block between its two ranks. */
INLINE u64 header_count(struct channel channel, u32 side, u32 peer)
{
    const struct device_call *call = batch_call(channel.index);
    if (!(call->flags & CALL_PRIVATE_COUNTS))
        return call->signature[0];
    u32 partners = side ? channel_roles(channel).combines_from : channel_roles(channel).sends_to;
    return partners >> peer & 1 ? call_block(call, side, peer).bytes / format_size(call->format)
                                : 0;
}

INLINE u64 call_longest(const struct device_call *call)
{
    return call->bytes[0] > call->bytes[1] ? call->bytes[0] : call->bytes[1];
}

INLINE u64 header_extra(const struct device_call *call)
{
    if (call->flags & CALL_FACTOR_IS_ADDRESS)
        return data_load((const char *)call->factor, format_size(call->format));
    return call->flags & CALL_PRIVATE_COUNTS ? call_longest(call) : call->factor;
}

OUT_OF_LINE void headers_send(struct channel channel)
{
    struct block_state *s = state();
    u32 rank = s->table.rank;
    FOR_EACH_THREAD(i, s->table.layout.size * HEADER_LINES) {
        u32 peer = i / HEADER_LINES, word = i % HEADER_LINES;
        u64 extra = word == 3 ? header_extra(batch_call(channel.index)) : 0;
        if (peer != rank)
            header_send(batch_call(channel.index), channel_header(channel, rank, peer), word,
                        channel.tag, word ? 0 : header_count(channel, 0, peer), extra);
        else if (word == 3)
            s->extras[rank] = extra;
    }
}

OUT_OF_LINE void headers_check(struct channel channel)
{
    u32 rank = state()->table.rank;
    FOR_EACH_THREAD(i, state()->table.layout.size * HEADER_LINES) {
        u32 peer = i / HEADER_LINES, word = i % HEADER_LINES;
        if (peer != rank)
            header_check(channel.index, peer, channel_header(channel, peer, rank), word,
                         channel.tag, word ? 0 : header_count(channel, 1, peer));
    }
}

INLINE void channel_note_meeting(struct channel channel)
{
    if (THREAD_INDEX == 0 && channel.index == 0)
        state()->met = clock_read();
}

/* --- Lines --- */

/* The first copies are the sends. The receives follow at KERNEL_MAX_RANKS. */
OUT_OF_LINE void lines_plan(struct channel channel, u32 peer)
{
    struct block_state *s = state();
    const struct device_call *call = batch_call(channel.index);
    struct roles roles = channel_roles(channel);
    u32 rank = s->table.rank;
    u64 at = (u64)channel.place * call->chunk;
    _Bool reduces = call->flags & CALL_REDUCES;
    struct segment output = call_block(call, 1, peer);
    char *place = reduces ? &s->line_buffer[(u64)peer * call->chunk] : output.start + at;
    s->inputs[peer] = place;
    if (peer == rank)
        s->outputs[0] = output.start + at;
    if (roles.sends_to >> peer & 1) {
        struct segment input = call_block(call, 0, peer);
        char *to = peer == rank ? place : channel_header(channel, rank, peer) + HEADER_BYTES;
        s->copies[bits_place(roles.sends_to, rank, peer)] =
            (struct copy){input.start + at, to,
                          to == input.start + at ? 0 : bytes_within(input.bytes, at, call->chunk),
                          .to_inbox = peer != rank};
    }
    u32 others = roles.combines_from & ~(1U << rank);
    if (others >> peer & 1)
        s->copies[KERNEL_MAX_RANKS + bits_below(others, peer)] =
            (struct copy){channel_header(channel, peer, rank) + HEADER_BYTES, place,
                          bytes_within(output.bytes, at, call->chunk), .to_inbox = 0};
}

OUT_OF_LINE _Bool channel_run_lines(struct channel channel)
{
    struct block_state *s = state();
    const struct device_call *call = batch_call(channel.index);
    FOR_EACH_LAST_THREAD(peer, s->table.layout.size)
        lines_plan(channel, peer);
    headers_send(channel);
    BLOCK_BARRIER();
    lines_send(0, bits_count(channel_roles(channel).sends_to), channel.tag);
    if (call->flags & CALL_OVERWRITES)
        BLOCK_BARRIER();
    headers_check(channel);
    lines_receive(KERNEL_MAX_RANKS,
                  bits_count(channel_roles(channel).combines_from & ~(1U << s->table.rank)),
                  channel.tag);
    if (!block_goes_on())
        return 0;
    channel_note_meeting(channel);
    if (call->flags & CALL_REDUCES && channel_roles(channel).combines_from) {
        u32 bytes = bytes_within(call->bytes[1], (u64)channel.place * call->chunk, call->chunk);
        block_reduce(channel.index, (struct reduction){bytes, .outputs = 1, .has_own_output = 1});
    }
    return 1;
}

/* --- Bulk data --- */

/* What a step does: the roles that have a chunk in it, and where their copies are in the list. */
struct step {
    u32 half;  /* that it writes */
    u64 at[3]; /* of the chunks that it sends, combines and collects */
    u32 sends_to, copies_from, forwards_to, collects_from;
    _Bool reduces;
};

INLINE struct step channel_step(struct channel channel, u32 t, u32 rounds, u64 number)
{
    const struct device_call *call = batch_call(channel.index);
    struct roles roles = channel_roles(channel);
    u32 own = 1U << state()->table.rank;
    _Bool reduces = call->flags & CALL_REDUCES, combines = t - 1 < rounds && roles.combines_from;
    _Bool split = call->algorithm == ALGORITHM_SPLIT;
    struct step step = {.half = number % 2, .reduces = reduces && combines};
    UNROLLED
    for (u32 lag = 0; lag < 3; lag++)
        step.at[lag] = ((u64)(t - lag) * call->channels + channel.place) * call->chunk;
    if (t < rounds)
        step.sends_to = roles.sends_to & ~(reduces ? own : 0);
    if (combines && !reduces && !split)
        step.copies_from = roles.combines_from & ~own;
    if (combines && !reduces && split)
        step.forwards_to = roles.forwards_to;
    if (t - 2 < rounds)
        step.collects_from = roles.collects_from;
    return step;
}

INLINE u32 step_copy_count(const struct step *step)
{
    return bits_count(step->sends_to) + bits_count(step->copies_from | step->forwards_to) +
           bits_count(step->collects_from);
}

INLINE char *step_bulk(struct channel channel, const struct step *step, u32 sender, u32 receiver,
                       u32 stage)
{
    const struct device_table *table = &state()->table;
    return channel_mailbox(channel, sender, receiver) +
           mailbox_bulk(&table->layout, step->half ^ (receiver == table->rank), stage);
}

INLINE struct copy copy_make(const char *from, char *to, const struct segment *measure, u64 at,
                             u32 chunk, _Bool to_inbox)
{
    return (struct copy){from, to, from == to ? 0 : bytes_within(measure->bytes, at, chunk),
                         to_inbox};
}

/* The ranks that a reduction's result goes to. */
INLINE u32 step_outputs(struct channel channel)
{
    struct roles roles = channel_roles(channel);
    return roles.workers ? roles.forwards_to : 1U << state()->table.rank;
}

/* Fills in the copies, the input and the output that concern one peer. */
INLINE void step_plan(struct channel channel, const struct step *step, u32 peer)
{
    struct block_state *s = state();
    u32 rank = s->table.rank, chunk = batch_call(channel.index)->chunk, bit = 1U << peer;
    const struct segment *send = &s->sends[peer], *receive = &s->receives[peer];
    const struct segment *own = &s->receives[rank];
    _Bool other = peer != rank;
    struct copy *copies = s->copies;
    if (step->sends_to & bit)
        copies[bits_place(step->sends_to, rank, peer)] = copy_make(
            send->start + step->at[0],
            other ? step_bulk(channel, step, rank, peer, 0) : receive->start + step->at[0], send,
            step->at[0], chunk, other);

    copies += bits_count(step->sends_to);
    if (step->copies_from & bit)
        copies[bits_below(step->copies_from, peer)] =
            copy_make(step_bulk(channel, step, peer, rank, 0), receive->start + step->at[1],
                      receive, step->at[1], chunk, 0);
    if (step->forwards_to & bit)
        copies[bits_place(step->forwards_to, rank, peer)] =
            copy_make(step_bulk(channel, step,
                                (u32)__builtin_ctz(batch_call(channel.index)->senders), rank, 0),
                      other ? step_bulk(channel, step, rank, peer, 1) : own->start + step->at[1],
                      own, step->at[1], chunk, other);

    copies += bits_count(step->copies_from | step->forwards_to);
    _Bool is_source = batch_call(channel.index)->senders == 1U << rank;
    if (step->collects_from & bit)
        copies[bits_below(step->collects_from, peer)] = copy_make(
            is_source ? send->start + step->at[2] : step_bulk(channel, step, peer, rank, 1),
            receive->start + step->at[2], receive, step->at[2], chunk, 0);

    if (!step->reduces)
        return;
    s->inputs[peer] = other ? step_bulk(channel, step, peer, rank, 0) : send->start + step->at[1];
    u32 outputs = step_outputs(channel);
    if (outputs & bit)
        s->outputs[other ? bits_place(outputs, rank, peer) + (outputs >> rank & 1) : 0] =
            other ? step_bulk(channel, step, rank, peer, 1) : own->start + step->at[1];
}

/* Sets out step t in the block's state. Each thread takes one peer. */
OUT_OF_LINE void step_prepare(struct channel channel, u32 t, u32 rounds, u32 peer)
{
    struct block_state *s = state();
    u32 rank = s->table.rank, chunk = batch_call(channel.index)->chunk;
    if (t == 0) {
        s->sends[peer] = call_segment(channel, 0, peer);
        s->receives[peer] = call_segment(channel, 1, peer);
    }
    struct step step = channel_step(channel, t, rounds, s->channels[channel.number].steps + t);
    step_plan(channel, &step, peer);
    if (peer != rank)
        return;
    u32 outputs = step_outputs(channel);
    s->copy_count = step_copy_count(&step);
    s->reduction = (struct reduction){
        step.reduces ? bytes_within(s->sends[rank].bytes, step.at[1], chunk) : 0,
        .outputs = (u8)bits_count(outputs), .has_own_output = outputs >> rank & 1, .is_bulk = 1};
}

/* After a barrier: tells the peers that the step before `number` is done, and waits for theirs. */
OUT_OF_LINE void channel_meet(struct channel channel, u64 number)
{
    const struct device_table *table = &state()->table;
    FOR_EACH_THREAD(peer, table->layout.size) {
        if (peer == table->rank)
            continue;
        fence(table->layout.one_gpu);
        RELAXED_STORE((u64 *)channel_mailbox(channel, table->rank, peer), number);
    }
    FOR_EACH_THREAD(peer, table->layout.size)
        if (peer != table->rank)
            wait_for_counter(channel_mailbox(channel, peer, table->rank), number);
}

INLINE u32 channel_rounds(struct channel channel, u64 longest)
{
    const struct device_call *call = batch_call(channel.index);
    u64 round = (u64)call->channels * call->chunk;
    if (channel_roles(channel).workers)
        longest = part_bytes(longest, bits_count(channel_roles(channel).workers));
    return longest <= round ? 1 : (u32)((longest + round - 1) / round);
}

/* Private counts are known only once the headers have come. */
INLINE u32 channel_agreed_rounds(struct channel channel)
{
    u64 longest = 0;
    NOT_UNROLLED
    for (u32 rank = 0; rank < state()->table.layout.size; rank++)
        longest = state()->extras[rank] > longest ? state()->extras[rank] : longest;
    return channel_rounds(channel, longest);
}

/*
 * The last step writes nothing and the first reads nothing, so the two share a number across calls.
 * That spares a call its last signal, and the next its first wait.
 */
OUT_OF_LINE _Bool channel_run_bulk(struct channel channel)
{
    struct block_state *s = state();
    const struct device_call *call = batch_call(channel.index);
    u32 rounds = channel_rounds(channel, call_longest(call)), t = 0;
    headers_send(channel);
    NOT_UNROLLED
    for (; t < rounds + (call->algorithm == ALGORITHM_SPLIT ? 2 : 1); t++) {
        if (t)
            channel_meet(channel, s->channels[channel.number].steps + t);
        if (t == 1) {
            headers_check(channel);
            channel_note_meeting(channel);
        }
        if (t == 1 && call->flags & CALL_PRIVATE_COUNTS) {
            BLOCK_BARRIER();
            rounds = channel_agreed_rounds(channel);
        }
        FOR_EACH_LAST_THREAD(peer, s->table.layout.size)
            step_prepare(channel, t, rounds, peer);
        if (!block_goes_on())
            return 0;
        u32 next_warp = block_copy(s->copy_count, call->chunk);
        struct reduction reduction = s->reduction;
        reduction.first_warp = (u8)next_warp;
        if (reduction.bytes)
            block_reduce(channel.index, reduction);
        BLOCK_BARRIER();
    }
    if (THREAD_INDEX == 0)
        s->channels[channel.number].steps += t - 1;
    return 1;
}

OUT_OF_LINE void channel_clean(struct channel channel)
{
    const struct device_table *table = &state()->table;
    NOT_UNROLLED
    for (u32 peer = 0; peer < table->layout.size; peer++)
        if (peer != table->rank)
            lines_clean(channel_header(channel, peer, table->rank),
                        HEADER_BYTES + 2 * table->layout.line_data, channel.tag);
}

/*
 * A call's first channel follows from its number. So a group's small calls run side by side, and
 * yet the ranks need not group their calls alike.
 */
OUT_OF_LINE void batch_run_collectives(void)
{
    struct block_state *s = state();
    const struct inbox_layout *layout = &s->table.layout;
    u32 mask = layout->channels - 1, number = ((u32)s->queue.calls + s->block) & mask;
    u32 tag = (u32)s->channels[number].tag;
    _Bool used = 0;
    NOT_UNROLLED
    for (u32 index = 0; index < s->batch.call_count; index++) {
        const struct device_call *call = batch_call(index);
        u32 place = (s->block - index) & mask;
        if (place >= call->channels)
            continue;
        if (used)
            BLOCK_BARRIER();
        used = 1;
        struct channel channel = {(u8)index, (u8)number, (u8)place, ++tag};
        if (!(call->flags & CALL_LINES ? channel_run_lines(channel) : channel_run_bulk(channel)))
            return;
        if (tag % TAG_CLEANING < 2)
            channel_clean(channel);
    }
    if (THREAD_INDEX == 0)
        s->batch.comm->channels[number] = (struct device_channel){s->channels[number].steps, tag};
}
