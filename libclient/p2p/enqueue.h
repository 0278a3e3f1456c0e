/*
 * Puts calls on their streams in the gpu-direct lane, as few launches as will hold them. An event
 * after each launch keeps an op queue in order when its next call is on another stream. The
 * application's thread runs these, and only p2p_start() holds the communicator's lock.
 */
#pragma once

#include "libclient/p2p/p2p.h"

/* Gives the call its place in its op queue. */
coll_status p2p_start(struct call *call, struct error *err);

/*
 * All calls on one op queue follow the same calls of other lanes. The streams of one GPU wait for
 * each other, as in NCCL. An error fails the communicators. Reorders the array.
 */
void p2p_enqueue(struct call **calls, size_t count);

/* For a call on a stream in another lane, before it arrives. Returns the driver's error. */
int p2p_yield(struct call *call);

/* Whether the kernels that were launched outside graphs have ended. */
bool p2p_is_idle(struct coll_comm *comm);

/* As sync_points_passed(). */
bool p2p_passed(struct coll_comm *comm, uint64_t until);

void p2p_marks_clear(struct coll_comm *comm);
