#include "libclient/gpu/sync_points.h"

#include "libclient/comm/wait.h"

struct sync_points {
    struct list free, in_use;
    uint32_t used; /* those beyond were never touched */
    struct client_device *pinned_for;
    struct enqueued_call {
        struct list node;
        const struct op_queue *op_queue;
        uint64_t ticket, mark;
    } enqueued[SHM_SYNC_POINTS];
};

static struct sync_point *sync_point_of(const struct coll_comm *comm,
                                        const struct enqueued_call *call)
{
    return shm_sync_point(&comm->shm, comm->member,
                          (uint32_t)(call - comm->streams.sync_points->enqueued));
}

/* The daemon releases the sync point before it retires the ticket, so a zero is the stream's. */
static bool enqueued_call_has_passed(const struct coll_comm *comm, const struct enqueued_call *call)
{
    return (int64_t)(atomic_load(&call->op_queue->head->retired) - call->ticket) > 0 &&
           !atomic_load(&sync_point_of(comm, call)->go.value);
}

bool sync_points_reap(struct coll_comm *comm, bool thoroughly)
{
    struct sync_points *sync_points = comm->streams.sync_points;
    list_for_each(struct enqueued_call, call, &sync_points->in_use, node) {
        if (enqueued_call_has_passed(comm, call))
            sync_point_return(comm, (uint32_t)(call - sync_points->enqueued));
        else if (!thoroughly)
            break;
    }
    return !list_empty(&sync_points->free);
}

bool sync_points_will_return(const struct coll_comm *comm)
{
    return !list_empty(&comm->streams.sync_points->in_use);
}

bool sync_points_are_idle(struct coll_comm *comm)
{
    if (!comm->streams.sync_points)
        return true;
    sync_points_reap(comm, false);
    /* A call that is still being put on its stream shows only as a request. */
    return !sync_points_will_return(comm) &&
           atomic_load(&comm->rank_block->accepted) == atomic_load(&comm->rank_block->submitted);
}

static coll_status sync_points_create(struct coll_comm *comm, struct error *err)
{
    if (comm->streams.sync_points)
        return COLL_OK;
    if (!(comm->streams.sync_points = malloc(sizeof *comm->streams.sync_points)))
        return error_set(err, COLL_ERR_NO_MEMORY, "out of memory");
    memset(comm->streams.sync_points, 0, offsetof(struct sync_points, enqueued));
    list_init(&comm->streams.sync_points->free);
    list_init(&comm->streams.sync_points->in_use);
    return COLL_OK;
}

coll_status sync_point_take(struct coll_comm *comm, uint32_t *sync_point, struct error *err)
{
    if (sync_points_create(comm, err))
        return err->status;
    struct sync_points *sync_points = comm->streams.sync_points;
    if (!list_empty(&sync_points->free) ||
        sync_points_reap(comm, sync_points->used == SHM_SYNC_POINTS)) {
        *sync_point = (uint32_t)(list_first(&sync_points->free, struct enqueued_call, node) -
                                 sync_points->enqueued);
        list_remove(&sync_points->enqueued[*sync_point].node);
    } else if (sync_points->used < SHM_SYNC_POINTS) {
        *sync_point = sync_points->used++;
        atomic_store(&comm->rank_block->sync_points_used, sync_points->used);
        list_init(&sync_points->enqueued[*sync_point].node);
    } else {
        *sync_point = NO_SYNC_POINT;
    }
    return COLL_OK;
}

void sync_point_return(struct coll_comm *comm, uint32_t sync_point)
{
    struct list *node = &comm->streams.sync_points->enqueued[sync_point].node;
    list_remove(node);
    list_append(comm->streams.sync_points->free.next, node);
}

void sync_point_return_later(struct coll_comm *comm, uint32_t sync_point,
                             const struct op_queue *op_queue, uint64_t ticket)
{
    struct enqueued_call *call = &comm->streams.sync_points->enqueued[sync_point];
    call->op_queue = op_queue;
    call->ticket = ticket;
    call->mark = ++comm->streams.calls_enqueued;
    list_append(&comm->streams.sync_points->in_use, &call->node);
}

bool sync_points_passed(const struct coll_comm *comm, uint64_t after, uint64_t until)
{
    if (!comm->streams.sync_points)
        return true;
    list_for_each(struct enqueued_call, call, &comm->streams.sync_points->in_use, node) {
        if (call->mark > until)
            break;
        if (call->mark > after && !enqueued_call_has_passed(comm, call))
            return false;
    }
    return true;
}

coll_status sync_points_map(struct coll_comm *comm, struct client_device *device, struct error *err)
{
    if (sync_points_create(comm, err))
        return err->status;
    if (comm->streams.mapped_sync_points)
        return COLL_OK;
    void *mapped;
    int error = device->driver->host_register(shm_sync_point(&comm->shm, comm->member, 0),
                                              comm->shm.gpu_section_bytes, &mapped);
    if (device_check(device, error, "pin the communicator's shared memory", err))
        return err->status;
    comm->streams.sync_points->pinned_for = device;
    comm->streams.mapped_sync_points = mapped;
    return COLL_OK;
}

coll_status halted_map(struct coll_comm *comm, struct client_device *device, struct error *err)
{
    if (comm->streams.mapped_halted)
        return COLL_OK;
    if (sync_points_map(comm, device, err))
        return err->status;
    struct shm_header *mapped;
    int error =
        device->driver->host_register(comm->shm.header, (size_t)getpagesize(), (void **)&mapped);
    if (!error)
        comm->streams.mapped_halted = (uint32_t *)&mapped->halted;
    return device_check(device, error, "pin the communicator's shared memory", err);
}

static bool sync_points_have_arrival(const struct coll_comm *comm)
{
    for (uint32_t sync_point = 0; sync_point < comm->streams.sync_points->used; sync_point++)
        if (atomic_load(&shm_sync_point(&comm->shm, comm->member, sync_point)->arrived))
            return true;
    return false;
}

bool sync_points_hold_a_stream(const struct coll_comm *comm)
{
    return comm->streams.sync_points && !shm_halted(&comm->shm) && sync_points_have_arrival(comm);
}

static bool sync_points_have_release(const struct coll_comm *comm)
{
    for (uint32_t sync_point = 0; sync_point < comm->streams.sync_points->used; sync_point++)
        if (atomic_load(&shm_sync_point(&comm->shm, comm->member, sync_point)->go.value))
            return true;
    return false;
}

static bool queue_head_is_taken(const struct coll_comm *comm)
{
    list_for_each(struct op_queue, op_queue, &comm->op_queues.all, in_comm)
        if (atomic_load(&op_queue->head->taken))
            return true;
    return false;
}

/*
 * A replay is visible only once it has arrived: first at its sync point, then in its queue head,
 * and then at its sync point again. The checks go in that order, so that they cannot miss it.
 */
static bool streams_have_passed(void *context)
{
    struct coll_comm *comm = context;
    sync_points_reap(comm, false);
    if (!list_empty(&comm->streams.sync_points->in_use) || sync_points_have_arrival(comm))
        return false;
    return !queue_head_is_taken(comm) && !sync_points_have_release(comm);
}

bool sync_points_await_only_daemon(const struct coll_comm *comm)
{
    return comm->streams.mapped_sync_points && !shm_halted(&comm->shm) &&
           !sync_points_have_arrival(comm) && queue_head_is_taken(comm) &&
           !sync_points_have_release(comm);
}

bool sync_points_await_streams(struct coll_comm *comm, uint64_t deadline)
{
    return !comm->streams.mapped_sync_points ||
           comm_await(comm, streams_have_passed, comm, deadline, false);
}

/* Unpinning waits for the streams, so none may still wait here. */
void sync_points_unpin(struct coll_comm *comm)
{
    struct sync_points *sync_points = comm->streams.sync_points;
    if (!sync_points || !comm->streams.mapped_sync_points)
        return;
    struct sync_point *first = shm_sync_point(&comm->shm, comm->member, 0);
    for (uint32_t sync_point = 0; sync_point < sync_points->used; sync_point++)
        atomic_store(&first[sync_point].go.failed, 1);
    DEVICE_GUARD(guard, sync_points->pinned_for);
    if (!guard.error)
        guard.driver->host_unregister(first);
    if (!guard.error && comm->streams.mapped_halted)
        guard.driver->host_unregister(comm->shm.header);
    comm->streams.mapped_sync_points = NULL;
    comm->streams.mapped_halted = NULL;
}

coll_status sync_points_renew(struct coll_comm *comm, struct error *err)
{
    struct sync_points *sync_points = comm->streams.sync_points;
    for (uint32_t sync_point = 0; sync_point < sync_points->used; sync_point++)
        sync_point_return(comm, sync_point);
    list_for_each(struct op_queue, op_queue, &comm->op_queues.all, in_comm)
        for (uint32_t i = 0; i < op_queue->replay_order.sync_point_count; i++)
            list_remove(&sync_points->enqueued[op_queue->replay_order.sync_points[i]].node);
    atomic_store(&comm->rank_block->sync_points_used, sync_points->used);
    DEVICE_GUARD(guard, sync_points->pinned_for);
    return guard.error ? device_check(sync_points->pinned_for, guard.error, "use the GPU", err)
                       : sync_points_map(comm, sync_points->pinned_for, err);
}

void sync_points_clear(struct coll_comm *comm)
{
    sync_points_unpin(comm);
    free(comm->streams.sync_points);
    comm->streams.sync_points = NULL;
}
