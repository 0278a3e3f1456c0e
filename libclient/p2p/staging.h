/*
 * A kernel reaches only its own GPU's memory, and pinned host memory. Any other buffer of a call is
 * copied whole to a staging area, before or after the kernel. The CPU copies host memory, in a host
 * function if the call is on a stream: the driver's copies could block the caller, or wait in one
 * queue with those that a peer's call needs.
 *
 * An op queue has areas for calls on streams and for calls that the host drives, and its order
 * keeps their users apart. The call's GPU is current, and functions that return an int return the
 * driver's error.
 */
#pragma once

#include "libclient/p2p/p2p.h"

/* Finds out whether the call is staged. Until it gets room, its kernel is to use its buffers. */
void staging_decide(struct call *call);

static inline bool calls_are_staged(struct call *const *calls, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (calls[i]->kernel.is_staged)
            return true;
    return false;
}

/* Makes room for those of the calls that are on the first one's op queue, and hands it out anew. */
int staging_reserve(struct call *const *calls, size_t count);

/* GPU memory for the work list of a launch that has this call. */
int staging_reserve_list(const struct call *call, size_t bytes, u64 **room);

/* Zeroed, pinned memory that lasts until the leave. The communicator is locked. */
int staging_keep(const struct call *call, size_t bytes, void **host, void **mapped);

/* Gives the call its room, and enqueues the copies that precede the kernel. */
int staging_copy_in(struct call *call, void *stream);
/* For a call that the host drives, the kernel has ended. */
int staging_copy_out(struct call *call, void *stream);

void staging_clear(struct coll_comm *comm);
