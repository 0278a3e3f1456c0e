/* Asks the daemon that now has a lost node's address whether it vouches for that node's end. */
#pragma once

#include "daemon/cluster/conn/control_conn.h"

struct successor_query;

/* Runs once, from the loop, and must free the query. No answer is as good as a no. */
typedef void successor_done(void *context, uint32_t node, bool vouched);

/* It connects once. NULL if it cannot start. */
struct successor_query *successor_ask(const char *address, uint64_t communicator, uint32_t node,
                                      successor_done *done, void *context);

/* Takes NULL. */
void successor_query_free(struct successor_query *query);

/* The other end's part. */
void successor_answer(struct control_conn *conn, const Colld__Peer__Message *question);
