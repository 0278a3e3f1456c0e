/*
 * Passes a communicator's leave events on to its nodes. One by one, they would cost N * N messages
 * when a job of N nodes ends. So an event goes out at once only after a quiet time; those that
 * follow it are gathered for a while, which grows, and go out together. Only the first few batches,
 * the first death and the first crash get messages of their own, which is all that a collective
 * needs. Later ones ride on the heartbeats, so however slowly ranks leave, the cost is a few
 * messages for each node. The state lives in the coord comm, on the control loop.
 */
#pragma once

#include "daemon/coordinator/coord_comm.h"

void leave_relay_add(struct coord_comm *comm, const Colld__Peer__LeaveEvent *event);

/* What has been gathered goes with the next message to each node. */
void leave_relay_flush(struct coord_comm *comm);
