/*
 * Turns the coordinator's Form message into a communicator on this node. It checks the message,
 * builds the rank map, and matches each local rank with the membership that waits for it. If that
 * fails, it tells the coordinator and refuses those ranks. It runs on the control loop.
 */
#pragma once

#include "daemon/comm/coord_conn.h"

/* Returns false if the message is invalid. */
bool form_receive(struct coord_conn *coord_conn, uint64_t id, const Colld__Peer__Form *form);
