/*
 * `colld-ctl abort`: fails one communicator on all its nodes, or the joins that wait for it. It
 * runs on the control loop.
 */
#pragma once

#include "daemon/session/session.h"

/* The topic "abort". */
void abort_query(struct session *session, uint64_t rpc_id, const char *selector);
