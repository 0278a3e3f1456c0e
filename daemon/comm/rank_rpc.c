#include "daemon/comm/rank_rpc.h"

#include "base/text.h"
#include "daemon/comm/kernel_check.h"
#include "daemon/comm/reattach.h"
#include "daemon/comm/stall.h"
#include "daemon/session/memory.h"

/* Refuses the RPC if there is none. */
static struct membership *membership_for(struct session *session, uint64_t rpc_id, uint64_t handle)
{
    struct membership *membership = membership_find(session, handle);
    if (!membership)
        session_refuse(session, rpc_id,
                       &(struct error){COLL_ERR_INVALID, "the client has no such communicator"});
    return membership;
}

static void acknowledge(struct session *session, uint64_t rpc_id)
{
    session_reply(session, rpc_id, &(Colld__Reply)COLLD__REPLY__INIT, NULL, 0);
}

static void membership_report(struct membership *membership, const Colld__Report *report)
{
    struct communicator *communicator = membership->communicator;
    if (report->status == COLL_OK) {
        kernel_check(communicator, membership->member, report->op_queue);
        return;
    }
    if (!*report->text) {
        /* Only a rank's first time-out is passed on, since other jobs share the connection. */
        if (engine_comm_first_timeout(communicator->engine_comm, membership->member))
            stall_time_out(communicator, membership->member, report->op_queue, report->timeout_ms);
        return;
    }
    struct error said, err;
    error_from_peer(&said, report->status, report->text);
    error_format(&err, said.status, "\"%s\": ", communicator->rank_map.name);
    rank_map_describe(&communicator->rank_map, membership->rank, err.text, sizeof err.text);
    text_append(err.text, sizeof err.text, " %s", said.text);
    communicator_fail(communicator, &err, true);
}

void rank_rpc_leave(struct session *session, uint64_t rpc_id, const Colld__Leave *leave)
{
    struct membership *membership = membership_for(session, rpc_id, leave->handle);
    if (!membership)
        return;
    membership_end(membership, false);
    acknowledge(session, rpc_id);
}

void rank_rpc_submit(struct session *session, uint64_t rpc_id, const Colld__Submit *submit)
{
    struct membership *membership = membership_for(session, rpc_id, submit->handle);
    if (!membership)
        return;
    struct engine_call *call =
        engine_comm_decode_call(membership->communicator->engine_comm, membership->member, submit);
    /* In between, so that the call is the last to hold them. */
    const Colld__Buffer *buffers[SIDE_COUNT] = {submit->input, submit->output};
    for (int side = 0; side < SIDE_COUNT; side++)
        if (submit->flags & request_releases(side) && buffers[side])
            memory_withdraw(session, buffers[side]->region);
    if (call)
        engine_comm_post_call(call);
    acknowledge(session, rpc_id);
}

void rank_rpc_forget(struct session *session, uint64_t rpc_id, const Colld__Forget *forget)
{
    struct membership *membership = membership_for(session, rpc_id, forget->handle);
    if (!membership)
        return;
    engine_comm_post_forget(membership->communicator->engine_comm, membership->member,
                            forget->sync_point, forget->id);
    acknowledge(session, rpc_id);
}

void rank_rpc_report(struct session *session, uint64_t rpc_id, const Colld__Report *report)
{
    struct membership *membership = membership_for(session, rpc_id, report->handle);
    if (!membership)
        return;
    membership_report(membership, report);
    acknowledge(session, rpc_id);
}

/* A communicator's ranks have one user, so they may see each other's memory. */
void rank_rpc_map_peer(struct session *session, uint64_t rpc_id, const Colld__MapPeer *map)
{
    const struct membership *membership = membership_find(session, map->handle);
    const struct rank_map *rank_map = membership ? &membership->communicator->rank_map : NULL;
    struct region *region = NULL;
    if (rank_map && map->member < rank_map->shm.members)
        region = region_find(map->region, rank_map->owners[map->member]);
    if (region && region->fd >= 0)
        memory_reply(session, rpc_id, region, true);
    else if (rank_map && map->member < rank_map->shm.members &&
             reattach_awaits(membership->communicator, map->member))
        session_refuse(session, rpc_id,
                       &(struct error){COLL_ERR_TIMEOUT, "its owner has not reattached yet"});
    else
        session_refuse(session, rpc_id,
                       &(struct error){COLL_ERR_PEER_LOST, "another rank's buffer is gone"});
    region_drop(region);
}
