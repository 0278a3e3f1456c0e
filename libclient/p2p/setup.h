/*
 * Decides, while a communicator is joined, whether it has the gpu-direct lane. The members vote
 * through the shm segment in stages: which GPUs they have, whether the daemon can use those,
 * whether each could export its inbox, and whether each could import the others'. If not, they try
 * the last two again with inboxes in pinned host memory. The joining thread runs it.
 */
#pragma once

#include "libclient/comm/comm.h"

/* Every member calls it. It leaves comm->p2p NULL on all of them, or on none. */
coll_status p2p_set_up(struct coll_comm *comm, struct error *err);

/*
 * For a repair: before and after it replaces the shm segment. They keep all that graphs name, and
 * the first waits for the GPU's streams. If the second fails, the third has replays fail too.
 */
void p2p_disconnect(struct coll_comm *comm);
coll_status p2p_reconnect(struct coll_comm *comm, struct error *err);
void p2p_fail_graphs(struct coll_comm *comm);

/* Frees comm->p2p, if there is one. It waits for the GPU's streams. */
void p2p_clear(struct coll_comm *comm);
