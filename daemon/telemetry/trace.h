/*
 * `colld-ctl trace`: records each call's timing for a while, on all nodes of the jobs that it
 * covers. The jobs' communicators carry its questions through their coordinators: TRACE starts a
 * trace part on each other node, TRACE_END ends it early, and CLOCK reads that node's clock. As in
 * NTP, the reading with the shortest round trip gives the best offset; one is kept from each half
 * of the trace, since clocks drift. The trace frees itself once it has answered, and colld-ctl
 * makes the timeline. It runs on the control loop.
 */
#pragma once

#include "daemon/comm/communicator.h"

/* The topic "trace". Its argument is the milliseconds, and perhaps a space and a selector. */
void trace_query(struct session *session, uint64_t rpc_id, const char *argument);

/* A communicator enters communicators_all(). */
void traces_adopt(const struct communicator *communicator);
void traces_take_answer(const Colld__Peer__Answer *answer);
