/*
 * Notices calls that wait too long, and helps to explain them. A client whose call is waiting sends
 * a heartbeat twice a second. The daemon looks at the shm segment only then, so it needs no timer
 * of its own. Both a warning and a time-out go to the coordinator, which runs a straggler query to
 * find out who is late. It runs on the control loop.
 */
#pragma once

#include "daemon/comm/communicator.h"

/* A member's current call on the op queue has timed out. */
void stall_time_out(struct communicator *communicator, uint32_t member, uint32_t op_queue,
                    uint64_t timeout_ms);

/* Tells the coordinator which ranks on this node have not reached the call. */
void stall_answer_straggler_query(struct communicator *communicator,
                                  const Colld__Peer__StragglerQuery *query);

/* The topic "heartbeat": a waiting client's heartbeat. The reply shows that the daemon runs. */
void stall_heartbeat(struct session *session, uint64_t rpc_id, const char *argument);
