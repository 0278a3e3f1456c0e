/* Moves the calls that the host drives. The communicator's lock is held. */
#pragma once

#include "libclient/comm/comm.h"

/* Does what can be done without waiting. Returns whether anything moved. */
bool comm_progress(struct coll_comm *comm);

/* For when nothing moves. Reports the calls that are overdue, and returns when to look again. */
uint64_t comm_watch_deadlines(struct coll_comm *comm);

/* Returns once *done is set or, if that is NULL, once no call is left. */
void comm_drive(struct coll_comm *comm, const bool *done);
