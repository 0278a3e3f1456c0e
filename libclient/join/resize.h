/*
 * Shrinking and growing. Both are joins, for which the daemons decide who takes part: the survivors
 * of a shrink, or the old ranks and some spares. The caller's thread runs them.
 */
#pragma once

#include "libclient/comm/comm.h"

coll_status shrink_read(const coll_shrink_options *given, coll_shrink_options *options,
                        struct error *err);

static inline uint64_t shrink_timeout_ms(const struct coll_comm *comm,
                                         const coll_shrink_options *options)
{
    return options->timeout_ms ? min_u64(options->timeout_ms, MAX_TIMEOUT_MS)
                               : comm->params.options.join_timeout_ms;
}

/* For a repair, the new communicator has no GPU, and an abort of the old one ends the wait. */
coll_status comm_shrink(struct coll_comm *comm, const coll_shrink_options *options, bool for_repair,
                        struct coll_comm **survivors, struct error *err);
