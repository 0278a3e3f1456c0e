/*
 * Where a client may have the daemon connect, and what it learns if that fails. The daemon may see
 * networks that the client cannot, so it must not serve as a port scanner. A client is held to the
 * ports on which daemons listen, and until a colld has answered there, every failure has the same
 * text and takes the same time.
 */
#pragma once

#include "base/error.h"

#include <sys/types.h>

#define NO_DAEMON_ANSWERS                                                                          \
    "no colld answers there; it must run, with the cluster key or --listen, and the network must " \
    "let it through; `colld-ctl ping` tells an administrator more"

/* True unless the process runs as the daemon's own user, in the daemon's network namespace. */
bool egress_is_restricted(uid_t user, pid_t pid);

/* address is as a connector takes it. */
coll_status egress_check(const char *address, struct error *err);
