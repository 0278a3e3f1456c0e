/* Calls that are ordered on a GPU stream. One that cannot be enqueued fails its communicator. */
#pragma once

#include "libclient/call/call.h"

/* Finds the stream's GPU. A failure is only a refusal. */
coll_status stream_check(struct call *call, struct error *err);

/*
 * Gives the call its place in its op queue, and tells the daemon. Returns what to enqueue in its
 * stead. The communicator is locked.
 */
struct call *stream_start(struct call *call);

/*
 * Enqueues started calls, which run together, and frees them. The driver may block here until the
 * stream moves, and that may take the progress thread, so no communicator is locked. Reorders the
 * array.
 */
coll_status stream_enqueue(struct call **calls, size_t count, struct error *err);
