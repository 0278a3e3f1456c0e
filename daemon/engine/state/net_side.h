/* An engine comm's net comm, and the verdicts for what goes wrong there. On the engine's thread. */
#pragma once

#include "daemon/engine/state/state.h"

/* Returns false after failing the engine comm. */
bool engine_comm_open_net(struct engine_comm *comm);
