/*
 * Sends and receives. A pair's chunks are numbered from its first message on, and go round the
 * slots of the receiver's ring. Each has a header, which says that it has come. Blocks take the
 * chunks in turn, and the two sides need not have the same number of blocks. A send is done once
 * its last chunk is in the ring.
 *
 * A sender that offers its buffer sends only the headers, and the receiver reads larger chunks from
 * that buffer. That leaves a whole last lap empty. Its headers follow the receiver's signals, and
 * so tell it that the send was still under way when it had read all.
 */
#pragma once

#include "kernels/direct/header.h"
#include "kernels/direct/move.h"

struct chunk {
    u64 lap;      /* of the ring, from 0 */
    char *local;  /* the slot in this rank's inbox */
    char *remote; /* and in the peer's */
};

INLINE u32 batch_peer(void)
{
    return (state()->batch.op_queue - 1U) / 2;
}

INLINE _Bool batch_receives(void)
{
    return (state()->batch.op_queue - 1U) % 2;
}

/* The batch's n-th. */
INLINE struct chunk chunk_find(u32 n)
{
    const struct device_table *table = &state()->table;
    u64 number = state()->queue.chunks + n;
    u32 slot = (u32)number & (table->layout.slots - 1);
    return (struct chunk){
        number >> __builtin_ctz(table->layout.slots),
        table->inboxes[table->rank] + inbox_slot(&table->layout, batch_peer(), slot),
        table->inboxes[batch_peer()] + inbox_slot(&table->layout, table->rank, slot)};
}

/* A transfer's header ends with the offer. */
INLINE void chunk_tell(struct chunk chunk, u32 index, u32 word)
{
    header_send(chunk.remote + COUNTER_BYTES, word, tag_of(chunk.lap),
                header_word(batch_call(index), word));
}

INLINE void chunk_listen(struct chunk chunk, u32 index, u32 word)
{
    header_receive(index, batch_peer(), chunk.local + COUNTER_BYTES, word, tag_of(chunk.lap),
                   batch_call(index)->header[HEADER_COUNT]);
}

/* After a barrier. Every load from the slot has returned by then, since its value was stored. */
INLINE void chunk_release(struct chunk chunk)
{
    FOR_EACH_SIGNALLER(first, 1) {
        if (SELDOM(tag_of(chunk.lap) % TAG_CLEANING == 0))
            lines_clean(chunk.local + COUNTER_BYTES, state()->table.layout.slot_line_data,
                        tag_of(chunk.lap));
        RELAXED_STORE((u64 *)chunk.remote, chunk.lap + 1);
    }
}

/* It is the call's k-th, and the batch's n-th. */
INLINE _Bool chunk_run_lines(u32 index, u32 k, u32 n)
{
    const struct device_call *call = batch_call(index);
    struct chunk chunk = chunk_find(n);
    u32 start = k * call->chunk, bytes = bytes_within(call->bytes[0], start, call->chunk);
    struct line_share share = {THREAD_INDEX * LINE_DATA, WORKERS * LINE_DATA};
    u32 lines = COUNTER_BYTES + HEADER_BYTES;
    if (batch_receives()) {
        FOR_EACH_SIGNALLER(word, HEADER_OFFERS)
            chunk_listen(chunk, index, word);
        if (THREAD_IS_WORKER)
            lines_receive(chunk.local + lines, call->output + start, bytes, share,
                          tag_of(chunk.lap));
    } else {
        FOR_EACH_SIGNALLER(word, HEADER_OFFERS)
            if (wait_for_counter(chunk.local, chunk.lap, LOOK_OFTEN))
                chunk_tell(chunk, index, word);
        if (THREAD_IS_WORKER && share.at < bytes &&
            wait_for_counter(chunk.local, chunk.lap, LOOK_SELDOM))
            lines_send(call->input + start, chunk.remote + lines, bytes, share, tag_of(chunk.lap));
    }
    if (!block_goes_on())
        return 0;
    if (batch_receives())
        chunk_release(chunk);
    batch_note_meeting(n);
    return 1;
}

/* The signallers wait until the chunk can move, and set out its route. */
INLINE void chunk_prepare(u32 index, u32 k, u32 n, u32 turn)
{
    struct block_state *s = state();
    const struct device_call *call = batch_call(index);
    struct chunk chunk = chunk_find(n);
    u32 bulk = slot_bulk(&s->table.layout);
    FOR_EACH_SIGNALLER(word, HEADER_OFFERS) {
        u64 offer = call->header[HEADER_EXTRA];
        if (batch_receives()) {
            chunk_listen(chunk, index, word);
            load_acquire((const u64 *)(chunk.local + COUNTER_BYTES + (u64)word * LINE_BYTES),
                         s->table.layout.one_gpu);
        }
        if (word != HEADER_EXTRA)
            continue;
        if (batch_receives())
            offer = block_has_failed() ? 0 : s->heard[0][batch_peer()];
        else
            wait_for_counter(chunk.local, chunk.lap, LOOK_OFTEN);
        u32 most = offer ? call->pulled_chunk : call->chunk;
        u64 at = (u64)k * most, bytes = bytes_within(call->bytes[0], at, most);
        if (batch_receives() && offer && k < s->batch.blocks)
            s->first_operands.inputs[0] = offer_address(batch_peer(), offer);
        if (batch_receives())
            s->routes[turn] = (struct route){offer ? (const char *)s->first_operands.inputs[0] + at
                                                   : chunk.local + bulk,
                                             call->output + at,
                                             bytes,
                                             0,
                                             0,
                                             0};
        else
            s->routes[turn] =
                (struct route){call->input + at, chunk.remote + bulk, offer ? 0 : bytes, 0, 0, 1};
    }
}

INLINE void chunk_signal(u32 index, u32 n)
{
    struct chunk chunk = chunk_find(n);
    if (batch_receives()) {
        chunk_release(chunk);
        return;
    }
    FOR_EACH_SIGNALLER(word, HEADER_OFFERS) {
        fence(state()->table.layout.one_gpu);
        chunk_tell(chunk, index, word);
    }
}

/*
 * Takes the call's chunks from the k-th on; its first is the batch's `before`-th. While the workers
 * move one, the signallers deal with the one before and the one after.
 */
OUT_OF_LINE _Bool transfer_run_bulk(u32 index, u32 k, u32 before)
{
    struct block_state *s = state();
    u32 blocks = s->batch.blocks, own = (batch_call(index)->rounds - k + blocks - 1) / blocks;
    FOR_EACH_LOGGER(first, 1)
        s->schedule = (struct schedule){0};
    NOT_UNROLLED
    for (u32 step = 0; step < own + 2; step++, k += blocks) {
        if (step >= 2)
            chunk_signal(index, before + k - 2 * blocks);
        if (step < own)
            chunk_prepare(index, k, before + k, step % 2);
        if (step - 1 < own && THREAD_IS_WORKER)
            block_copy((step - 1) % 2, 1, 0, (u32)s->routes[(step - 1) % 2].bytes);
        if (!block_goes_on())
            return 0;
        if (step == 0)
            batch_note_meeting(before + k - s->block);
    }
    return 1;
}

/* Returns how many chunks the batch has. */
OUT_OF_LINE u32 batch_run_transfers(void)
{
    const struct block_state *s = state();
    u32 before = 0, next = s->block;
    NOT_UNROLLED
    for (u32 index = 0; index < s->batch.call_count; index++) {
        u32 end = before + batch_call(index)->rounds;
        _Bool lines = batch_call(index)->flags & CALL_LINES;
        if (!lines && next < end && !transfer_run_bulk(index, next - before, before))
            return 0;
        NOT_UNROLLED
        for (; next < end; next += s->batch.blocks)
            if (lines && !chunk_run_lines(index, next - before, next))
                return 0;
        before = end;
    }
    return before;
}
