/*
 * The *backlog* is the buffered messages that wait for their receives. A rank that exits with
 * status 0, but without leaving, fails the communicator only once no node has a backlog. Had those
 * sends waited, the exit might well have come after their receives.
 *
 * Each node makes a *pass* over its members, and waits until each has taken the messages that were
 * there when its turn came. A receiver may first need other ranks, which can leave new messages
 * behind, on any node. So passes are repeated until no node has found a message in one; see
 * daemon/coordinator/backlog_relay.h. Each further pass is for another receiver in such a chain.
 * So there are at most as many as ranks, and ranks that never stop sending still get the error.
 *
 * The counts in the shm segment can only keep their own communicator from failing. The state lives
 * in the engine comm, on the engine's thread.
 */
#pragma once

#include "daemon/engine/state/state.h"

/* Goes on with the passes. Returns true once they are over. */
bool backlog_advance(struct engine_comm *comm);

/* All nodes have ended their pass. */
void backlog_end_pass(struct engine_comm *comm, bool again);
