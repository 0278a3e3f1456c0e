/*
 * Maps what the peers export, and unmaps it again: virtual memory at once, and other memory when
 * the process is quiet (quiet.h). A thread of its own does this. A communicator has one only once a
 * rank has exported something.
 */
#pragma once

#include "libclient/p2p/p2p.h"

/* Tells a member that there is something for its thread to do. */
void imports_ring(const struct coll_comm *comm, uint32_t member);

/* Starts the thread if it is needed. The communicator is locked. */
void imports_follow(struct coll_comm *comm);

/*
 * Waits until this rank has acted on all that the members have exported. A kernel that waits for a
 * peer holds up the thread, so none may start while that peer still waits for the thread.
 */
void imports_await(struct coll_comm *comm);

/* Ends the thread, which unmaps all. The rank's own kernels have ended. */
void imports_clear(struct coll_comm *comm);
