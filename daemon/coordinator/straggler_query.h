/*
 * Finds out which ranks a stalled call is waiting for. The coordinator asks each node which of its
 * ranks have not reached the call, and waits up to a second for the answers. It then sends a
 * warning that names them, or fails the communicator if the call has timed out. A coord comm owns
 * at most one query at a time. It runs on the control loop.
 */
#pragma once

#include "daemon/coordinator/coord_comm.h"

/* These return false if the node's message is invalid. */
bool straggler_query_begin(struct comm_node *reporter, const Colld__Peer__Stalled *stalled);
bool straggler_query_count(struct comm_node *comm_node, const Colld__Peer__Absent *absent);
