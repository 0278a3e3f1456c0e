#include "libclient/comm/release.h"

#include "libclient/comm/failure.h"
#include "libclient/comm/presence.h"
#include "libclient/comm/wait.h"

/* An idle hardware queue answers much sooner. */
#define PROBE_TIME (20 * MILLISECOND)

void release_add_hold(struct coll_comm *comm)
{
    atomic_fetch_add(&comm->rank_block->holds, 1);
}

static void release_prompt(struct coll_comm *comm)
{
    if (!shm_halted(&comm->shm))
        return;
    comm_wake_daemon(comm);
    if (!release_progress(comm, false))
        client_wake_progress_thread(comm->client);
}

void release_drop_hold(struct coll_comm *comm)
{
    atomic_fetch_sub(&comm->rank_block->holds, 1);
    release_prompt(comm);
}

void release_end_hold(struct coll_comm *comm)
{
    if (atomic_exchange(&comm->failure.holding, false))
        release_drop_hold(comm);
    else
        release_prompt(comm);
}

/*
 * A stream may share its hardware queue with the one that waits at the sync point, and then its
 * work would run only after the release. Returns whether this one runs now.
 */
static bool stream_is_free(struct coll_comm *comm, void *stream, uint32_t sync_point)
{
    const struct gpu_driver *driver = comm->device->driver;
    int error =
        driver->stream_write32(stream, &comm->streams.mapped_sync_points[sync_point].filled, 0);
    for (uint64_t end = clock_now() + PROBE_TIME;
         !error && driver->stream_query(stream) == GPU_NOT_READY; usleep(100))
        if (clock_now() > end)
            return false;
    return true;
}

/* A GPU that gives errors computes nothing more, so an error ends the request too. */
static void poison_request_carry_out(struct coll_comm *comm, uint32_t sync_point, uint32_t state)
{
    struct poison_request *request = shm_poison_request(&comm->shm, comm->member, sync_point);
    void *stream = NULL;
    DEVICE_GUARD(guard, comm->device);
    bool usable = !guard.error && !guard.driver->stream_create(&stream);
    if ((!usable || stream_is_free(comm, stream, sync_point)) &&
        atomic_compare_exchange_strong(&request->state, &state, POISON_BY_RANK)) {
        for (size_t i = 0; usable && i < ARRAY_SIZE(request->ranges); i++)
            if (request->ranges[i].count)
                guard.driver->memory_fill((char *)(uintptr_t)request->address +
                                              request->ranges[i].offset,
                                          UINT8_MAX, request->ranges[i].count, stream);
        if (usable)
            guard.driver->stream_synchronize(stream);
        shm_release_sync_point(&comm->shm, comm->member, sync_point);
    }
    if (usable)
        guard.driver->stream_destroy(stream);
}

static bool poison_request_is_orphaned(const struct coll_comm *comm, uint32_t state)
{
    if (state == POISON_BY_DAEMON)
        return comm_is_orphaned(comm) || rpc_daemon_has_exited(&comm->client->rpc);
    return state == POISON_REFUSED ||
           (state == POISON_DUE && (comm->client->lost || comm_is_orphaned(comm)));
}

/*
 * After an abort nothing is poisoned. The program knows of the failure, and an abort must free its
 * streams even if no hardware queue is free.
 */
static bool poison_requests_progress(struct coll_comm *comm, bool may_block)
{
    bool done = true;
    for (uint32_t sync_point = 0; sync_point < shm_sync_points_used(&comm->shm, comm->member);
         sync_point++) {
        struct poison_request *request = shm_poison_request(&comm->shm, comm->member, sync_point);
        uint32_t state = atomic_load(&request->state);
        bool orphaned = poison_request_is_orphaned(comm, state);
        if (orphaned && comm->failure.aborted) {
            if (atomic_compare_exchange_strong(&request->state, &state, POISON_BY_RANK))
                shm_release_sync_point(&comm->shm, comm->member, sync_point);
        } else if (orphaned && may_block &&
                   atomic_load(&shm_sync_point(&comm->shm, comm->member, sync_point)->arrived)) {
            poison_request_carry_out(comm, sync_point, state);
        }
        done &= !atomic_load(&request->state);
    }
    if (!done && may_block)
        rpc_heartbeat(&comm->client->rpc);
    return done;
}

/* Only the lock shows an exit: a rank that has hung up on the daemon may live on. */
void release_note_exits(const struct coll_comm *comm)
{
    if (!shm_halted(&comm->shm) || !comm->rank_block->gpu_placement)
        return;
    for (uint32_t member = 0; comm->presence && member < comm->shm.members; member++)
        if (!member_shares_process(comm, member) &&
            !shm_member_is_locked(comm->presence->fd, member, &(uint32_t){0}))
            shm_note_exit(&comm->shm, member);
}

bool release_progress(struct coll_comm *comm, bool may_block)
{
    if (may_block)
        release_note_exits(comm);
    if (!shm_halted(&comm->shm) || comm->failure.released ||
        atomic_load(&comm->rank_block->holds) || !comm->streams.mapped_sync_points)
        return true;
    if (!comm_daemon_has_let_go(comm, USE_GPU))
        return false;
    shm_release_streams(&comm->shm, comm->member);
    if (!poison_requests_progress(comm, may_block))
        return false;
    comm->failure.released = true;
    return true;
}

void release_await(struct coll_comm *comm)
{
    struct comm_wait wait = {0};
    while (!release_progress(comm, true))
        comm_pause(comm, &wait, UINT64_MAX, false);
}
