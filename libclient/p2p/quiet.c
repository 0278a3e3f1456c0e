#include "libclient/p2p/quiet.h"

#include "libclient/comm/wait.h"
#include "libclient/gpu/replay_order.h"
#include "libclient/gpu/sync_points.h"
#include "libclient/p2p/enqueue.h"

#include <collclient_private.h>

/* A seeker comes within a poll. One that does not is busy elsewhere, and gets no loan for a while.
 */
#define LONGEST_LOAN (5 * QUIET_POLL)
#define PAUSE_AFTER_VAIN_LOAN (1 * SECOND)
/* Looking asks the driver, so not every call of a busy process does. */
#define PAUSE_AFTER_LOOK (1 * MILLISECOND)
/* A holder may want a lock of the thread that waits for it. */
#define LONGEST_HOLD (1 * SECOND)
#define HOLD_POLL_US 100

struct quiet_threads quiet_threads;
static _Atomic uint64_t lend_after;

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
    if (comm->was_captured && !quiet_threads.lenders)
        return false;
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

static void quiet_count(_Atomic int *threads, bool *is_counted, bool counts)
{
    *threads += counts - *is_counted;
    *is_counted = counts;
}

/* It holds before it looks, so no call starts and no lender leaves behind its back. */
bool quiet_reach(struct quiet_wait *wait)
{
    quiet_count(&quiet_threads.seekers, &wait->seeks, true);
    quiet_count(&quiet_threads.holders, &wait->holds, true);
    quiet_count(&quiet_threads.holders, &wait->holds, process_is_quiet());
    return wait->holds;
}

void quiet_end(struct quiet_wait *wait)
{
    quiet_count(&quiet_threads.holders, &wait->holds, false);
    quiet_count(&quiet_threads.seekers, &wait->seeks, false);
}

void colld_lend_begin(void)
{
    quiet_threads.lenders++;
}

/* Calls wait for a holder by themselves, so only a graph needs this wait. */
void colld_lend_end(void)
{
    quiet_threads.lenders--;
    for (uint64_t end = clock_now() + LONGEST_HOLD;
         process_has_captured && quiet_is_held() && clock_now() < end;)
        usleep(HOLD_POLL_US);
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

/* Returns false if the deadline passes first, or all have failed. */
static bool rest_take(struct rest rest, uint64_t deadline)
{
    bool is_over = false;
    for (size_t i = 0; i < rest.count && !is_over; i++)
        is_over = comm_await(rest.comms[i], rest_is_over, &rest, deadline, false);
    for (size_t i = 0; i < rest.count; i++)
        quiet_end_rest(rest.comms[i]);
    return is_over;
}

static bool nobody_holds(UNUSED void *context)
{
    return !quiet_is_held();
}

static bool loan_is_useless(UNUSED void *context)
{
    return !quiet_threads.seekers || (!quiet_is_held() && !process_is_quiet());
}

static void loan_give(struct coll_comm *const *comms, size_t count)
{
    bool has_ended =
        rest_take((struct rest){comms, count, loan_is_useless, NULL}, clock_now() + LONGEST_LOAN);
    lend_after = clock_now() + (has_ended ? PAUSE_AFTER_LOOK : PAUSE_AFTER_VAIN_LOAN);
}

void quiet_await(struct coll_comm *comm, bool (*holds)(void *context), void *context,
                 uint64_t deadline)
{
    colld_lend_begin();
    rest_take((struct rest){&comm, 1, holds, context}, deadline);
    loan_give(&comm, 1);
    colld_lend_end();
}

void quiet_respect(struct coll_comm *const *comms, size_t count)
{
    if (quiet_threads.seekers && clock_now() >= lend_after) {
        quiet_threads.lenders++;
        loan_give(comms, count);
        quiet_threads.lenders--;
    }
    while (quiet_is_held() &&
           rest_take((struct rest){comms, count, nobody_holds, NULL}, UINT64_MAX))
        continue;
}

void quiet_begin_launches(struct coll_comm *comm)
{
    comm_lock(comm);
    quiet_respect(&comm, 1);
    comm->streams.calls_starting++;
    comm_unlock(comm);
}

void quiet_end_launches(struct coll_comm *comm)
{
    comm_lock(comm);
    comm->streams.calls_starting--;
    comm_unlock(comm);
}
