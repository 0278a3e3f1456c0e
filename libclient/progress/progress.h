/*
 * Drives a communicator's calls on the host: runs the current phase of the first call in each op
 * queue, completes or fails the calls, and watches their deadlines. The application's thread or the
 * progress thread runs it, with the communicator locked.
 */
#pragma once

#include "libclient/comm/comm.h"

/* Does what can be done without waiting. Returns whether anything moved. */
bool comm_progress(struct coll_comm *comm);

/* For when nothing moves. Reports the calls that are overdue, and returns when to look again. */
uint64_t comm_watch_deadlines(struct coll_comm *comm);

/* Returns once *done is set or, if that is NULL, once no call is left. */
void comm_drive(struct coll_comm *comm, const bool *done);
