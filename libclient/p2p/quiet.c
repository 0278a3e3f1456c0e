#include "libclient/p2p/quiet.h"

#include "libclient/comm/wait.h"
#include "libclient/gpu/replay_order.h"
#include "libclient/gpu/sync_points.h"
#include "libclient/p2p/enqueue.h"

#define FIRST_PATIENCE (5 * MILLISECOND)
#define LONGEST_PATIENCE (5 * SECOND)
#define PAUSE_OVER_PATIENCE 100

static bool host_has_launched(const struct coll_comm *comm)
{
    list_for_each(struct op_queue, op_queue, &comm->op_queues.active, in_active)
        if (list_first(&op_queue->calls, struct call, in_queue)->kernel.launched)
            return true;
    return false;
}

static bool comm_uses_gpu(const struct coll_comm *comm)
{
    return comm->device || comm->streams.mapped_sync_points;
}

/* It is locked. A failed kernel writes no serial. */
static bool comm_is_quiet(struct coll_comm *comm)
{
    if (comm->p2p && (host_has_launched(comm) || !p2p_is_idle(comm) ||
                      !(shm_halted(&comm->shm) || p2p_passed(comm, UINT64_MAX))))
        return false;
    return replay_orders_are_idle(comm) && (comm->failure.released || sync_points_are_idle(comm));
}

static bool comm_seems_quiet(struct coll_comm *comm)
{
    if (comm->rests || !comm_uses_gpu(comm))
        return true;
    if (!comm_try_lock(comm))
        return false;
    bool is_quiet = comm_is_quiet(comm);
    comm_unlock(comm);
    return is_quiet;
}

/* A thread that waits for the quiet may hold the other lock of the list. */
static bool client_is_quiet(struct coll_client *client)
{
    bool is_quiet = true;
    pthread_mutex_lock(&client->reattach.lock);
    list_for_each(struct coll_comm, comm, &client->comms, node)
        is_quiet = is_quiet && comm_seems_quiet(comm);
    pthread_mutex_unlock(&client->reattach.lock);
    return is_quiet;
}

static void quiet_hold(struct coll_client *client, struct quiet_wait *wait, bool holds)
{
    client->quiet_holders += holds - wait->holds;
    wait->holds = holds;
}

/* Calls are held back before it looks, so none starts behind its back. */
bool quiet_reach(struct coll_client *client, struct quiet_wait *wait)
{
    uint64_t now = clock_now();
    if (now >= wait->hold_at + wait->patience) {
        wait->patience = min_u64(max_u64(2 * wait->patience, FIRST_PATIENCE), LONGEST_PATIENCE);
        wait->hold_at = now + PAUSE_OVER_PATIENCE * wait->patience;
    }
    quiet_hold(client, wait, true);
    if (client_is_quiet(client))
        return true;
    quiet_hold(client, wait, now >= wait->hold_at);
    return false;
}

void quiet_end(struct coll_client *client, struct quiet_wait *wait)
{
    quiet_hold(client, wait, false);
    *wait = (struct quiet_wait){0};
}

void quiet_rest(struct coll_comm *comm)
{
    comm->rests = comm_uses_gpu(comm) && comm_is_quiet(comm);
}

struct rest {
    struct coll_comm *comm;
    bool (*holds)(void *context);
    void *context;
};

static bool rest_is_over(void *context)
{
    const struct rest *rest = context;
    quiet_rest(rest->comm);
    return rest->holds(rest->context);
}

void quiet_await(struct coll_comm *comm, bool (*holds)(void *context), void *context,
                 uint64_t deadline)
{
    comm_await(comm, rest_is_over, &(struct rest){comm, holds, context}, deadline, false);
    quiet_end_rest(comm);
}

static bool nobody_holds(void *client)
{
    return !quiet_is_held(client);
}

void quiet_respect(struct coll_comm *comm)
{
    while (quiet_is_held(comm->client) && !shm_halted(&comm->shm))
        quiet_await(comm, nobody_holds, comm->client, UINT64_MAX);
}
