#include "libclient/join/leave.h"

#include "libclient/call/call.h"
#include "libclient/comm/mapping.h"
#include "libclient/comm/release.h"
#include "libclient/comm/wait.h"
#include "libclient/gpu/capture.h"
#include "libclient/gpu/replay_order.h"
#include "libclient/gpu/sync_points.h"
#include "libclient/p2p/enqueue.h"
#include "libclient/p2p/setup.h"
#include "libclient/p2p/watch.h"
#include "libclient/progress/progress.h"

#include <sched.h>

void comm_free(struct coll_comm *comm)
{
    while (comm->other_threads) /* such as one whose abort made this thread leave */
        sched_yield();
    pthread_mutex_lock(&comm->client->comms_lock);
    list_remove(&comm->node);
    pthread_mutex_unlock(&comm->client->comms_lock);
    Colld__Leave leave = COLLD__LEAVE__INIT;
    leave.handle = comm->handle;
    if (comm->handle)
        client_send(comm->client, RPC(LEAVE), &leave, NULL);
    calls_clear(comm);
    captures_clear(comm);
    if (comm->p2p) /* A replay that starts now must end, since freeing waits for it. */
        shm_release_streams(&comm->shm, comm->member);
    p2p_clear(comm);
    sync_points_clear(comm);
    side_streams_clear(&comm->streams.side_streams);
    replay_orders_clear(comm);
    op_queues_clear(comm);
    mappings_clear(comm);
    shm_unmap(&comm->shm);
    close_fd(&comm->doorbell);
    free(comm->local_ranks);
    free(comm);
}

static bool kernels_have_ended(void *comm)
{
    return !p2p_watch(comm) && p2p_is_idle(comm);
}

static void comm_flush(struct coll_comm *comm)
{
    comm_lock(comm);
    comm_drive(comm, NULL);
    if (comm->p2p)
        comm_await(comm, kernels_have_ended, comm, UINT64_MAX, false);
    sync_points_await_streams(comm);
    comm_unlock(comm);
    release_await(comm);
}

coll_status coll_comm_flush(coll_comm *comm)
{
    if (comm_check(comm, "coll_comm_flush"))
        return COLL_ERR_INVALID;
    comm_flush(comm);
    return coll_comm_error(comm);
}

void comm_leave(struct coll_comm *comm)
{
    release_end_hold(comm);
    comm_flush(comm);
    comm_free(comm);
}

coll_status coll_comm_leave(coll_comm *comm)
{
    if (comm && comm_check(comm, "coll_comm_leave"))
        return COLL_ERR_INVALID;
    if (comm)
        comm_leave(comm);
    return COLL_OK;
}
