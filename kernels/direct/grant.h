/*
 * Blocks wait for other ranks' blocks, so on a shared GPU they must not keep those off it. Each
 * client therefore has *room* for so many. A batch's first block asks for a *grant*, and gets a
 * part of the room that is left. Blocks beyond the grant exit at once, and the batch is then
 * *narrow*: the others do their work too. It never waits for room, so calls may come in any order.
 *
 * This is settled on the GPU, since the host does not see which graphs run together.
 */
#pragma once

#include "kernels/direct/state.h"

/* In each half of a queue's `grant`: the blocks granted, and a count of those that have exited. */
#define GRANT_EXIT 0x100U
#define GRANT_HALF 0xffffU

MODULE_VARIABLE u32 granted_blocks; /* of all the client's kernels on this GPU */

INLINE u32 *grant_word(const struct device_batch *batch)
{
    return &device_queue(batch->comm, batch->op_queue)->grant;
}

/* A kernel on a stream may be waiting for one that the host has launched on the same op queue. */
INLINE u32 grant_shift(const struct device_batch *batch)
{
    return batch->flags & BATCH_OF_HOST ? 16 : 0;
}

INLINE u32 grant_read(const struct device_batch *batch)
{
    return RELAXED_LOAD(grant_word(batch)) >> grant_shift(batch) & GRANT_HALF;
}

INLINE u32 grant_make(const struct device_batch *batch, u32 room)
{
    u32 grant = grant_size(batch->blocks, RELAXED_ADD(&granted_blocks, batch->blocks), room);
    if (SELDOM(grant < batch->blocks))
        RELAXED_ADD(&granted_blocks, grant - batch->blocks);
    GLOBAL_ADD(grant_word(batch), grant << grant_shift(batch));
    return grant;
}

/* By one thread of each block, before a barrier. */
INLINE void grant_obtain(const struct device_batch *batch, u32 block, u32 room)
{
    u32 grant = 0;
    if (SELDOM(batch->blocks > 1) && grant_is_needed(batch->blocks, room)) {
        grant = block ? 0 : grant_make(batch, room);
        while (!grant) {
            grant = grant_read(batch) % GRANT_EXIT;
            SIBLING_PAUSE();
        }
    }
    state()->grant = grant;
}

INLINE _Bool batch_is_narrow(void)
{
    const struct block_state *s = state();
    return s->grant - 1 < s->batch.blocks - 1U;
}

/*
 * Returns false if the block is to exit. It may have sent lines already (quick.h), so the others
 * wait until all such blocks are gone.
 */
OUT_OF_LINE _Bool batch_narrow(void)
{
    struct block_state *s = state();
    struct device_batch *batch = &s->batch;
    _Bool stays = s->block < s->grant;
    BLOCK_BARRIER();
    FOR_EACH_SIGNALLER(first, !stays) {
        fence(0);
        GLOBAL_ADD(grant_word(batch), GRANT_EXIT << grant_shift(batch));
    }
    FOR_EACH_SIGNALLER(first, stays) {
        while (grant_read(batch) / GRANT_EXIT != batch->blocks - s->grant)
            BLOCK_PAUSE();
        fence(0);
        batch->blocks = (u8)s->grant;
        batch->width = (u8)(batch->op_queue ? min32(batch->width, s->grant) : 0);
    }
    BLOCK_BARRIER();
    return stays;
}

/* By one thread. */
INLINE void grant_return(u32 blocks)
{
    if (SELDOM(state()->grant))
        RELAXED_ADD(&granted_blocks, -blocks);
}

/* By one thread of the batch's last block to finish. */
INLINE void grant_end(const struct device_batch *batch)
{
    if (!SELDOM(state()->grant && !(batch->flags & BATCH_CONTINUES)))
        return;
    __atomic_fetch_and(IN_GLOBAL_MEMORY(grant_word(batch)), ~(GRANT_HALF << grant_shift(batch)),
                       __ATOMIC_RELAXED);
    grant_return(batch->blocks);
}
