/*
 * Asks the daemon that now listens at a lost node's address whether it can vouch that the node's
 * ranks are dead (journal.h). The caller owns the query, which makes a control connection of its
 * own. It runs on the control loop.
 */
#pragma once

#include "daemon/cluster/conn/control_conn.h"

struct successor_query;

/* Runs once, from the loop, and must free the query. Silence counts as a no. */
typedef void successor_done(void *context, uint32_t node, bool vouched);

/* It connects once. NULL if it cannot start. */
struct successor_query *successor_ask(const char *address, uint64_t communicator, uint32_t node,
                                      successor_done *done, void *context);

/* Takes NULL. */
void successor_query_free(struct successor_query *query);

/* Answers another daemon's query from this daemon's journal. */
void successor_answer(struct control_conn *conn, const Colld__Peer__Message *question);
