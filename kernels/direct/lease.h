/*
 * Taking offered buffers back after a failure. A block counts itself in its own inbox while it uses
 * its peers' buffers, and then looks whether one has revoked. A block that gives up an offer
 * revokes, and then waits for the counts. So one sees the other, and a kernel that comes later
 * touches nothing. A block never waits while it is counted, and no host thread takes part. So a
 * stopped process holds nobody up.
 */
#pragma once

#include "kernels/direct/state.h"

/* A kernel outlives its process until the driver stops it, and then leaves its count behind. */
#define EXIT_GRACE_NS 2000000000ULL

INLINE struct leases *leases_of(u32 member)
{
    const struct device_table *table = &state()->table;
    return (struct leases *)(table->inboxes[member] + inbox_leases(&table->layout));
}

/* By one thread, after a barrier. */
INLINE void borrow_end(void)
{
    fence(state()->table.layout.one_gpu);
    shared_add(&leases_of(state()->table.rank)->borrowers, ~0U);
}

/* By one thread, before block_goes_on(). If the block then fails, it is not counted. */
INLINE void borrow_begin(void)
{
    struct leases *leases = leases_of(state()->table.rank);
    shared_add(&leases->borrowers, 1);
    fence_in_total_order(state()->table.layout.one_gpu);
    if (SELDOM(RELAXED_LOAD(&leases->revoked))) {
        borrow_end();
        wait_for_release();
    }
}

INLINE void lease_revoke(u32 member)
{
    const struct device_table *table = &state()->table;
    struct leases *leases = leases_of(member);
    RELAXED_STORE(&leases->revoked, 1);
    fence_in_total_order(table->layout.one_gpu);
    for (u64 polls = 0, alive = clock_read(); RELAXED_LOAD(&leases->borrowers); polls++) {
        if (polls % LOOK_OFTEN == 0 && !(RELAXED_LOAD(&table->log->exited) >> member & 1))
            alive = clock_read();
        else if (polls % LOOK_OFTEN == 0 && clock_read() - alive > EXIT_GRACE_NS)
            break;
        BLOCK_PAUSE();
    }
    fence(table->layout.one_gpu);
}

/* For a block that has failed in its current call, after a barrier. */
OUT_OF_LINE void leases_revoke(void)
{
    FOR_EACH_SIGNALLER(member, current_call()->flags & CALL_OFFERS ? state()->table.layout.size : 0)
        lease_revoke(member);
    BLOCK_BARRIER();
}
