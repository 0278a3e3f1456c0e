/*
 * Makes a rank's inbox and device comm, and maps its peers' inboxes. These are the steps of
 * p2p_set_up(), in order, on the joining thread. Those that return a bool say if they succeeded.
 */
#pragma once

#include "libclient/p2p/p2p.h"

bool inbox_export(struct coll_comm *comm);
/* This fails where GPUs have no peer access, unless the inboxes are pinned. */
bool inbox_import(struct coll_comm *comm);
bool device_comm_create(struct coll_comm *comm);

/* These wait for the GPU's streams. The first lets go of inboxes in GPU memory, the second of all.
 */
void inboxes_unmap(struct coll_comm *comm);
void inboxes_clear(struct coll_comm *comm);
