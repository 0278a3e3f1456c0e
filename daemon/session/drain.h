/*
 * `colld-ctl drain`: empties a node for maintenance. Processes that were connected when the drain
 * began carry on, and may form new communicators, as frameworks do in mid-run. No other process may
 * join. After an upgrade, the current process counts for all, and the others follow its drain. It
 * runs on the control loop.
 */
#pragma once

#include "daemon/session/session.h"

bool drain_is_on(void);
void drain_set(bool on);

/* What a drain waits for in this process: clients, and nodes whose jobs it coordinates. */
size_t drain_clients_left(void);
size_t drain_peers_left(void);

/* Fails if the drain keeps this session from joining. */
coll_status drain_admit(const struct session *session, struct error *err);

/* The topic "drain". Its argument is "start", "if-idle", "cancel", or nothing to only look. */
void drain_query(struct session *session, uint64_t rpc_id, const char *argument);
