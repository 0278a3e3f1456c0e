/*
 * The gpu-direct lane: one kernel runs a rank's calls, and exchanges data with its peers' kernels
 * through their inboxes (kernels/direct/layout.h). The daemon only watches. The communicator owns
 * this struct, and the first part is constant after the join.
 */
#pragma once

#include "libclient/call/call.h"
#include "libclient/comm/pool.h"
#include "libclient/p2p/berths.h"

/* See exports.h. */
struct gpu_export {
    char *base; /* NULL if the entry is free */
    uint64_t buffer_id;
    size_t virtual_bytes; /* 0 for other memory */
    uint64_t region;      /* of its deposit */
    uint32_t registrations;
    bool deregistered; /* at least once; if calls were under way, a sweep ends it later */
    bool captured;     /* so a graph may offer it until it is freed */
};

/* See network.h. Collectives, sends and receives each have a pool of large berths and one of small.
 */
enum { POOL_COUNTERS = 0, POOL_COLLECTIVES = 1, POOL_TRANSFERS = 3, POOL_KINDS = 7 };

struct kernel_pool {
    struct allocation memory;
    struct device_pool device; /* that memory, once it is pinned */
    struct gpu_pool on_gpu;
};

struct p2p {
    struct inbox_layout layout;
    uint64_t most_bytes;      /* larger collectives are faster in the daemon's one kernel */
    uint32_t transfer_blocks; /* that a launch's sends and receives share */
    bool pinned;              /* the inboxes are in host memory */
    bool uses_exports;        /* kernels may read and write those of the peers */
    struct device_table table;

    /* What inbox.c must give back. */
    struct gpu_inbox *shared[KERNEL_MAX_RANKS]; /* of the members in this process */
    void *opened[KERNEL_MAX_RANKS];             /* of the others, through IPC */
    struct allocation host_inbox;
    struct mapping *mappings[KERNEL_MAX_RANKS];
    void *registered[KERNEL_MAX_RANKS];
    uint32_t registered_count;

    struct gpu_export exports[KERNEL_EXPORTS];
    uint64_t export_after; /* since one has failed */
    struct importer {
        pthread_t thread;
        bool running;
        _Atomic bool stopping;
    } importer;

    struct kernel_pool pools[POOL_KINDS];
    bool gpu_pools_refused;
    struct kept_plan *kept_plans;
    size_t script_bytes;
    u64 net_queue; /* for the GPU, once it is pinned */

    struct list marks;           /* of struct launch_mark */
    struct bookings bookings[2]; /* for sends, and for receives */

    /* All that staging.c ever allocated, since a graph may use any. */
    _Atomic(struct staging_area *) staging;
    struct staging_area *kept; /* the one that staging_keep() fills */
};

/* Whether the call's peers may run it in this lane. Depends only on what they must agree on. */
static inline bool p2p_suits(const struct call *call)
{
    const struct p2p *p2p = call->comm->p2p;
    const struct signature *signature = &call->spec.signature;
    if (!p2p || !op_queue_has_kernels(call->comm, call->op_queue))
        return false;
    if (signature->collective == COLLECTIVE_TRANSFER)
        return true;
    if (signature_traits(signature)->counts == COUNTS_PRIVATE)
        return p2p->most_bytes == UINT64_MAX;
    uint64_t blocks = signature_most_blocks(signature, call->op_queue->size);
    return blocks * signature->count * dtype_size(signature->dtype) <= p2p->most_bytes;
}

/* Copies to or from the GPU, on the library's own stream, and waits for that. */
static inline bool p2p_copy(const struct coll_comm *comm, void *to, const void *from, size_t bytes)
{
    DEVICE_GUARD(guard, comm->device);
    return !guard.error && !guard.driver->stream_copy(comm->device->stream, to, from, bytes) &&
           !guard.driver->stream_synchronize(comm->device->stream);
}

static inline const struct kernel_progress *p2p_progress(const struct call *call)
{
    return log_progress(shm_kernel_log(&call->comm->shm, call->comm->member),
                        call->op_queue->number);
}
