/* Calls that are ordered on a GPU stream. One that cannot be enqueued fails its communicator. */
#pragma once

#include "libclient/call/call.h"

/*
 * Enqueues started calls, which run together, and frees them. The driver may block here until the
 * stream moves, and that may take the progress thread, so no communicator is locked. Reorders the
 * array.
 */
coll_status stream_enqueue(struct call **calls, size_t count, struct error *err);
