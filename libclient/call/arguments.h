/*
 * An operation's arguments as the caller wrote them, and the check that turns them into a call
 * spec. The communicator is locked.
 */
#pragma once

#include "libclient/call/call.h"

struct arguments {
    enum collective collective;
    const void *buffers[SIDE_COUNT];
    size_t count; /* of every block; in a variable-count form, of the buffer that has only one */
    const size_t *counts, *offsets;           /* of the buffer with a block per rank */
    const size_t *recv_counts, *recv_offsets; /* of alltoallv's second */
    coll_dtype dtype;
    coll_op op;
    int root; /* or the peer */
    bool receives;
    const coll_call *options;
    const uint64_t *length; /* see transfer_measured() */
};

/* Unchecked, and without the count. */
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

/* Sets the call's op queue and spec, and where the caller wants a request, if at all. */
coll_status arguments_read(const struct arguments *arguments, struct call *call,
                           coll_request ***request, struct error *err);
