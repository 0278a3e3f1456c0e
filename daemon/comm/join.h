/*
 * The Join RPC, by which a client joins, splits, grows or shrinks a communicator. This module
 * checks the request and creates the membership, which sends the reply once the communicator starts
 * or the join fails. It runs on the control loop.
 */
#pragma once

#include "daemon/session/session.h"

void join_start(struct session *session, uint64_t rpc_id, const Colld__Join *join);

/* The same, with at most so much of its time-out left. */
void join_start_within(struct session *session, uint64_t rpc_id, const Colld__Join *join,
                       uint64_t left_ms);
