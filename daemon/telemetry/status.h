/*
 * What `colld-ctl status` shows, as JSON. Keys are only ever added, and docs/programs.md describes
 * them. It runs on the control loop.
 */
#pragma once

#include "daemon/session/session.h"

/* The topic "status". */
void status_query(struct session *session, uint64_t rpc_id, const char *argument);
