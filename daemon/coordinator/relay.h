/*
 * Handles what a node says about a formed communicator. Nodes have no control connections to each
 * other, so the coordinator passes on failures, leave events and RAS queries, and tells all nodes
 * to start once all are prepared. It runs on the control loop.
 */
#pragma once

#include "daemon/coordinator/node_conn.h"

/* Returns false if the message is invalid. One about a communicator that has ended is ignored. */
bool relay_receive(struct node_conn *node_conn, const Colld__Peer__Message *message);
