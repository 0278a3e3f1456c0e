/*
 * Releases a failed communicator's GPU streams from their sync points. The daemon does so as soon
 * as it can, since it needs no thread of this process for that. The library does the same, in case
 * the daemon is gone. Both wait until the daemon's work on the GPU has ended, because GPU memory
 * cannot be taken away from it, and until this rank has no holds. Any thread may call these,
 * without the communicator's lock.
 */
#pragma once

#include "libclient/comm/comm.h"

/* Keeps the streams waiting after a failure, until release_drop_hold(). */
void release_add_hold(struct coll_comm *comm);
void release_drop_hold(struct coll_comm *comm);

/* Drops the hold of COLL_HOLD_STREAMS, if it has that. */
void release_end_hold(struct coll_comm *comm);

/*
 * Does what is due. Returns false if it should be called again soon. Only if it `may_block` does it
 * call the GPU's driver, for the poison requests that the daemon leaves.
 */
bool release_progress(struct coll_comm *comm, bool may_block);

/* After a failure, tells the kernels which peers they need no longer wait for; see lease.h. */
void release_note_exits(const struct coll_comm *comm);

/* Waits for the release, unless the streams are held. */
void release_await(struct coll_comm *comm);
