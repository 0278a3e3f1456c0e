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

/* Zeroed memory on the rank's GPU that the daemon owns, and that NICs read and write. */
struct gpu_pool {
    void *base;
    uint8_t index;
    uint8_t handle[GPU_HANDLE_BYTES]; /* by which local peers can import it too */
};

/*
 * If this fails with any status but COLL_ERR_DAEMON, the error says why and host pools will do.
 * The ranks need not agree. pool_close_gpu() must come before the rank leaves, and may wait for
 * the GPU's streams. It takes a zeroed pool.
 */
coll_status pool_add_gpu(struct coll_comm *comm, size_t bytes, struct gpu_pool *pool,
                         struct error *err);
void pool_close_gpu(struct coll_comm *comm, struct gpu_pool *pool);
