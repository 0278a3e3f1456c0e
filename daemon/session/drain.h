/*
 * `colld-ctl drain`: empties a node for maintenance. Processes that were connected when the drain
 * began carry on, and may form new communicators, as frameworks do in mid-run. No other process may
 * join. It runs on the control loop.
 */
#pragma once

#include "daemon/session/session.h"

bool drain_is_on(void);

/* Fails if the drain keeps this session from joining. */
coll_status drain_admit(const struct session *session, struct error *err);

/* The topic "drain". Its argument is "start", "if-idle", "cancel", or nothing to only look. */
void drain_query(struct session *session, uint64_t rpc_id, const char *argument);
