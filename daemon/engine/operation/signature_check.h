/*
 * Checks that a node's ranks made the same call. Nodes compare theirs by the signature that travels
 * with each transfer. On the engine's thread.
 */
#pragma once

#include "daemon/engine/state/state.h"

/* Fails the engine comm if the calls that the queue's members have admitted differ. */
bool signature_check(const struct engine_queue *queue);
