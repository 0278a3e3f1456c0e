/*
 * A pipeline posts its receives long before they are sent, and computes meanwhile. So the blocks of
 * a waiting receive *exit early*, from the last down, as soon as the rest could copy its data in a
 * small part of the time that it has waited. The first to see the sender come stops that.
 */
#pragma once

#include "kernels/direct/grant.h"
#include "kernels/direct/log.h"
#include "kernels/direct/transfer.h"

#define FEWEST_RECEIVING_BLOCKS 2
#define SHORTEST_WAIT_NS 100000
#define BLOCK_BYTES_PER_NS 24
#define WAIT_OVER_COPY 32
#define EXITS_STOPPED (1U << 31) /* in a queue's `early_exits` */

/* Beside the counter of the sender's first slot: how many of its calls have started. */
INLINE u64 *sender_mark(u32 sender, u32 receiver)
{
    const struct device_table *table = &state()->table;
    return (u64 *)(table->inboxes[receiver] + inbox_slot(&table->layout, sender, 0)) + 1;
}

/* Small sends leave no mark. */
INLINE _Bool sender_has_come(void)
{
    const struct block_state *s = state();
    struct chunk chunk = chunk_find(0);
    u64 mark = RELAXED_LOAD(sender_mark(batch_peer(), s->table.rank));
    return !line_is_older(line_load(chunk.local + COUNTER_BYTES), tag_of(chunk.lap)) |
           (mark > s->queue.calls);
}

INLINE _Bool block_may_exit(u64 waited)
{
    const struct block_state *s = state();
    return s->block >= FEWEST_RECEIVING_BLOCKS && waited >= SHORTEST_WAIT_NS &&
           waited * s->block * BLOCK_BYTES_PER_NS >= (u64)batch_tally(0).bytes * WAIT_OVER_COPY;
}

/* By one thread of each block that stays. The batch then has only those. */
INLINE void early_exits_stop(void)
{
    struct device_batch *batch = &state()->batch;
    u32 *exits = &device_queue(batch->comm, batch->op_queue)->early_exits;
    batch->blocks -= (u8)__atomic_fetch_or(exits, EXITS_STOPPED, __ATOMIC_RELAXED);
    batch->width = (u8)min32(batch->width, batch->blocks);
}

/* By one thread. Returns false if the block has been counted out. */
INLINE _Bool sender_await(void)
{
    const struct block_state *s = state();
    u32 *exits = &device_queue(s->batch.comm, s->batch.op_queue)->early_exits;
    u32 above = s->batch.blocks - 1 - s->block;
    for (u32 polls = 0; !sender_has_come() && wait_goes_on(&polls, LOOK_OFTEN);) {
        u32 expected = above;
        if (polls >= EAGER_POLLS && block_may_exit(clock_read() - s->started) &&
            __atomic_compare_exchange_n(exits, &expected, above + 1, 0, __ATOMIC_RELAXED,
                                        __ATOMIC_RELAXED))
            return 0;
    }
    return 1;
}

/* For a batch of sends or receives within the node. False if the block is to exit. */
OUT_OF_LINE _Bool transfers_begin(void)
{
    struct block_state *s = state();
    if (!batch_receives()) {
        FOR_EACH_SIGNALLER(first, s->block == 0)
            RELAXED_STORE(sender_mark(s->table.rank, batch_peer()),
                          s->queue.calls + s->batch.call_count);
        return 1;
    }
    if (s->batch.blocks <= FEWEST_RECEIVING_BLOCKS || s->batch.flags & BATCH_CONTINUES ||
        !s->batch.call_count)
        return 1;
    BLOCK_BARRIER(); /* All have read the number of blocks. */
    FOR_EACH_SIGNALLER(first, 1) {
        if (sender_await()) {
            early_exits_stop();
        } else {
            s->batch.blocks = 0;
            grant_return(1);
        }
    }
    BLOCK_BARRIER();
    return s->batch.blocks;
}
