/* `colld-ctl ping`: takes each step that a job would, on a control connection of its own. */
#pragma once

#include "daemon/cluster/conn/control_conn.h"
#include "daemon/session/session.h"

/* In each direction. */
#define MAX_PINGS 16

/* ping.c: the asking side. It answers the ask with JSON, also where a step fails. */
void ping_start(struct session *session, uint64_t rpc_id, const char *address);
void pings_close(void);

/* echo.c: the other side. It lasts as long as the connection. */
struct ping_server;

/* Returns false if the message is invalid. *echo stays NULL if it has refused. */
bool ping_server_start(struct ping_server **ping_server, struct control_conn *conn,
                       const Colld__Peer__Message *message);
void ping_server_free(struct ping_server *ping_server); /* takes NULL */
