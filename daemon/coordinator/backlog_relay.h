/*
 * After a rank has exited without leaving, the nodes wait for their buffered messages in passes
 * (daemon/engine/backlog.h). Once all have ended one, the coordinator tells them whether to make
 * another, or to fail the communicator. So no node fails while a receiver elsewhere may need its
 * ranks. The state lives in the coord comm, on the control loop.
 */
#pragma once

#include "daemon/coordinator/coord_comm.h"

/* The node has ended a pass. */
void backlog_relay_add(struct comm_node *comm_node, bool found);

/* Answers the nodes, if none is awaited any more. */
void backlog_relay_review(struct coord_comm *comm);
