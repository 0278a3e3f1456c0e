/*
 * What the gpu-direct lane needs for calls across nodes (kernels/direct/network.h): each plan in
 * pinned memory, and the pools that its rounds' berths lie in. Both are made when a call first
 * needs them, and last until the rank leaves, since a graph may use them. The communicator is
 * locked.
 */
#pragma once

#include "libclient/p2p/p2p.h"

/* For a call on an op queue that crosses nodes, before it is launched. */
coll_status network_prepare_kernel(struct call *call, struct error *err);

/* After a repair, points all plans at new pools. */
coll_status network_renew_plans(struct coll_comm *comm, struct error *err);

/* Lets the daemon stop polling for this rank's kernels, if none can run. */
void network_rest(struct coll_comm *comm);

/* The communicator's GPU is current. */
void network_pools_clear(struct coll_comm *comm);
