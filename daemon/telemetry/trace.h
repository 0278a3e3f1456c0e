/*
 * `colld-ctl trace`: records each call's timing for a while. Ranks and the engine write spans into
 * the shm segment while it is traced, and the control loop collects them before they are
 * overwritten. The worker thread writes the answer, and the trace then frees itself. colld-ctl
 * makes the timeline.
 */
#pragma once

#include "daemon/comm/communicator.h"

/* The topic "trace". Its argument is the milliseconds, and perhaps a space and a name. */
void trace_query(struct session *session, uint64_t rpc_id, const char *argument);

/* A communicator enters or leaves communicators_all(). */
void traces_adopt(const struct communicator *communicator);
void traces_retire(const struct communicator *communicator);
