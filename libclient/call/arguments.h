/*
 * An operation's arguments as the caller wrote them, and the check that turns them into a call
 * spec. The communicator is locked.
 */
#pragma once

#include "libclient/call/call.h"

struct block_counts {
    const size_t *counts, *offsets;
};

/* It is kept small: compilers clear a larger struct with an instruction that is slow to start. */
struct arguments {
    enum collective collective;
    bool receives;
    const void *buffers[SIDE_COUNT];
    size_t count; /* of every block; in a variable-count form, of the buffer that has only one */
    const struct block_counts *blocks; /* of each buffer that has a block per rank, in that form */
    coll_dtype dtype;
    coll_op op;
    int root; /* or the peer */
    const coll_call *options;
    const uint64_t *length; /* see transfer_measured() */
};

/* Unchecked, and without the count or a pair's refusals. */
static inline struct signature arguments_signature(const struct arguments *arguments,
                                                   const struct coll_comm *comm)
{
    bool pair = arguments->collective == COLLECTIVE_TRANSFER;
    return (struct signature){.refused = pair ? 0 : comm->calls.refused,
                              .root = pair ? 0 : (uint32_t)arguments->root,
                              .collective = (uint8_t)arguments->collective,
                              .dtype = (uint8_t)min_u64((unsigned)arguments->dtype, UINT8_MAX),
                              .op = (uint8_t)min_u64((unsigned)arguments->op, UINT8_MAX)};
}

/*
 * Sets the call's op queue and spec, and where the caller wants a request, if at all. `known` is
 * NULL, or spares questions to the driver: it keeps the allocations of earlier calls, which must
 * still be alive.
 */
coll_status arguments_read(const struct arguments *arguments, struct call *call,
                           struct gpu_pointer known[SIDE_COUNT], coll_request ***request,
                           struct error *err);
