/*
 * A rank's descriptor of its shm segment, with the lock by which its peers and a later daemon
 * (daemon/comm/reattach.h) can tell that the rank lives. A forked child does not inherit such a
 * lock. But a process loses all its locks on a file when it closes any descriptor of it, so those
 * of ranks in one process are closed together. The communicator owns the struct. Any thread may
 * call these.
 */
#pragma once

#include "base/error.h"
#include "base/list.h"

struct presence {
    struct list node;
    int fd;
    uint64_t comm; /* its id */
    bool ended;
};

/* Takes *fd, unless memory runs out. End the presence whether or not this succeeds. */
coll_status presence_begin(struct presence **presence, int *fd, uint64_t comm, uint32_t member,
                           struct error *err);

/* Takes NULL. */
void presence_end(struct presence *presence);
