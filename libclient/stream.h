/* Calls that are ordered on a GPU stream. */
#pragma once

#include "libclient/call.h"

/* Gives the call its place in its track, as call_start() does for the others. */
void stream_reserve(struct call *call);

/*
 * Enqueues the calls, which start together, and then frees them. Their communicators are locked. A
 * call that cannot be enqueued fails its communicator. The array is reordered.
 */
coll_status stream_enqueue(struct call **calls, size_t count, struct fault *fault);
