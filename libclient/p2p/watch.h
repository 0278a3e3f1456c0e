/*
 * Times the calls that kernels run, from the kernel log, since no thread waits for those. The
 * daemon is asked to look at one that takes a while, and finds out if a peer has left or differs.
 * The progress thread calls this at intervals, and so does a thread that waits with the lock held.
 */
#pragma once

#include "libclient/p2p/p2p.h"

#define P2P_WATCH_INTERVAL (50 * MILLISECOND)

void p2p_begin_watching(struct coll_comm *comm);

/* For a call that a kernel will run. The communicator is locked. */
void p2p_watch_call(const struct call *call);

/* The communicator is locked. Returns whether a kernel is under way. */
bool p2p_watch(struct coll_comm *comm);
