/*
 * Gathers snapshots from all nodes of the communicators that a client may see. Each communicator's
 * coordinator passes the Question on and the Answers back, and keeps nothing. The daemons only
 * collect: colld-ctl draws the conclusions.
 */
#pragma once

#include "daemon/comm/communicator.h"

/* Topics. Each takes a number (of ms to sample for; of calls), a space and a selector. */
void ras_query_inspect(struct session *session, uint64_t rpc_id, const char *argument);
void ras_query_history(struct session *session, uint64_t rpc_id, const char *argument);

void ras_query_answer(struct communicator *communicator, const Colld__Peer__Question *question);
void ras_query_take_answer(uint64_t communicator, const Colld__Peer__Answer *answer);
void ras_queries_close(void);
