/*
 * Scratch for the calls that this rank's threads run across nodes. It is cut from pools, which the
 * daemon has registered with the NICs. A pool is added when a call does not fit, so the memory
 * follows the bytes in flight. The communicator owns the pools, and its lock guards them.
 */
#pragma once

#include "libclient/memory/allocation.h"

struct coll_comm;

struct scratch {
    struct host_pool *pool; /* NULL if it has no memory */
    uint32_t offset, bytes;
};

struct host_pool {
    struct list node;
    struct allocation memory;
    uint8_t index; /* by which commands name it */
    struct gap {
        uint32_t offset, bytes;
    } *gaps; /* ascending; with room for one more than there are pieces */
    uint32_t gap_count, gap_room, pieces;
};

struct scratch_pools {
    struct list list;
    uint64_t bytes, taken;
};

/* Takes empty scratch. */
coll_status scratch_take(struct coll_comm *comm, uint64_t bytes, struct scratch *scratch,
                         struct error *err);

/* Only once neither the network nor a peer can touch it. Takes empty scratch too. */
void scratch_return(struct coll_comm *comm, struct scratch *scratch);

void scratch_pools_clear(struct coll_comm *comm);

static inline char *scratch_base(const struct scratch *scratch)
{
    return scratch->pool->memory.base + scratch->offset;
}
