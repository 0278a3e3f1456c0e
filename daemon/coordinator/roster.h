/*
 * Which process holds each rank of a communicator. A roster is one block for free(), owned by a
 * name guard or a job, on the control loop.
 */
#pragma once

#include "daemon/coordinator/joiner.h"

struct holder {
    uint64_t daemon;
    uint32_t pid;
};

struct roster {
    uint32_t size;
    struct holder holders[]; /* [rank] */
};

static inline struct holder joiner_holder(const struct joiner *joiner)
{
    return (struct holder){joiner->node_conn->conn.daemon, joiner->pid};
}

/* NULL if memory runs out. */
struct roster *roster_new(const struct joiner *joiners, uint32_t size);

/* As any rank. The search starts at the likely one. */
bool roster_includes(const struct roster *roster, struct holder process, uint32_t likely_rank);
