/* Which of this member's gates are in use. */
#pragma once

#include "libclient/call/op_queue.h"

#define NO_GATE UINT32_MAX

/* Sets *gate to NO_GATE if all are taken for now. */
coll_status gate_take(struct coll_comm *comm, uint32_t *gate, struct fault *fault);

/*
 * Waits for a stream to give one back if need be. Like gates_await_streams() it has no deadline of
 * its own: the daemon times each call from when its stream arrives.
 */
coll_status gate_await(struct coll_comm *comm, uint32_t *gate, struct fault *fault);

void gate_return(struct coll_comm *comm, uint32_t gate);

/* The gate returns by itself, once the call with this ticket is done and its stream has passed. */
void gate_lend(struct coll_comm *comm, uint32_t gate, const struct track *track, uint64_t ticket);

/* Sets comm->mapped_gates, pinning them on first use. */
coll_status gates_map(struct coll_comm *comm, struct device *device, struct fault *fault);

/* Whether a stream has reached a gate that the daemon has yet to open. */
bool gates_hold_a_stream(const struct coll_comm *comm);

/* Waits until the streams have passed every lent gate, or the communicator fails. */
void gates_await_streams(struct coll_comm *comm);

void gates_clear(struct coll_comm *comm);
