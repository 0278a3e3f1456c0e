/*
 * The libcollclient client that NCCL's API leaves implicit. Communicators and allocations hold
 * references, from any thread. The last to let go disconnects, since a daemon neither drains nor
 * restarts itself while it has a client.
 */
#pragma once

#include "libclient/nccl/result.h"

#include <sys/types.h>

struct nccl_connection {
    coll_client *client;
    pid_t owner;
    unsigned references;
};

/* Takes a reference to the process's connection, or to a new one if that has lost its daemon. */
ncclResult_t connection_get(struct nccl_connection **connection);

struct nccl_connection *connection_hold(struct nccl_connection *connection);
void connection_drop(struct nccl_connection **connection);
