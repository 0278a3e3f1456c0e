/*
 * Flushing a communicator, leaving it, and freeing all that it owns. The application's thread does
 * this, or one that it has handed the communicator to.
 */
#pragma once

#include "libclient/comm/comm.h"

void comm_flush(struct coll_comm *comm);

/* Takes it from the client, and so from the progress thread. */
void comm_delist(struct coll_comm *comm);

/* Frees what its calls have made, or all of that which no graph names. It waits for the streams. */
void comm_strip(struct coll_comm *comm, bool keeps_graphs);

/* Waits for the calls in flight, and then frees it. */
void comm_leave(struct coll_comm *comm);

/* Also takes one whose join failed halfway. */
void comm_free(struct coll_comm *comm);
