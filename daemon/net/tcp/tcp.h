/*
 * The back end that implements link.h on plain TCP sockets. A port is freed by its close().
 *
 * It stands in for libfabric's tcp provider, which trusts the headers that it reads: one flipped
 * bit there crashes the process. Here nothing that arrives is used before it has been checked.
 */
#pragma once

#include "daemon/net/link.h"

/* Listens on a free port of that IP address. */
coll_status tcp_open(const struct sockaddr *address, socklen_t length,
                     const struct link_events *events, void *context, struct link_port **port,
                     struct error *err);
