/*
 * This daemon as a coordinator. It accepts control connections from nodes, owns them, and routes
 * their messages. All of this folder runs on the control loop.
 *
 * Ranks that ask for the same name wait in a rendezvous. When all are there, they become a
 * proposal, which forms a coord comm, and the name is free again. From then on the coordinator
 * relays messages between the communicator's nodes, finds stragglers, and decides who survives a
 * shrink.
 */
#pragma once

#include <stdbool.h>

/* These take the socket: the first, of this daemon's own socket pair; the second, from TCP. */
bool coordinator_accept(int socket);
void coordinator_accept_remote(int socket);

/* A newer process has taken the address, so ranks that come by it are to meet there. */
void coordinator_step_aside(void);

/* Closes all connections, which ends all that this daemon coordinates. */
void coordinator_close(void);
