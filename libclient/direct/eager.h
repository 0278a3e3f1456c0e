/*
 * The direct lane's small calls, whose inputs travel in the envelopes, and the fast path that makes
 * such a call without a struct call. This path sets the latency of a small host collective. The
 * caller's thread runs it, with the communicator locked.
 */
#pragma once

#include "libclient/call/arguments.h"

/* Every rank reduces all eager inputs whole, which pays only while that is little. */
#define EAGER_REDUCTION_BYTES (16 * KIB)

static inline bool eager_suits(const struct coll_comm *comm, const struct signature *signature,
                               uint32_t size)
{
    const struct collective_traits *traits = signature_traits(signature);
    uint64_t block = signature->count * dtype_size(signature->dtype);
    return traits->counts == COUNTS_UNIFORM &&
           block * (traits->per_rank[SIDE_INPUT] ? size : 1) <= EAGER_BYTES &&
           !(traits->reduces &&
             (block * size > EAGER_REDUCTION_BYTES ||
              comm_reaches_switch_point(comm, SWITCH_LARGE_POST, signature, size)));
}

/* Points the op queue's host runner at the inputs in the ranks' envelopes. */
void eager_bind(struct op_queue *op_queue, uint64_t seq, uint64_t count);

/* A call that has published its envelope on the fast path, but has not finished there. */
struct started_call {
    uint64_t seq; /* 0 if it has not even begun */
    struct call_record *record;
    uint64_t waited_since;
};

/*
 * Makes a plain blocking collective from start to end, if nothing about it is unusual and the other
 * ranks come soon. Queueing it would take longer than all the rest. Returns whether it succeeded;
 * if not, the caller takes the general path, which resumes *started and finds any error.
 */
bool eager_try(struct coll_comm *comm, const struct arguments *arguments,
               struct started_call *started);
