/*
 * Every communicator comes from a join. The caller's thread sends the daemon a join request and
 * waits until all ranks have done so. It then maps the shm segment, and sets up the gpu-direct
 * lane. Split, shrink and grow are joins with a mode of their own. The client owns the new
 * communicator.
 */
#pragma once

#include "libclient/comm/comm.h"

/* What makes a join a split, a shrink or a grow. Zero for an ordinary one. */
struct join_mode {
    Colld__Shrink *shrink;
    bool spare;
    uint32_t vacancies;
    uint64_t parent;        /* the handle of the communicator that is split or grown */
    enum identity identity; /* these four as in peer.proto */
    uint64_t launch, together, part_of;
    char *token; /* for this join alone: a later grow needs the job's own */
};

coll_status comm_join(struct coll_client *client, const struct join_params *params,
                      struct join_mode join_mode, struct coll_comm **comm, struct error *err);
