/*
 * Decides, while a communicator is joined, whether its ranks use p2p buffers. The members vote
 * through the shm segment in up to four stages: which GPUs they have, whether the daemon can use
 * those, whether each could export its buffer, and whether each could import the others'. The
 * joining thread runs it.
 */
#pragma once

#include "libclient/comm/comm.h"

/* Every member calls it. It leaves comm->p2p NULL on all of them, or on none. */
coll_status p2p_set_up(struct coll_comm *comm, struct error *err);
