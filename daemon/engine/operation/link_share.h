/*
 * Shares the network between one user's communicators by their weights. A link sends what it is
 * given in order, so a communicator's share is set by how many rounds it has in flight. The one
 * with the greatest weight has a full pipeline, and the others their part of one, on average over
 * the rounds. On the engine's thread.
 */
#pragma once

#include "daemon/engine/operation/private.h"

/* Sets how many rounds the operation may have in flight. Call it whenever the operation has moved.
 */
void link_share_adjust(struct engine_operation *operation);
