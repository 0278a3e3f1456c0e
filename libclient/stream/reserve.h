/*
 * Reserves a sync point for a call on a stream. If all are taken, the caller's thread waits for a
 * stream to give one back, and meanwhile drives the communicator's other calls. It has no deadline
 * of its own: the daemon times each call from when its stream arrives. The communicator is locked.
 */
#pragma once

#include "libclient/gpu/capture.h"

coll_status reserve_sync_point(struct coll_comm *comm, uint32_t *sync_point, struct error *err);

/* For a call that is being captured. The graph keeps the sync point, and reuses it. */
coll_status reserve_captured_sync_point(struct call *call, struct capture *capture,
                                        uint32_t *sync_point, struct error *err);
