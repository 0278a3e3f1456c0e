/*
 * The executor's back end in the daemon: copies and reductions go to a device, sends and receives
 * to the network, and waits and signals to the ranks' staging rings. On the engine's thread.
 */
#pragma once

#include "daemon/engine/operation/private.h"

/* Its context is the operation. */
executor_backend backend_start;

/* For the operation's device_user. */
void backend_finished(struct device_user *user, const struct error *err);
