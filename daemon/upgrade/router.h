/*
 * Only the current process has the listening sockets, but a running job must go on reaching the
 * process that serves it. So while there are siblings, the router looks at the Hello of each new
 * connection without reading it, and passes the socket on if the caller
 *
 *  - names a sibling, as colld-ctl, a redial and a shrink do;
 *  - is a process that a sibling serves already; or
 *  - speaks a protocol that only a sibling knows.
 *
 * It owns the sockets until their Hello has come, on the control loop.
 */
#pragma once

#include "daemon/core/sibling.h"

/* These take the socket. */
void router_accept_client(int socket);
void router_accept_admin(int socket);
void router_accept_node(int socket);

/* Serves one that a sibling has passed on. */
void router_take(struct sibling *from, const Colld__Sibling__Connection *message);

bool router_is_idle(void);
void router_close(void);
