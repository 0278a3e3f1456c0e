/*
 * Tells `colld-ctl doctor` where this process is. Each client has a thread that sleeps on a socket
 * until the daemon asks (daemon/ras/stack.h), and then reads the other threads' stacks. It takes no
 * lock of the library's, so it answers however the rank hangs. The client owns the reporter.
 */
#pragma once

#include "libclient/client/client.h"

/* Fails only for a bad $COLL_STACKS. A client that cannot have a reporter works without. */
coll_status stack_reporter_start(struct coll_client *client, struct error *err);
void stack_reporter_stop(struct coll_client *client);

/* For a new daemon. */
void stack_reporter_restart(struct coll_client *client);
