/*
 * Sends and receives. A pair's chunks are numbered from its first message on, and go round the
 * slots of the receiver's ring. Each has a header, which says that it has come. Blocks take the
 * chunks in turn, and the two sides need not have the same number of blocks. A send is done once
 * its last chunk is in the ring.
 *
 * A send that offers its buffer (see lease.h) takes one chunk, which is only a header. All of the
 * receiver's blocks then read the buffer, even those that do not serve the ring, and the last of
 * them frees the slot.
 */
#pragma once

#include "kernels/direct/header.h"
#include "kernels/direct/zero_copy.h"

struct chunk {
    u64 lap;      /* of the ring, from 0 */
    char *local;  /* the slot in this rank's inbox */
    char *remote; /* and in the peer's */
};

INLINE u32 batch_peer(void)
{
    return state()->batch.peer;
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
INLINE void chunk_tell(struct chunk chunk, u32 word)
{
    header_send(chunk.remote + COUNTER_BYTES, word, tag_of(chunk.lap), header_word(word));
}

INLINE void chunk_listen(struct chunk chunk, u32 index, u32 word)
{
    header_receive(index, batch_peer(), chunk.local + COUNTER_BYTES, word, tag_of(chunk.lap),
                   current_call()->header[HEADER_COUNT]);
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
    const struct device_call *call = current_call();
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
                chunk_tell(chunk, word);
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

/* The signallers wait until the chunk can move, and a logger sets out its copy. */
INLINE void chunk_prepare(u32 index, u32 k, u32 n, u32 turn)
{
    struct block_state *s = state();
    const struct device_call *call = current_call();
    struct chunk chunk = chunk_find(n);
    FOR_EACH_SIGNALLER(word, batch_receives() ? HEADER_OFFERS : 0) {
        chunk_listen(chunk, index, word);
        load_acquire((const u64 *)(chunk.local + COUNTER_BYTES + (u64)word * LINE_BYTES),
                     s->table.layout.one_gpu);
    }
    FOR_EACH_SIGNALLER(first, !batch_receives())
        wait_for_counter(chunk.local, chunk.lap, LOOK_OFTEN);
    FOR_EACH_LOGGER(first, 1) {
        u32 bulk = slot_bulk(&s->table.layout);
        u64 at = (u64)k * call->chunk, bytes = bytes_within(call->bytes[0], at, call->chunk);
        struct route route = batch_receives()
                                 ? route_make(chunk.local + bulk, call->output + at, 0, bytes, 0)
                                 : route_make(call->input + at, 0, 1U << turn, bytes, 1);
        s->targets[turn] = chunk.remote + bulk;
        s->steps[turn].legs[0] = leg_of(route, 0, 0, call->chunk);
        step_count_tiles(&s->steps[turn], 1, call->chunk);
    }
}

INLINE void chunk_signal(u32 n)
{
    struct chunk chunk = chunk_find(n);
    if (batch_receives()) {
        chunk_release(chunk);
        return;
    }
    FOR_EACH_SIGNALLER(word, HEADER_OFFERS) {
        fence(state()->table.layout.one_gpu);
        chunk_tell(chunk, word);
    }
}

/*
 * Takes the call's chunks from the k-th on; its first is the batch's `before`-th. While the workers
 * move one, the signallers deal with the one before and the one after.
 */
OUT_OF_LINE _Bool transfer_run_bulk(u32 index, u32 k, u32 before)
{
    struct block_state *s = state();
    u32 blocks = s->batch.width, own = (current_call()->rounds - k + blocks - 1) / blocks;
    NOT_UNROLLED
    for (u32 step = 0; step < own + 2; step++, k += blocks) {
        if (step >= 2 && THREAD_IS_CONTROL)
            chunk_signal(before + k - 2 * blocks);
        if (step < own && THREAD_IS_CONTROL)
            chunk_prepare(index, k, before + k, step % 2);
        if (step - 1 < own && THREAD_IS_WORKER)
            block_copy((step - 1) % 2);
        if (!block_goes_on())
            return 0;
        if (step == 0)
            batch_note_meeting(before + k - s->block);
    }
    return 1;
}

/* --- Offered sends --- */

/* One block does this. Its chunk is the batch's n-th. */
OUT_OF_LINE _Bool offer_send(u32 n)
{
    struct chunk chunk = chunk_find(n);
    FOR_EACH_SIGNALLER(word, HEADER_OFFERS)
        if (wait_for_counter(chunk.local, chunk.lap, LOOK_OFTEN))
            chunk_tell(chunk, word);
    FOR_EACH_SIGNALLER(first, 1)
        wait_for_counter(chunk.local, chunk.lap + 1, LOOK_OFTEN);
    _Bool goes_on = block_goes_on();
    batch_note_meeting(n);
    return goes_on;
}

/*
 * Whether the send that starts at the batch's n-th chunk has an offer. If that slot has gone on to
 * a later lap it had none, since an offer stays until all blocks have seen it.
 */
OUT_OF_LINE _Bool offer_await(u32 n)
{
    struct block_state *s = state();
    struct chunk chunk = chunk_find(n);
    const char *address = chunk.local + COUNTER_BYTES + (u64)HEADER_EXTRA * LINE_BYTES;
    u32 tag = tag_of(chunk.lap);
    BLOCK_BARRIER(); /* All have read the last answer. */
    FOR_EACH_SIGNALLER(first, 1) {
        struct line line = line_load(address);
        for (u32 polls = 0; line_is_older(line, tag) && wait_goes_on(&polls, LOOK_OFTEN);)
            line = line_load(address);
        s->is_offered = line_has_tag(line, tag) && line_data(line);
    }
    BLOCK_BARRIER();
    batch_note_meeting(n);
    return s->is_offered;
}

/* Each block takes an equal share, in rounds if that is long. */
INLINE void offer_plan(void)
{
    struct block_state *s = state();
    const struct device_call *call = current_call();
    u64 bytes = call->bytes[0];
    u32 tiles = (u32)(bytes / TILE_BYTES) / s->batch.blocks + 1;
    u32 rounds = tiles / (call->offered_chunk / TILE_BYTES) + 1;
    u32 chunk = (tiles + rounds - 1) / rounds * TILE_BYTES;
    u64 start = (u64)s->block * chunk;
    s->schedule = (struct schedule){
        .chunk = chunk, .rounds = rounds, .stride = s->batch.blocks * chunk, .is_zero_copy = 1};
    s->routes[0] = route_make(offer_address(batch_peer(), s->heard[0][batch_peer()]) + start,
                              call->output + start, 0, start < bytes ? bytes - start : 0, 0);
}

OUT_OF_LINE _Bool offer_receive(u32 index, u32 n)
{
    struct block_state *s = state();
    FOR_EACH_SIGNALLER(word, HEADER_OFFERS)
        chunk_listen(chunk_find(n), index, word);
    if (!block_goes_on())
        return 0;
    FOR_EACH_SIGNALLER(first, 1)
        borrow_begin();
    FOR_EACH_LOGGER(first, 1)
        offer_plan();
    if (!block_goes_on())
        return 0;
    zero_copy_run(1);
    FOR_EACH_SIGNALLER(first, 1) {
        borrow_end();
        u32 readers = RELAXED_ADD(&device_queue(s->batch.comm, s->batch.op_queue)->readers, 1) + 1;
        if (readers % s->batch.blocks == 0) {
            fence(s->table.layout.one_gpu);
            chunk_release(chunk_find(n));
        }
    }
    return 1;
}

/* --- A batch --- */

/* Shortens the call to its length. Both ends keep the chunks that its capacity gave them. */
OUT_OF_LINE void transfer_measure(void)
{
    struct block_state *s = state();
    BLOCK_BARRIER();
    FOR_EACH_SIGNALLER(first, 1) {
        struct device_call *call = &s->call;
        u64 bytes = RELAXED_LOAD((const u64 *)HOST_ADDRESS(call->header[HEADER_LENGTH]));
        bytes = bytes < call->bytes[0] ? bytes : call->bytes[0];
        call->header[HEADER_COUNT] = call->bytes[0] = call->bytes[1] = bytes;
        call->rounds = bytes ? (u32)((bytes - 1) / call->chunk) + 1 : 1;
        struct call_entry entry = entry_unpack(s->words[batch_entries(&s->batch)], 0);
        NOT_UNROLLED
        for (u32 word = 0; word < CALL_WORDS; word++)
            s->words[entry_word(entry, word)] = ((any_word *)call)[word];
        ((struct tally *)&s->words[batch_entries(&s->batch) - 1])->bytes = bytes;
    }
    BLOCK_BARRIER();
}

/* Takes the block's share of the call's chunks, whose first is the batch's `before`-th. */
INLINE _Bool transfer_run(u32 index, u32 before, u32 rounds)
{
    const struct block_state *s = state();
    u32 width = s->batch.width, k = (s->block + width - before % width) % width;
    if (s->block >= width || k >= rounds)
        return 1;
    call_select(index);
    if (!(current_call()->flags & CALL_LINES))
        return transfer_run_bulk(index, k, before);
    NOT_UNROLLED
    for (; k < rounds; k += width)
        if (!chunk_run_lines(index, k, before + k))
            return 0;
    return 1;
}

INLINE _Bool offer_run(u32 index, u32 before)
{
    if (!batch_receives() && state()->block)
        return 1;
    call_select(index);
    return batch_receives() ? offer_receive(index, before) : offer_send(before);
}

/* Returns how many chunks the batch has. */
OUT_OF_LINE u32 batch_run_transfers(void)
{
    u32 before = 0;
    NOT_UNROLLED
    for (u32 index = 0; index < state()->batch.call_count; index++) {
        _Bool offered = CALL_FIELD(index, offered_chunk) &&
                        (batch_receives() ? offer_await(before) : call_word(index, HEADER_EXTRA));
        u32 rounds = offered ? 1 : CALL_FIELD(index, rounds);
        if (!(offered ? offer_run(index, before) : transfer_run(index, before, rounds)))
            return 0;
        before += rounds;
    }
    return before;
}
