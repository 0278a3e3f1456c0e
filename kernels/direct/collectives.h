/* A block's way through a batch of collectives: on one channel, or if it is narrow on several. */
#pragma once

#include "kernels/direct/bulk.h"
#include "kernels/direct/network.h"
#include "kernels/direct/small.h"

OUT_OF_LINE _Bool call_run_small(u32 index, u32 half)
{
    struct channel channel = channel_of(index, half);
    small_exchange(channel);
    return small_finish(channel);
}

/* Runs the block's channel of the current call. */
INLINE _Bool channel_run(u32 index, u32 half)
{
    const struct device_call *call = current_call();
    if (!(call->flags & CALL_LINES            ? call_run_small(index, half)
          : call->algorithm == ALGORITHM_PLAN ? channel_run_plan(index, half)
                                              : channel_run_bulk(index, half)))
        return 0;
    if (SELDOM(channel_needs_cleaning(channel_of(index, half))))
        channel_clean(index, half);
    return 1;
}

OUT_OF_LINE void batch_run_collectives(void)
{
    const struct block_state *s = state();
    u32 half = channel_half(&s->table, channel_of(0, 0).number);
    NOT_UNROLLED
    for (u32 index = 0; index < s->batch.call_count; index++) {
        u32 place = channel_of(index, half).place;
        if (place >= s->batch.width)
            index += place - s->batch.width; /* The next calls start too far before this channel. */
        if (place >= s->batch.width || place >= CALL_FIELD(index, channels))
            continue;
        call_select(index);
        if (!channel_run(index, half))
            return;
        half ^= 1;
    }
    channel_end(channel_of(0, 0).number, half);
}

/* The block then stands for that one of the launch. */
INLINE void block_become(u32 block)
{
    BLOCK_BARRIER();
    FOR_EACH_SIGNALLER(first, 1)
        state()->block = block;
    BLOCK_BARRIER();
}

/* A call has a turn for each of its channels, and across nodes for each further round. */
OUT_OF_LINE _Bool call_run_turn(u32 index, u32 turn)
{
    struct block_state *s = state();
    block_become(index + turn % current_call()->channels);
    if (turn >= current_call()->channels)
        return channel_run_round(index, turn);
    u32 number = channel_of(0, 0).number, half = channel_half(&s->table, number);
    if (!channel_run(index, half))
        return 0;
    channel_end(number, half ^ 1);
    BLOCK_BARRIER();
    FOR_EACH_LOGGER(first, 1)
        s->table.halves[number / 64] ^= (u64)1 << number % 64;
    return 1;
}

/* Each block takes its turns in order. So the earliest of all can always run, on every rank. */
OUT_OF_LINE void batch_run_narrow_collectives(void)
{
    const struct block_state *s = state();
    const struct device_call *call = current_call();
    u32 block = s->block, blocks = s->batch.blocks;
    _Bool goes_on = 1;
    NOT_UNROLLED
    for (u32 index = 0; goes_on && index < s->batch.call_count; index++) {
        call_select(index);
        u32 first = (block - index) & (blocks - 1);
        NOT_UNROLLED
        for (u32 turn = first; goes_on && (turn < call->channels ||
                                           (turn > first && call->algorithm == ALGORITHM_PLAN &&
                                            turn < collective_rounds()));
             turn += blocks)
            goes_on = call_run_turn(index, turn);
    }
    block_become(block);
}
