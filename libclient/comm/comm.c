#include "libclient/comm/comm.h"

#include <sys/eventfd.h>

void comm_set_reattaches(struct coll_comm *comm, bool reattaches)
{
    comm->client->reattach.comms += (uint32_t)reattaches - comm->reattaches;
    comm->reattaches = reattaches;
}

void comm_lock(struct coll_comm *comm)
{
    if (!pthread_mutex_trylock(&comm->lock))
        return;
    comm->lock_wanted = true;
    pthread_mutex_lock(&comm->lock);
    comm->lock_wanted = false;
}

bool comm_try_lock(struct coll_comm *comm)
{
    return !comm->lock_wanted && !pthread_mutex_trylock(&comm->lock);
}

void comm_unlock(struct coll_comm *comm)
{
    bool busy = comm_is_busy(comm);
    atomic_store_explicit(&comm->needs_progress_thread, busy, memory_order_relaxed);
    pthread_mutex_unlock(&comm->lock);
    if (busy)
        client_wake_progress_thread(comm->client);
}

void comm_wake_daemon(struct coll_comm *comm)
{
    atomic_thread_fence(memory_order_seq_cst);
    if (atomic_load_explicit(&comm->shm.header->daemon_asleep, memory_order_relaxed))
        eventfd_write(comm->doorbell, 1);
}

void comm_wake_network(const struct coll_comm *comm, const struct net_queue *queue)
{
    atomic_thread_fence(memory_order_seq_cst);
    if (__atomic_load_n(&queue->asleep, __ATOMIC_RELAXED))
        eventfd_write(comm->net_doorbell, 1);
}

void comm_ask_about_leaves(struct coll_comm *comm, uint32_t *seen)
{
    uint32_t leaves = atomic_load(&comm->shm.header->leaves);
    if (leaves == *seen)
        return;
    *seen = leaves;
    atomic_store(&comm->rank_block->asks_about_leaves, 1);
    comm_wake_daemon(comm);
}

static int compare_ranks(const void *left, const void *right)
{
    uint32_t a = *(const uint32_t *)left, b = *(const uint32_t *)right;
    return (a > b) - (a < b);
}

uint32_t comm_member_of(const struct coll_comm *comm, uint32_t rank)
{
    const uint32_t *found =
        bsearch(&rank, comm->local_ranks, comm->shm.members, sizeof rank, compare_ranks);
    return found ? (uint32_t)(found - comm->local_ranks) : UINT32_MAX;
}
