/*
 * Gives back a rank's inbox while its communicator is idle, and makes it anew. Its contents wait in
 * host memory and the device comm stays, so counters, buffered sends and captured graphs go on. The
 * thread that suspends or resumes runs these, and all members finish each step before any goes on.
 */
#pragma once

#include "libclient/p2p/p2p.h"

/* 0 if the communicator has no inbox in GPU memory. The rest are only for one that has. */
size_t inbox_gpu_bytes(const struct coll_comm *comm);

/* Those that return a bool say if they succeeded. This one sets comm->saved_inbox. */
bool inbox_save(struct coll_comm *comm);

/* Also undoes the two steps below. It waits for the GPU's streams. */
void inboxes_release(struct coll_comm *comm);

bool inbox_recreate(struct coll_comm *comm);
/* Follows every inbox_recreate(), but does little unless `all_exist`. */
bool inboxes_restore(struct coll_comm *comm, bool all_exist);
