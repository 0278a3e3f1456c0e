/*
 * The pools of a communicator's members: memory that the daemon registers with its NICs, for the
 * chunks in their net queues. The communicator owns them. They are made and freed on the worker
 * thread, and these functions run on the control loop.
 */
#pragma once

#include "daemon/session/session.h"

void pools_add(struct session *session, uint64_t rpc_id, const Colld__AddPool *add);

/* Frees a communicator's list of pools, once the net has let go of them. */
void pools_clear(struct list *pools);
