/*
 * The last step of a repair: a handle takes over the membership of a communicator that has just
 * formed. Captured graphs name the device comm, plans, rings and sync points by their addresses.
 * So with graphs, those stay, and the new shm segment moves to where the old one lay. The caller's
 * thread runs it.
 */
#pragma once

#include "libclient/comm/comm.h"

bool comm_has_graphs(struct coll_comm *comm);

/*
 * `comm` has failed, and its streams have drained. `formed` comes from comm_form(), and is freed.
 * If this fails, `comm` has failed again, and is the one or the other.
 */
coll_status comm_rebind(struct coll_comm *comm, struct coll_comm *formed, struct error *err);
