/*
 * The rank's own part in a call that the daemon sees: copies to and from a staging ring. Two
 * executor back ends are built from these. proxy.c runs the steps from the host, and
 * stream/enqueue.c puts them on a stream.
 */
#pragma once

#include "libclient/call/call.h"

/* Starts the runner on the call's staging plan; with no rounds if it has none. */
coll_status proxy_plan(struct call *call, struct runner *runner, executor_backend *backend,
                       struct error *err);

/* The flag that a signal or a wait of that plan concerns, and the value that it is to reach. */
struct proxy_flag {
    _Atomic uint32_t *word;
    uint32_t value;
};
struct proxy_flag proxy_flag(const struct work *work, struct sync_point *sync_point);

/* Enqueues a copy of that plan. Returns the driver's error. */
int proxy_move(struct call *call, const struct work *work);
