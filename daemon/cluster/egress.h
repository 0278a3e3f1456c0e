/*
 * Limits where a client may have the daemon connect, and what the client learns if that fails. The
 * daemon may see networks that the client cannot, so it must not serve as a port scanner. A
 * restricted client may name only ports on which daemons listen. Until a colld has answered there,
 * every failure has the same text and takes the same time. Only the control loop calls this.
 */
#pragma once

#include "base/error.h"

#include <sys/types.h>

#define NO_DAEMON_ANSWERS                                                                          \
    "no colld answers there; it must run, with the cluster key or --listen, and the network must " \
    "let it through; `colld-ctl ping` tells an administrator more"

/* True unless the process runs as the daemon's own user, in the daemon's network namespace. */
bool egress_is_restricted(uid_t user, pid_t pid);

/* Whether a restricted client may name this address, which is as connector_start() takes it. */
coll_status egress_check(const char *address, struct error *err);
