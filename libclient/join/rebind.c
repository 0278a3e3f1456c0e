#include "libclient/join/rebind.h"

#include "libclient/comm/failure.h"
#include "libclient/gpu/capture.h"
#include "libclient/gpu/sync_points.h"
#include "libclient/gpu/whole.h"
#include "libclient/join/join.h"
#include "libclient/join/leave.h"
#include "libclient/p2p/setup.h"
#include "libclient/proxy/submit.h"

#include <sched.h>
#include <sys/mman.h>

#define SWAP(field)                                                                                \
    do {                                                                                           \
        char held[sizeof(__typeof__(comm->field))];                                                \
        memcpy(held, &comm->field, sizeof held);                                                   \
        memcpy(&comm->field, &formed->field, sizeof held);                                         \
        memcpy(&formed->field, held, sizeof held);                                                 \
    } while (0)

bool comm_has_graphs(struct coll_comm *comm)
{
    comm_lock(comm);
    captures_sweep(comm);
    bool has = !list_empty(&comm->streams.captures) || !list_empty(&comm->streams.untied_captures);
    comm_unlock(comm);
    return has;
}

static bool placement_is_same(const struct coll_comm *comm, const struct coll_comm *formed)
{
    return comm->nodes == formed->nodes &&
           (comm->nodes == 1 || !memcmp(comm->placement.node_of, formed->placement.node_of,
                                        comm->size * sizeof *comm->placement.node_of));
}

static bool segment_move(struct shm *from, const struct shm *to)
{
    if (mremap(from->header, from->bytes, to->bytes, MREMAP_MAYMOVE | MREMAP_FIXED, to->header) ==
        MAP_FAILED)
        return false;
    from->header = NULL;
    return true;
}

/* Afterwards `formed` has the old membership, and leaves it. */
static void memberships_swap(struct coll_comm *comm, struct coll_comm *formed)
{
    SWAP(handle);
    SWAP(id);
    comm->generation = atomic_exchange(&formed->generation, comm->generation);
    SWAP(presence);
    SWAP(member);
    SWAP(nodes);
    SWAP(placement);
    SWAP(local_ranks);
    SWAP(global_ranks);
    SWAP(direct);
    SWAP(gpus_shared);
    SWAP(has_gpus);
    SWAP(all_on_gpus);
    SWAP(round_bytes);
    SWAP(doorbell);
    SWAP(net_doorbell);
    SWAP(home);
    SWAP(params.coordinator);
    SWAP(params.name);
    SWAP(params.description);
    if (formed->shm.header)
        SWAP(shm);
    comm->rank_block = &comm->shm.rank_blocks[comm->member];
    comm->calls.refused = comm->net_commands = comm->net_accepted = 0;
    comm->requests = 0;
    formed->rank_block = NULL; /* The old segment may be gone. */
    comm->splits = 0;
    comm->in_doubt = false;
    comm->failure.err.status = COLL_OK;
    comm->failure.halted_at = 0;
    comm->failure.verdict_by = 0;
    comm->failure.released = false;
    comm->failure.aborted = false;
}

static bool membership_take(struct coll_comm *comm, struct coll_comm *formed, bool in_place)
{
    comm->shuts_out_threads = true;
    while (comm->other_threads)
        sched_yield();
    bool taken = !in_place || segment_move(&formed->shm, &comm->shm);
    if (taken)
        memberships_swap(comm, formed);
    comm->shuts_out_threads = false;
    return taken;
}

static coll_status graphs_restore(struct coll_comm *comm, const void *sync_points,
                                  const void *halted, struct error *err)
{
    if (sync_points_renew(comm, err) || (halted && halted_map(comm, comm->device, err)))
        return err->status;
    if ((comm->streams.mapped_sync_points != sync_points ||
         comm->streams.mapped_halted != halted) &&
        !list_empty(&comm->streams.captures))
        return error_set(err, COLL_ERR_UNSUPPORTED,
                         "the driver has moved pinned memory that graphs use; destroy them");
    list_for_each(struct op_queue, op_queue, &comm->op_queues.all, in_comm)
        if (op_queue_renew_rings(comm, op_queue, err) || whole_renew(comm, op_queue, err))
            return err->status;
    return p2p_reconnect(comm, err) || proxy_resubmit_graphs(comm, err) ? err->status : COLL_OK;
}

coll_status comm_rebind(struct coll_comm *comm, struct coll_comm *formed, struct error *err)
{
    bool graphs = comm_has_graphs(comm);
    if (graphs && !placement_is_same(comm, formed)) {
        error_format(err, COLL_ERR_UNSUPPORTED,
                     "its graphs were captured with other ranks on each node");
        comm_fail(formed, err);
        comm_free(formed);
        return err->status;
    }
    const void *sync_points = comm->streams.mapped_sync_points,
               *halted = comm->streams.mapped_halted;
    comm_delist(comm);
    comm_lock(comm);
    comm_strip(comm, graphs);
    coll_status status = membership_take(comm, formed, graphs)
                             ? COLL_OK
                             : error_set(err, COLL_ERR_NO_MEMORY, "out of memory");
    list_for_each(struct op_queue, op_queue, &comm->op_queues.all, in_comm)
        op_queue_restart(comm, op_queue);
    comm_unlock(comm);
    comm_free(formed);
    struct error lost;
    if (comm_enlist(comm, &lost))
        comm_halt(comm, &lost);
    comm_lock(comm);
    if (!status &&
        (graphs ? graphs_restore(comm, sync_points, halted, err) : p2p_set_up(comm, err)))
        status = comm_fail(comm, err);
    if (status && graphs)
        p2p_fail_graphs(comm);
    comm_unlock(comm);
    return status;
}
