/*
 * The direct lane's small calls, whose inputs travel in the envelopes, and the fast path that runs
 * blocking ones from start to end without queueing them, which would take longer than all the rest.
 * This path sets the latency of a small host call. The caller's thread runs it. It needs no lock,
 * since no other thread uses the op queues of a communicator that has no GPU work and no queued
 * call.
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

/* For a call in the direct lane whose ranks are all on this node. */
static inline bool call_is_buffered(const struct call *call)
{
    return op_queue_buffers(call->comm, call->op_queue) && !call->spec.unbuffered &&
           call_is_eager(call);
}

/*
 * For a halted communicator, which is locked: whether the next receive from that rank may still
 * start. It may if its message is buffered, and the rank has not been told that a peer is lost. To
 * the program the loss then comes after the receive, and the error stays sticky.
 */
bool eager_outlasts_failure(struct coll_comm *comm, uint32_t sender);

/* Makes the call's output from the peers' inputs, in their envelopes or else their bounce buffers.
 */
void eager_deliver(const struct call *call, bool bounced);

/* A call on the fast path, which needs no struct call. */
struct attempt {
    struct op_queue *op_queue;
    struct signature signature;
    const char *input;
    char *output;
    uint64_t spans[SIDE_COUNT];
    struct started_call started;
    bool buffered, surely_on_host;
};

/* Whether the arguments are valid, and nothing about them is unusual. */
bool attempt_prepare(struct attempt *attempt, struct coll_comm *comm,
                     const struct arguments *arguments);

/* Whether two attempts may run side by side. */
bool attempts_are_apart(const struct attempt *a, const struct attempt *b);

/*
 * Succeeds if the communicator has nothing else to do, and the other ranks come soon. Otherwise the
 * caller takes the general path, which resumes the calls that have started and finds any error.
 */
bool attempts_run(struct coll_comm *comm, struct attempt *attempts, size_t count);

/* For the general path. */
struct arguments attempt_arguments(const struct attempt *attempt);
