/* Calls that need the daemon: what to ask of it, and this rank's part in moving the data. */
#pragma once

#include "libclient/call/call.h"

/*
 * Fills in call->request but for its sync point and id: imports what can be shared and stages the
 * rest. A call on a stream has its device set.
 */
coll_status proxy_prepare(struct call *call, enum lane lane, struct error *err);

coll_status proxy_submit(struct call *call, struct error *err);

/* Starts the runner on the call's staging plan or its p2p buffer's; with no rounds if it has
 * neither.
 */
coll_status proxy_plan(struct call *call, struct runner *runner, executor_backend *backend,
                       struct error *err);

/* The flag that a signal or a wait of that plan concerns, and the value that it is to reach. */
struct proxy_flag {
    _Atomic uint32_t *word;
    uint32_t value;
};
struct proxy_flag proxy_flag(const struct call *call, const struct work *work,
                             struct sync_point *sync_point, struct counters *counters);

/* Enqueues a copy or a reduction of that plan. Returns the driver's error. */
int proxy_move(struct call *call, const struct work *work);

/* For a call that the host drives, and that has its queue head. */
enum call_progress proxy_begin(struct call *call, enum lane lane);
