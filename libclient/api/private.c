/* The functions of collclient_private.h. */
#include "libclient/gpu/sync_points.h"
#include "libclient/p2p/enqueue.h"

#include <collclient_private.h>

int colld_current_device(void)
{
    const struct gpu_driver *driver = gpu_driver_in_use();
    return driver ? driver->device_current() : COLL_HOST;
}

int colld_stream_marks(coll_comm *comm, struct stream_marks *marks)
{
    if (comm_check(comm, "a call on a stream"))
        return true;
    comm_lock(comm);
    *marks = (struct stream_marks){comm->streams.calls_enqueued, comm->streams.calls_captured};
    bool halted = shm_halted(&comm->shm);
    comm_unlock(comm);
    return halted;
}

int colld_streams_passed(coll_comm *comm, uint64_t after, uint64_t until)
{
    if (comm_check(comm, "a call on a stream"))
        return false;
    comm_lock(comm);
    bool passed = sync_points_passed(comm, after, until) &&
                  (!comm->p2p || p2p_passed(comm, until)) && !shm_halted(&comm->shm);
    comm_unlock(comm);
    return passed;
}
