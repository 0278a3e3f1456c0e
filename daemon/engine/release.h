/*
 * Lets the ranks' GPU streams go on after a failure. Where a rank has left a poison request, the
 * daemon first poisons the call's output. On the engine's thread.
 */
#pragma once

#include "daemon/engine/state/state.h"

/* Call it in each pass over an engine comm that has failed. Returns false while a GPU is in use. */
bool engine_comm_release_streams(struct engine_comm *comm);
