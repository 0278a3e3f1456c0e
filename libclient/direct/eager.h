/*
 * The direct lane's small calls, whose inputs travel in the envelopes, and the fast path that runs
 * blocking ones from start to end without queueing them, which would take longer than all the rest.
 * This path sets the latency of a small host call. The caller's thread runs it, with the
 * communicator locked.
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

static inline bool call_is_eager(const struct call *call)
{
    return eager_suits(call->comm, &call->spec.signature, call->op_queue->size);
}

/* Makes the call's output from the peers' inputs, in their envelopes or else their bounce buffers.
 */
void eager_deliver(const struct call *call, bool bounced);

/*
 * These two succeed if nothing is unusual and the other ranks come soon. Otherwise the caller takes
 * the general path, which resumes the calls that have started and finds any error.
 */

/* A call that is in no group, and needs no struct call. */
bool eager_try(struct coll_comm *comm, const struct arguments *arguments,
               struct started_call *started);

/* All of a group's calls, on one communicator. Sets each one's host.early. */
bool eager_try_group(struct coll_comm *comm, struct list *calls);
