/*
 * Keeps the daemon's connection to its own coordinator from falling behind. All jobs that stay on
 * this node share that socket pair, and clients can fill it faster than the loop would read it. So
 * before each poll, the control loop pumps both ends until neither has anything left to send.
 */
#pragma once

#include "base/list.h"
#include "daemon/core/framed_socket.h"

/* One end of the pair. It lives inside the socket's owner. */
struct local_end {
    struct list node; /* remove it before the socket is closed */
    struct framed_socket *socket;
};

void local_pump_init(void);
void local_pump_add(struct local_end *end, struct framed_socket *socket);
