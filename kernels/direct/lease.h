/*
 * Taking offered buffers back after a failure. A block counts itself in its own inbox while it may
 * read them, and then looks whether a peer has revoked. A block that gives up an offer revokes, and
 * then waits for the counts. So one sees the other, and a kernel that starts later reads nothing.
 * No host thread takes part, so a stopped process holds nobody up.
 */
#pragma once

#include "kernels/direct/state.h"

/* By one thread, before a barrier. From here on, a revocation ends the block's waits. */
INLINE void borrow_begin(void)
{
    struct block_state *s = state();
    struct leases *leases = leases_of(s->table.rank);
    RELAXED_STORE(&s->borrows, 1);
    shared_add(&leases->borrowers, 1);
    fence_in_total_order(s->table.layout.one_gpu);
    if (RELAXED_LOAD(&leases->revoked))
        RELAXED_STORE(&s->failed, 1);
}

/* By one thread, after a barrier. Every load has returned by then, since its value was stored. */
INLINE void borrow_end(void)
{
    RELAXED_STORE(&state()->borrows, 0);
    shared_add(&leases_of(state()->table.rank)->borrowers, ~0U);
}

INLINE void lease_revoke(u32 member)
{
    const struct block_state *s = state();
    struct leases *leases = leases_of(member);
    RELAXED_STORE(&leases->revoked, 1);
    fence_in_total_order(s->table.layout.one_gpu);
    for (u32 polls = 0; RELAXED_LOAD(&leases->borrowers); polls++) {
        if (polls % LOOK_OFTEN == 0 && RELAXED_LOAD(&s->table.log->exited) >> member & 1)
            break;
        BLOCK_PAUSE();
    }
    fence(s->table.layout.one_gpu);
}

/* For a block that has failed, between barriers. */
OUT_OF_LINE void leases_settle(void)
{
    const struct block_state *s = state();
    FOR_EACH_SIGNALLER(first, 1) {
        if (s->borrows)
            borrow_end();
        /* It may have failed by a peer's revocation, which does not release this stream. */
        for (u32 polls = 0; polls % LOOK_OFTEN || !batch_is_released(); polls++)
            BLOCK_PAUSE();
        NOT_UNROLLED
        for (u32 member = 0; s->lends && member < s->table.layout.size; member++)
            lease_revoke(member);
    }
}
