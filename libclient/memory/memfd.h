/*
 * The descriptors of the client's shared host memory, kept so that the next daemon can be given
 * that memory under the same ids. They take at most an eighth of the process's limit on open files.
 * Each belongs to an allocation. Any thread may call these.
 */
#pragma once

#include "libclient/client/client.h"

struct memfd {
    struct list node;
    int fd;
    uint64_t region, bytes;
    _Atomic bool refused; /* by a later daemon */
};

/*
 * Takes the descriptor of a Region reply, unless it sets *memfd to NULL. Returns false if the
 * client has had another daemon since that reply.
 */
bool memfd_keep(struct coll_client *client, struct rpc_reply *reply, struct memfd **memfd);

/* Without a daemon to do so, this also empties the memory, which peers may still map. Takes NULL.
 */
void memfd_free(struct coll_client *client, struct memfd *memfd);

/* With the reattach lock. It fails only if the new connection does. */
coll_status memfds_restore(struct coll_client *client, struct rpc_client *fresh, struct error *err);
