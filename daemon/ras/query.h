/*
 * A RAS query collects snapshots from all nodes of the communicators that a client may see, for
 * `colld-ctl doctor`, `history` and `top`. Each communicator's coordinator passes the Question
 * on and the Answers back. The daemons only collect, and colld-ctl draws the conclusions. A query
 * runs on the control loop, and frees itself when all nodes have answered or a second has passed.
 */
#pragma once

#include "daemon/comm/communicator.h"

#define QUESTION(name) COLLD__PEER__QUESTION__KIND__##name

/*
 * The topics "inspect" and "history". Each takes a number, a space and a selector. The number is
 * the milliseconds to sample for in the first, and the calls to show of each rank in the second.
 */
void ras_query_inspect(struct session *session, uint64_t rpc_id, const char *argument);
void ras_query_history(struct session *session, uint64_t rpc_id, const char *argument);

/* The topic "activity", whose number is not used. */
void ras_query_activity(struct session *session, uint64_t rpc_id, const char *argument);

/* The topic "stack": a daemon's id, its client's number, an age in milliseconds, and a selector. */
void ras_query_stack(struct session *session, uint64_t rpc_id, const char *argument);

void ras_query_answer(struct communicator *communicator, const Colld__Peer__Question *question);
void ras_query_take_answer(uint64_t communicator, const Colld__Peer__Answer *answer);
void ras_queries_close(void);
