/*
 * Labels are what errors, logs and colld-ctl call a communicator and its ranks: a description, the
 * job's id, and global ranks. They have no part in which ranks meet. The joining thread runs this.
 */
#pragma once

#include "libclient/comm/comm.h"

/* Moves the options' texts into the parameters. Without a job, it takes the launcher's. */
coll_status labels_read(struct join_params *params, struct error *err);

/* The message points into the parameters. */
coll_status labels_describe(struct join_params *params, Colld__Labels *labels, struct error *err);

/* Keeps the global ranks that the daemon has sent. */
coll_status labels_accept(struct coll_comm *comm, const Colld__Joined *joined, struct error *err);
