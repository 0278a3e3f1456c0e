/*
 * Asks a client where its threads are. The daemon has no rights over users' processes, so the
 * library reads its own stacks (libclient/stack/). The two talk over a socket pair: a byte asks,
 * and one message of text answers. The daemon never waits, and looks for the answer when colld-ctl
 * asks again. This module owns the daemon's ends, on the control loop.
 */
#pragma once

#include "daemon/session/session.h"

/* The topic "stack-socket". The reply has the client's end. */
void stack_socket_query(struct session *session, uint64_t rpc_id, const char *argument);
void stack_socket_close(const struct session *session);

/* The daemon's end, or -1. The second takes it, also if it fails. */
int stack_socket_fd(const struct session *session);
bool stack_socket_adopt(const struct session *session, int socket);

/*
 * Gives {"lines": [...]} if that user's client has answered within the last `age_ms`. Otherwise it
 * asks, and the lines are null. NULL if there is no such client, or it offers no stacks.
 */
json_t *stack_describe(uint64_t client, uid_t user, uint64_t age_ms);
