/*
 * The answering side of `colld-ctl ping`: it opens the network and runs the follower's half of a
 * link test. The connection that brought the Ping owns it. It runs on the control loop.
 */
#pragma once

#include "daemon/cluster/conn/control_conn.h"

struct ping_server;

/* Returns false if the message is invalid. *ping_server stays NULL if it has refused. */
bool ping_server_start(struct ping_server **server, struct control_conn *conn,
                       const Colld__Peer__Message *message);
void ping_server_free(struct ping_server *server); /* takes NULL */
