/*
 * Unmapping or freeing GPU memory waits for the process's streams, and the driver holds up every
 * launch meanwhile. A call that waits for a peer may need a later launch, as a pipeline's receive
 * does. So the library's own threads do such work only while the process is *quiet*: no call is on
 * a GPU, and none can start.
 *
 * A busy process may never be quiet by itself. So now and then new calls are held back for a while,
 * to let the earlier ones end. That takes ever longer, but only a hundredth of the time. A graph
 * cannot be held back, and counts from its launch.
 */
#pragma once

#include "libclient/comm/comm.h"

#define QUIET_POLL (2 * MILLISECOND)

/* One thread's wait. Zero it to begin. */
struct quiet_wait {
    uint64_t patience, hold_at;
    bool holds; /* new calls back */
    bool has_reached;
};

extern _Atomic int quiet_holders;

/*
 * Poll it with no communicator locked. Once it is true, calls are held back until the next poll or
 * the end. Poll it again before each further unmapping.
 */
bool quiet_reach(struct quiet_wait *wait);
void quiet_end(struct quiet_wait *wait);

/* No call may then be put on a GPU. */
static inline bool quiet_is_held(void)
{
    return quiet_holders;
}

/* The rest are for a thread that has the communicator locked, and so keeps others from looking. */

/* Around a pause. Afterwards it must look whether the quiet is held. */
void quiet_rest(struct coll_comm *comm);
static inline void quiet_end_rest(struct coll_comm *comm)
{
    comm->rests = false;
}

/* As comm_await(), but it rests. */
void quiet_await(struct coll_comm *comm, bool (*holds)(void *context), void *context,
                 uint64_t deadline);

/* Returns once the quiet is not held, or all have failed. They are all that the thread has locked.
 */
void quiet_respect(struct coll_comm *const *comms, size_t count);
