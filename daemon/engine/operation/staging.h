/*
 * The daemon's side of the staging rings. A rank whose buffer the daemon cannot map copies it
 * through a ring, a slot at a time. The two count slots in the call's sync point. On the engine's
 * thread.
 */
#pragma once

#include "daemon/engine/operation/private.h"

/* Whether every member that stages has filled its slots for so many chunks. */
bool staging_is_filled(const struct engine_operation *operation, uint64_t chunks);

/* Tells those members which slots the daemon has finished with, now that so many chunks are done.
 */
void staging_signal_done(const struct engine_operation *operation, uint64_t chunks);
