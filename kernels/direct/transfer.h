/*
 * Sends and receives in the gpu-direct lane. A pair's chunks are numbered from its first message
 * on, and go round the slots of the receiver's ring. Each has a header, which says that it has
 * come. Blocks take the chunks in turn, and the two sides need not have the same number of blocks.
 * A send is done once its last chunk is in the ring.
 */
#pragma once

#include "kernels/direct/lines.h"
#include "kernels/direct/move.h"

struct chunk {
    const struct device_call *call;
    u32 peer;
    u64 at;
    u64 lap;      /* of the ring, from 0 */
    char *local;  /* the slot in this rank's inbox */
    char *remote; /* and in the peer's */
};

/* It is the batch's n-th, and the call's k-th. */
INLINE struct chunk chunk_find(u32 index, u32 n, u32 k)
{
    const struct block_state *s = state();
    const struct inbox_layout *layout = &s->table.layout;
    const struct device_call *call = batch_call(index);
    u32 rank = s->table.rank, peer = (s->batch.op_queue - 1U) / 2;
    u64 number = s->queue.chunks + n;
    u32 slot = (u32)number & (layout->slots - 1);
    return (struct chunk){
        call,
        peer,
        (u64)k * call->chunk,
        number >> __builtin_ctz(layout->slots),
        s->table.inboxes[rank] + inbox_slot(layout, rank_distance(layout, rank, peer), slot),
        s->table.inboxes[peer] + inbox_slot(layout, rank_distance(layout, peer, rank), slot)};
}

/* Tags start just below a cleaning, so that every job goes through one. */
INLINE u32 lap_tag(u64 lap)
{
    return (u32)lap + TAG_CLEANING - 2;
}

INLINE u32 call_chunks(const struct device_call *call)
{
    u64 bytes = call->bytes[0];
    return bytes <= call->chunk ? 1 : (u32)((bytes + call->chunk - 1) / call->chunk);
}

/* Moves the block's first copy. After a failure it does nothing, and then signals nothing. */
INLINE void chunk_move(u32 index, u32 tag, _Bool receives)
{
    _Bool lines = batch_call(index)->flags & CALL_LINES;
    if (block_goes_on() && !lines)
        block_copy(1, state()->copies[0].bytes);
    else if (lines && receives)
        lines_receive(0, 1, tag);
    else if (lines && !block_has_failed())
        lines_send(0, 1, tag);
    BLOCK_BARRIER();
}

OUT_OF_LINE void chunk_send(u32 index, u32 n, u32 k)
{
    const struct inbox_layout *layout = &state()->table.layout;
    struct chunk chunk = chunk_find(index, n, k);
    char *header = chunk.remote + 128;
    u32 tag = lap_tag(chunk.lap);
    _Bool lines = chunk.call->flags & CALL_LINES;
    FOR_EACH_LAST_THREAD(last, 1) {
        state()->copies[0] = (struct copy){
            chunk.call->input + chunk.at,
            lines ? header + HEADER_BYTES : chunk.remote + slot_bulk(layout),
            bytes_within(chunk.call->bytes[0], chunk.at, chunk.call->chunk), .to_inbox = 1};
        wait_for_counter(chunk.local, chunk.lap);
    }
    chunk_move(index, tag, 0);
    FOR_EACH_THREAD(word, block_has_failed() ? 0 : HEADER_LINES) {
        if (!lines)
            fence(layout->one_gpu);
        header_send(batch_call(index), header, word, tag, batch_call(index)->signature[0], 0);
    }
}

OUT_OF_LINE void chunk_receive(u32 index, u32 n, u32 k)
{
    const struct inbox_layout *layout = &state()->table.layout;
    struct chunk chunk = chunk_find(index, n, k);
    char *header = chunk.local + 128;
    u32 tag = lap_tag(chunk.lap);
    _Bool lines = chunk.call->flags & CALL_LINES;
    FOR_EACH_LAST_THREAD(last, 1)
        state()->copies[0] = (struct copy){
            lines ? header + HEADER_BYTES : chunk.local + slot_bulk(layout),
            chunk.call->output + chunk.at,
            bytes_within(chunk.call->bytes[0], chunk.at, chunk.call->chunk), .to_inbox = 0};
    FOR_EACH_THREAD(word, HEADER_LINES) {
        header_check(index, chunk.peer, header, word, tag, chunk.call->signature[0]);
        if (!lines)
            load_acquire((const u64 *)(header + (u64)word * LINE_BYTES), layout->one_gpu);
    }
    chunk_move(index, tag, 1);
    if (tag % TAG_CLEANING == 0) {
        lines_clean(header, HEADER_BYTES + 2 * layout->slot_line_data, tag);
        BLOCK_BARRIER();
    }
    /* Every load from the slot has returned, since its value has been stored. */
    if (THREAD_INDEX == 0 && !block_has_failed())
        RELAXED_STORE((u64 *)chunk.remote, chunk.lap + 1);
}

/* Returns how many chunks the batch has. */
OUT_OF_LINE u32 batch_run_transfers(void)
{
    struct block_state *s = state();
    u32 done = 0, next = s->block;
    NOT_UNROLLED
    for (u32 index = 0; index < s->batch.call_count; index++) {
        u32 chunks = call_chunks(batch_call(index));
        NOT_UNROLLED
        for (; next < done + chunks; next += s->batch.blocks) {
            if ((s->batch.op_queue - 1U) % 2)
                chunk_receive(index, next, next - done);
            else
                chunk_send(index, next, next - done);
            if (THREAD_INDEX == 0 && next == s->block)
                s->met = clock_read();
            if (block_has_failed())
                return 0;
            BLOCK_BARRIER();
        }
        done += chunks;
    }
    return done;
}
