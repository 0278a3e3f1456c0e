/*
 * What `colld-ctl topology` shows: this node's CPUs, NUMA nodes, GPUs and NICs. The hardware is
 * examined on the worker thread, and the control loop replies.
 */
#pragma once

#include "daemon/session/session.h"

/* The topic "topology". */
void topology_query(struct session *session, uint64_t rpc_id, const char *argument);
