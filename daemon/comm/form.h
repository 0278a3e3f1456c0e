/*
 * Turns the coordinator's Form message into a communicator on this node. It checks the message,
 * builds the rank map, and matches each local rank with the membership that waits for it. If that
 * fails, it tells the coordinator and refuses those ranks. It runs on the control loop.
 */
#pragma once

#include "daemon/comm/communicator.h"

/* Returns false if the message is invalid. */
bool form_receive(struct coord_conn *coord_conn, uint64_t id, const Colld__Peer__Form *form);

/* Its two steps before opening: what the Form says, and what a member's Join does. */
coll_status rank_map_fill(struct rank_map *rank_map, const Colld__Peer__Form *form,
                          struct error *err);
void communicator_label(struct communicator *communicator, const struct membership *membership);
