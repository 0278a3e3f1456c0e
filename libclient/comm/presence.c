#include "libclient/comm/presence.h"

#include "proto/shm.h"

#include <errno.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct list presences = {&presences, &presences};

static void presences_lock(void)
{
    pthread_mutex_lock(&lock);
}

static void presences_unlock(void)
{
    pthread_mutex_unlock(&lock);
}

static void watch_forks(void)
{
    pthread_atfork(presences_lock, presences_unlock, presences_unlock);
}

coll_status presence_begin(struct presence **presence, int *fd, uint64_t comm, uint32_t member,
                           struct error *err)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    if (!(*presence = malloc(sizeof **presence)))
        return error_set(err, COLL_ERR_NO_MEMORY, "out of memory");
    **presence = (struct presence){.fd = *fd, .comm = comm};
    *fd = -1;
    presences_lock();
    list_append(&presences, &(*presence)->node);
    presences_unlock();
    if (shm_lock_member((*presence)->fd, member))
        return COLL_OK;
    return error_set(err, COLL_ERR_NO_MEMORY, "cannot lock the communicator's shared memory: %s",
                     strerror(errno));
}

void presence_end(struct presence *presence)
{
    if (!presence)
        return;
    uint64_t comm = presence->comm;
    bool last = true;
    presences_lock();
    presence->ended = true;
    list_for_each(struct presence, other, &presences, node)
        last &= other->comm != comm || other->ended;
    list_for_each(struct presence, other, &presences, node) {
        if (last && other->comm == comm) {
            list_remove(&other->node);
            close(other->fd);
            free(other);
        }
    }
    presences_unlock();
}
