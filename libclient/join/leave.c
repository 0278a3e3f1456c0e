#include "libclient/join/leave.h"

#include "libclient/call/call.h"
#include "libclient/comm/mapping.h"
#include "libclient/comm/release.h"
#include "libclient/comm/wait.h"
#include "libclient/direct/single_copy.h"
#include "libclient/gpu/capture.h"
#include "libclient/gpu/replay_order.h"
#include "libclient/gpu/sync_points.h"
#include "libclient/gpu/whole.h"
#include "libclient/p2p/enqueue.h"
#include "libclient/p2p/quiet.h"
#include "libclient/p2p/setup.h"
#include "libclient/p2p/watch.h"
#include "libclient/progress/progress.h"

#include <collclient_private.h>
#include <sched.h>

#define RETIRE_POLL (50 * MILLISECOND)

void comm_delist(struct coll_comm *comm)
{
    pthread_mutex_lock(&comm->client->comms_lock);
    pthread_mutex_lock(&comm->client->reattach.lock);
    list_remove(&comm->node);
    comm_set_reattaches(comm, false);
    if (comm->rank_block)
        comm->rank_block->departed = true;
    pthread_mutex_unlock(&comm->client->reattach.lock);
    pthread_mutex_unlock(&comm->client->comms_lock);
}

static void comm_depart(struct coll_comm *comm)
{
    if (comm->departed)
        return;
    comm->departed = true;
    comm_delist(comm);
    Colld__Leave leave = COLLD__LEAVE__INIT;
    leave.handle = comm_handle(comm);
    if (leave.handle)
        client_send(comm->client, RPC(LEAVE), &leave, NULL);
}

static bool gpu_is_idle(struct coll_comm *comm)
{
    return (!comm->p2p || p2p_is_idle(comm)) && replay_orders_are_idle(comm);
}

/* Freeing would wait for the kernels too, but could not tell a failed one that a peer has exited.
 */
static void kernels_end(struct coll_comm *comm)
{
    shm_release_streams(&comm->shm, comm->member); /* for a replay that starts now */
    for (; shm_halted(&comm->shm) && !gpu_is_idle(comm); usleep(QUIET_POLL / MICROSECOND))
        release_note_exits(comm);
    shm_note_exit(&comm->shm, comm->member); /* No lock tells the ranks of this process. */
}

void comm_strip(struct coll_comm *comm, bool keeps_graphs)
{
    if (comm->p2p)
        kernels_end(comm);
    if (keeps_graphs) {
        p2p_disconnect(comm);
        sync_points_unpin(comm);
    } else {
        captures_clear(comm);
        p2p_clear(comm);
        sync_points_clear(comm);
        side_streams_clear(&comm->streams.side_streams);
        replay_orders_clear(comm);
        whole_clear(comm);
        op_queues_clear(comm);
        plan_cache_clear(&comm->plans);
    }
    anchor_close(comm);
    comm->anchor.tried = false;
    scratch_pools_clear(comm);
    mappings_clear(comm);
}

void comm_free(struct coll_comm *comm)
{
    while (comm->other_threads) /* such as one whose abort made this thread leave */
        sched_yield();
    comm_depart(comm);
    list_for_each(struct attachment, attachment, &comm->attachments, node)
        attachment->destroy(attachment);
    calls_clear(comm);
    comm_strip(comm, false);
    shm_unmap(&comm->shm);
    presence_end(comm->presence);
    close_fd(&comm->doorbell);
    close_fd(&comm->net_doorbell);
    placement_clear(&comm->placement);
    free(comm->op_queues.by_number);
    free(comm->saved_inbox);
    free(comm->local_ranks);
    free(comm->global_ranks);
    free(comm);
}

static bool launches_have_ended(void *context)
{
    struct coll_comm *comm = context;
    return (!comm->p2p || !p2p_watch(comm)) && gpu_is_idle(comm);
}

void comm_flush(struct coll_comm *comm)
{
    if (comm->departed)
        return;
    comm_lock(comm);
    comm_drive(comm, NULL);
    comm_await(comm, launches_have_ended, comm, UINT64_MAX, false);
    sync_points_await_streams(comm, UINT64_MAX);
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

/* The daemon retires a call after its stream has moved on, which a busy one may be slow to do. */
static bool streams_have_finished(struct coll_comm *comm)
{
    uint64_t deadline = clock_now() + rpc_patience(&comm->client->rpc);
    for (bool retiring = true; retiring && clock_now() < deadline;) {
        retiring = sync_points_await_only_daemon(comm);
        if (sync_points_await_streams(comm, clock_now() + RETIRE_POLL))
            return true;
    }
    return false;
}

/* The driver is asked last, since another thread may hold it up while a stream is stuck. */
int colld_comm_depart(coll_comm *comm, int is_exiting)
{
    if (comm->client->inherited || shm_halted(&comm->shm))
        return false;
    comm_lock(comm);
    bool finished = (!comm->p2p || (p2p_passed(comm, UINT64_MAX) && !p2p_watch(comm))) &&
                    !comm_is_busy(comm) && streams_have_finished(comm) &&
                    (is_exiting || replay_orders_are_idle(comm));
    comm_unlock(comm);
    if (finished)
        comm_depart(comm);
    return finished;
}

/* Its own kernels may be behind other work for long, so nothing is held back until they end. */
static void comm_discard(struct coll_comm *comm, struct quiet_wait *wait)
{
    release_end_hold(comm);
    comm_flush(comm);
    comm_depart(comm);
    if (comm->p2p)
        kernels_end(comm);
    while ((comm->p2p || comm->streams.mapped_sync_points) && !quiet_reach(wait)) {
        release_note_exits(comm);
        usleep(QUIET_POLL / MICROSECOND);
    }
    comm_free(comm);
}

void colld_comm_discard(coll_comm *comm, void (*free_more)(void *context), void *context)
{
    struct quiet_wait wait = {0};
    if (comm && !comm->client->inherited)
        comm_discard(comm, &wait);
    if (free_more)
        free_more(context);
    quiet_end(&wait);
}
