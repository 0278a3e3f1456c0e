/*
 * Asks the daemon for the pools in which this rank's chunks lie on their way between nodes (see
 * proto/net_queue.h). They last until the communicator ends. Any thread may call these.
 */
#pragma once

#include "libclient/comm/comm.h"
#include "libclient/memory/allocation.h"

/* Makes a pool of host memory from allocation_create(). The caller keeps the allocation. */
coll_status pool_add(struct coll_comm *comm, const struct allocation *allocation, uint8_t *index,
                     struct error *err);
