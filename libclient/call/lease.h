/*
 * A call leases host memory from coll_mem_alloc() to the daemon or to other ranks, which use it in
 * place. If the call fails, they confirm that they have let go, or else the memory is revoked
 * (progress/failure.c). Only calls that the host drives lease, since no stream could revoke. The
 * communicator is locked.
 */
#pragma once

#include "libclient/call/call.h"

/* Returns false if the buffer must be staged instead. */
bool lease_open(struct call *call, enum side side);

/* The same for an input that others only read, through the anchor (direct/single_copy.h). */
bool lease_open_private(struct call *call);

/* Once nobody uses the buffers any more. */
void lease_close(struct call *call);

/*
 * The output may share a page with a buffer that another call has revoked. Then the borrowers no
 * longer see this rank's page, so this fails the communicator and returns false.
 */
bool lease_check(struct call *call);
