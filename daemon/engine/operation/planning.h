/* Plans an operation's work, and starts its executor. On the engine's thread. */
#pragma once

#include "daemon/engine/operation/private.h"

/* Fails the engine comm if memory runs out. */
void operation_plan(struct engine_operation *operation);
