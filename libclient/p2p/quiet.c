#include "libclient/p2p/quiet.h"

#include "libclient/comm/wait.h"
#include "libclient/gpu/replay_order.h"
#include "libclient/gpu/sync_points.h"
#include "libclient/p2p/enqueue.h"

#define FIRST_PATIENCE (5 * MILLISECOND)
#define LONGEST_PATIENCE (5 * SECOND)
#define PAUSE_OVER_PATIENCE 100
#define LAUNCH_US 200

_Atomic int quiet_holders;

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
    if (comm->streams.calls_starting)
        return false;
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

static bool process_is_quiet(void)
{
    bool is_quiet = true;
    pthread_mutex_lock(&clients_lock);
    list_for_each(struct coll_client, client, &clients, node)
        is_quiet = is_quiet && (client->inherited || client_is_quiet(client));
    pthread_mutex_unlock(&clients_lock);
    return is_quiet;
}

static void quiet_hold(struct quiet_wait *wait, bool holds)
{
    quiet_holders += holds - wait->holds;
    wait->holds = holds;
}

/* Calls are held back before it looks, so none starts behind its back. */
bool quiet_reach(struct quiet_wait *wait)
{
    if (wait->has_reached) /* The last unmapping may have held up a graph's launch. */
        usleep(LAUNCH_US);
    uint64_t now = clock_now();
    if (now >= wait->hold_at + wait->patience) {
        wait->patience = min_u64(max_u64(2 * wait->patience, FIRST_PATIENCE), LONGEST_PATIENCE);
        wait->hold_at = now + PAUSE_OVER_PATIENCE * wait->patience;
    }
    quiet_hold(wait, true);
    wait->has_reached = process_is_quiet();
    quiet_hold(wait, wait->has_reached || now >= wait->hold_at);
    return wait->has_reached;
}

void quiet_end(struct quiet_wait *wait)
{
    quiet_hold(wait, false);
    *wait = (struct quiet_wait){0};
}

void quiet_rest(struct coll_comm *comm)
{
    comm->rests = comm_uses_gpu(comm) && comm_is_quiet(comm);
}

struct rest {
    struct coll_comm *const *comms;
    size_t count;
    bool (*holds)(void *context);
    void *context;
};

static bool rest_is_over(void *context)
{
    const struct rest *rest = context;
    for (size_t i = 0; i < rest->count; i++)
        quiet_rest(rest->comms[i]);
    return rest->holds(rest->context);
}

static void rest_take(struct rest *rest, struct coll_comm *awaited, uint64_t deadline)
{
    comm_await(awaited, rest_is_over, rest, deadline, false);
    for (size_t i = 0; i < rest->count; i++)
        quiet_end_rest(rest->comms[i]);
}

void quiet_await(struct coll_comm *comm, bool (*holds)(void *context), void *context,
                 uint64_t deadline)
{
    rest_take(&(struct rest){&comm, 1, holds, context}, comm, deadline);
}

static bool nobody_holds(UNUSED void *context)
{
    return !quiet_is_held();
}

void quiet_respect(struct coll_comm *const *comms, size_t count)
{
    for (size_t i = 0; i < count && quiet_is_held();) {
        if (shm_halted(&comms[i]->shm))
            i++;
        else
            rest_take(&(struct rest){comms, count, nobody_holds, NULL}, comms[i], UINT64_MAX);
    }
}
