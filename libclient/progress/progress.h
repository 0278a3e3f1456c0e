/* Moves the calls that the host drives. The communicator's lock is held. */
#pragma once

#include "libclient/direct/eager.h"

/* Gives the call its place in its op queue. It completes exactly once, if only as failed. */
void call_start(struct call *call);

/* The same for one that has taken its turn already. */
void call_resume(struct call *call, const struct started_call *started);

/* Does what can be done without waiting. Returns whether anything moved. */
bool comm_progress(struct coll_comm *comm);

/* For when nothing moves. Reports the calls that are overdue, and returns when to look again. */
uint64_t comm_watch_deadlines(struct coll_comm *comm);

/* Returns once *done is set or, if that is NULL, once no call is left. */
void comm_drive(struct coll_comm *comm, const bool *done);
