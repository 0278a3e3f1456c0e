/*
 * Other members' host memory, mapped when a call in the direct lane first names it. The
 * communicator owns the mappings, and its lock guards them. It keeps a limited number that no op
 * queue holds any more.
 */
#pragma once

#include "libclient/comm/comm.h"
#include "libclient/memory/allocation.h"

struct mapping {
    struct list node; /* the most recently used is last */
    struct allocation memory;
    uint32_t holders;
};

coll_status mapping_replace(struct coll_comm *comm, uint32_t member, uint64_t region,
                            struct mapping **held, struct error *err);

/* Makes *held, which may be NULL, a mapping of the region. After COLL_ERR_TIMEOUT, try again. */
static inline coll_status mapping_hold(struct coll_comm *comm, uint32_t member, uint64_t region,
                                       struct mapping **held, struct error *err)
{
    if (*held && (*held)->memory.region == region)
        return COLL_OK;
    return mapping_replace(comm, member, region, held, err);
}

/* Takes NULL. */
void mapping_let_go(struct coll_comm *comm, struct mapping *held);

/* The same for a caller that may block. It waits for an owner that has yet to reattach. */
coll_status mapping_await(struct coll_comm *comm, uint32_t member, uint64_t region,
                          struct mapping **held, struct error *err);

void mappings_clear(struct coll_comm *comm);
