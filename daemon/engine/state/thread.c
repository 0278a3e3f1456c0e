#include "daemon/engine/state/thread.h"

#include <sys/epoll.h>

struct engine_thread engine_thread;

bool engine_thread_add(struct engine_comm *comm)
{
    engine_thread.comm_count++;
    comm->schedule.account = comm->rank_map->account;
    list_append(&engine_thread.awake, &comm->schedule.in_awake);
    /* Edge-triggered and never read, so no client can make the engine block on it. */
    struct epoll_event event = {.events = EPOLLIN | EPOLLET, .data.ptr = comm};
    return !epoll_ctl(engine_thread.doorbells, EPOLL_CTL_ADD, comm->rank_map->doorbell, &event);
}

void engine_thread_remove(struct engine_comm *comm)
{
    struct account *account = comm->rank_map->account;
    if (account->engine.heaviest_id == comm->rank_map->id)
        account->engine.heaviest = 0;
    engine_thread.comm_count--;
    list_remove(&comm->schedule.in_awake);
    epoll_ctl(engine_thread.doorbells, EPOLL_CTL_DEL, comm->rank_map->doorbell, NULL);
}

void engine_thread_wake(struct engine_comm *comm)
{
    comm->schedule.idle_since = 0;
    if (!list_empty(&comm->schedule.in_awake))
        return;
    engine_thread.parked--;
    list_append(&engine_thread.awake, &comm->schedule.in_awake);
    atomic_store(&comm->shm->header->daemon_asleep, 0);
}
