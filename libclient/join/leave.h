/*
 * Flushing a communicator, leaving it, and freeing all that it owns. The application's thread does
 * this, or one that it has handed the communicator to.
 */
#pragma once

#include "libclient/comm/comm.h"

/* Waits for the calls in flight, and then frees it. */
void comm_leave(struct coll_comm *comm);

/* Also takes one whose join failed halfway. */
void comm_free(struct coll_comm *comm);
