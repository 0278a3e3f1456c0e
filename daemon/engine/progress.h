/* One pass of the engine's thread over an engine comm, from its first call until it closes. */
#pragma once

#include "daemon/engine/state/state.h"

enum comm_progress {
    PROGRESS_NONE,
    PROGRESS_SOME,
    PROGRESS_CLOSED, /* the engine comm must not be touched again */
};

/* Takes in new calls and advances those under way; after a failure or a close, winds them down. */
enum comm_progress engine_comm_progress(struct engine_comm *comm);
