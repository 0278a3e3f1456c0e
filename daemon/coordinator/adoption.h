/*
 * Takes over a running communicator whose nodes have lost a coordinator that had none of its ranks
 * (daemon/comm/takeover.h). The first node to ask creates the coord comm. All are told to start
 * once every node with ranks has asked, and it fails if one does not in time. It runs on the
 * control loop.
 */
#pragma once

#include "daemon/coordinator/node_conn.h"

/* Returns false if the message is invalid. */
bool adoption_receive(struct node_conn *node_conn, uint64_t id, const Colld__Peer__Adopt *adopt);
