/*
 * The buffers that ranks show each other in the direct lane. Each says in its envelope where its
 * data is, and finds that of the others once it has read theirs. The communicator is locked.
 */
#pragma once

#include "libclient/call/call.h"
#include "plan/direct.h"

/* Fills in the envelope, but for what envelope_publish() writes. */
coll_status shown_offer(struct call *call, struct envelope *envelope, struct error *err);

/* Points the op queue's host runner at the ranks' buffers, and sets the access and the algorithm.
 */
coll_status shown_bind(struct call *call, struct direct_shape *shape, struct error *err);

static inline struct envelope *envelope_of(const struct call *call, uint32_t peer)
{
    return op_queue_envelope(call->op_queue, peer, call->host.seq);
}

struct shape envelope_shape(const struct call *call, uint32_t peer, enum side side);

/* Of a round, if any rank shows a staging ring. */
uint64_t staged_chunk_bytes(const struct call *call);

/* Whether its outputs bypass the cache. */
bool call_streams(const struct call *call);

static inline bool call_pulls(const struct call *call)
{
    return direct_choose(call->spec.signature.collective, ACCESS_STAGED) == DIRECT_PULL;
}
