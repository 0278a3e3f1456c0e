/*
 * What a call that the host drives must do between its communicator's failure and its return: get
 * its buffers back, wait for its own GPU work, and poison its output. None of it blocks, so the
 * caller polls. The communicator is locked.
 */
#pragma once

#include "libclient/call/call.h"

/* Returns whether no other process uses the call's buffers any more. It does not block. */
bool failure_reclaim(struct call *call);

/*
 * Then waits, without blocking, for the call's own GPU work, and poisons its output. Returns
 * whether the call may now complete.
 */
bool failure_settle(struct call *call);
