/*
 * Unmapping or freeing GPU memory waits for the process's streams, and the driver holds up every
 * launch meanwhile. A call that waits for a peer may need a later launch, as a pipeline's receive
 * does. So the library's own threads do such work only while the process is *quiet*: no call is on
 * a GPU, and none can start.
 *
 * The library never sees a graph being launched. So where calls have been captured, a thread of the
 * application must also *lend* its time: it waits in the library, and so launches nothing. Calls on
 * streams do that if the process is quiet and a thread seeks that. Nothing waits for it to become
 * so.
 */
#pragma once

#include "libclient/comm/comm.h"

#define QUIET_POLL (2 * MILLISECOND)

/* One thread's wait. Zero it to begin. */
struct quiet_wait {
    bool seeks;
    bool holds; /* new calls back */
};

/* How many threads do each. */
extern struct quiet_threads {
    _Atomic int seekers, holders, lenders;
} quiet_threads;

/*
 * Poll it with no communicator locked. Once it is true, calls are held back until the next poll or
 * the end. Poll it again before each further unmapping.
 */
bool quiet_reach(struct quiet_wait *wait);
void quiet_end(struct quiet_wait *wait);

/* No call may then be put on a GPU. */
static inline bool quiet_is_held(void)
{
    return quiet_threads.holders;
}

/* Around launches that are no call of the communicator's. It is not locked. */
void quiet_begin_launches(struct coll_comm *comm);
void quiet_end_launches(struct coll_comm *comm);

/* The rest are for a thread that has the communicator locked, and so keeps others from looking. */

/* Around a pause. Afterwards it must look whether the quiet is held. */
void quiet_rest(struct coll_comm *comm);
static inline void quiet_end_rest(struct coll_comm *comm)
{
    comm->rests = false;
}

/* As comm_await(), but it rests and lends. */
void quiet_await(struct coll_comm *comm, bool (*holds)(void *context), void *context,
                 uint64_t deadline);

/*
 * Lends if that is due, and returns once the quiet is not held or all have failed. They are all
 * that the thread has locked.
 */
void quiet_respect(struct coll_comm *const *comms, size_t count);
