/*
 * `colld-ctl upgrade`, as the old process does it. It starts the installed program, gives it the
 * listening sockets (handover.h), and retires once that is ready. Nothing changes before then, so
 * a bad program or bad settings only fail the command. One upgrade runs at a time, on the control
 * loop.
 */
#pragma once

#include "daemon/session/session.h"

/* The topic "upgrade". */
void upgrade_query(struct session *session, uint64_t rpc_id, const char *argument);

/* Gives up the one that is under way, if any. */
void upgrade_close(void);
