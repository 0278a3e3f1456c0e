/*
 * Passes a communicator's leave events on to its nodes. One by one, they would cost N * N messages
 * when a job of N nodes ends. So an event goes out at once only after a quiet time; those that
 * follow it are gathered for a while, which grows, and go out together. The first death never
 * waits. The state lives in the coord comm, on the control loop.
 */
#pragma once

#include "daemon/coordinator/coord_comm.h"

void leave_relay_add(struct coord_comm *comm, const Colld__Peer__LeaveEvent *event);

/* Sends what has been gathered. */
void leave_relay_flush(struct coord_comm *comm);
