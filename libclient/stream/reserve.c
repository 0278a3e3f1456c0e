#include "libclient/stream/reserve.h"

#include "libclient/comm/failure.h"
#include "libclient/comm/wait.h"
#include "libclient/gpu/sync_points.h"
#include "libclient/progress/progress.h"

/* The streams' calls may be behind ones that the host drives. */
static bool some_sync_point_is_free(void *comm)
{
    while (comm_progress(comm))
        continue;
    return sync_points_reap(comm, true);
}

coll_status reserve_sync_point(struct coll_comm *comm, uint32_t *sync_point, struct error *err)
{
    if (sync_point_take(comm, sync_point, err) || *sync_point != NO_SYNC_POINT)
        return comm->streams.sync_points ? COLL_OK : err->status;
    if (!sync_points_will_return(comm))
        return error_set(err, COLL_ERR_LIMIT,
                         "a communicator can have at most %d grouped calls under way",
                         SHM_SYNC_POINTS);
    if (!comm_await(comm, some_sync_point_is_free, comm, UINT64_MAX, false))
        return comm_verdict(comm, err);
    return sync_point_take(comm, sync_point, err);
}

coll_status reserve_captured_sync_point(struct call *call, struct capture *capture,
                                        uint32_t *sync_point, struct error *err)
{
    struct coll_comm *comm = call->comm;
    if (comm->streams.calls_in_graphs == MAX_CAPTURED_CALLS)
        return error_set(err, COLL_ERR_LIMIT, "live graphs may hold at most %d of its calls",
                         MAX_CAPTURED_CALLS);
    if (capture_tie(call, err))
        return err->status;
    *sync_point = capture_next_sync_point(call);
    if (*sync_point == NO_SYNC_POINT && reserve_sync_point(comm, sync_point, err))
        return err->status;
    capture->calls++;
    comm->streams.calls_in_graphs++;
    return COLL_OK;
}
