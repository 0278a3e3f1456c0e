/* Calls that need the daemon: what to ask of it, and this rank's part in moving the data. */
#pragma once

#include "libclient/call/call.h"

/*
 * Fills in call->request but for its gate and id: imports what can be shared and stages the rest.
 * A call on a stream has its device set.
 */
coll_status relay_prepare(struct call *call, enum lane lane, struct fault *fault);

coll_status relay_submit(struct call *call, struct fault *fault);

/* Starts the runner on the call's staging plan or its window's; with no rounds if it has neither.
 */
coll_status relay_plan(struct call *call, struct runner *runner, executor_backend *backend,
                       struct fault *fault);

/* The flag that a signal or a wait of that plan concerns, and the value that it is to reach. */
struct relay_flag {
    _Atomic uint32_t *word;
    uint32_t value;
};
struct relay_flag relay_flag(const struct call *call, const struct work *work, struct gate *gate,
                             struct counters *counters);

/* Enqueues a copy or a reduction of that plan. Returns the driver's error. */
int relay_move(struct call *call, const struct work *work);

/* For a call that the host drives, and that has its seat. */
enum progress relay_begin(struct call *call, enum lane lane);
