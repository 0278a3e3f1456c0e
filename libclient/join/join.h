/*
 * Every communicator comes from a join. The caller's thread sends the daemon a join request and
 * waits until all ranks have done so. It then maps the shm segment, and sets up the gpu-direct
 * lane. Split, shrink and grow are joins with a mode of their own. The client owns the new
 * communicator.
 */
#pragma once

#include "libclient/comm/comm.h"

/* What makes a join a split, a shrink, a grow or a repair. Zero for an ordinary one. */
struct join_mode {
    Colld__Shrink *shrink;
    Colld__Repair *repair;
    bool spare;
    uint32_t vacancies;
    uint64_t parent; /* the handle of the communicator that is split or grown */
    bool persists;   /* it comes of a communicator that reattaches, so all its ranks ask again */
    const _Atomic bool *cancelled; /* see rpc_cancel(); the caller itself awaits a lost daemon */
    enum identity identity;        /* these four as in peer.proto */
    uint64_t launch, together, part_of;
    char *token; /* for this join alone: a later grow needs the job's own */
};

coll_status comm_join(struct coll_client *client, const struct join_params *params,
                      struct join_mode join_mode, struct coll_comm **comm, struct error *err);

/*
 * The first half of that, for a repair: the communicator has formed, but it is not the client's
 * yet, and has no gpu-direct lane.
 */
coll_status comm_form(struct coll_client *client, const struct join_params *params,
                      struct join_mode join_mode, struct coll_comm **comm, struct error *err);

/* Brings it to a new daemon, with the client's reattach lock. */
coll_status comm_reattach(struct coll_comm *comm, struct rpc_client *fresh, struct error *err);

/* Gives it to the client, and so to the progress thread. It fails if the daemon has been lost. */
coll_status comm_enlist(struct coll_comm *comm, struct error *err);
