/*
 * Turns a plan's sends and receives into transfers of the net. A transfer frees itself when the net
 * is done with it, and its operation must live until then. On the engine's thread.
 */
#pragma once

#include "daemon/engine/operation/private.h"

/* Returns false if it could not start, which means that the engine comm has failed or halted. */
bool transfer_start(struct engine_operation *operation, const struct work *work);

/* Frees the transfers that are kept for reuse. */
void transfers_clear(void);
