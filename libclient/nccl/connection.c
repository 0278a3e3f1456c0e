#include "libclient/nccl/connection.h"

#include <pthread.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* for this, and all references */
static struct nccl_connection *newest;

struct nccl_connection *connection_hold(struct nccl_connection *connection)
{
    pthread_mutex_lock(&lock);
    connection->references++;
    pthread_mutex_unlock(&lock);
    return connection;
}

void connection_drop(struct nccl_connection **reference)
{
    struct nccl_connection *connection = *reference;
    *reference = NULL;
    if (!connection)
        return;
    pthread_mutex_lock(&lock);
    bool last = !--connection->references;
    if (last && newest == connection)
        newest = NULL;
    pthread_mutex_unlock(&lock);
    if (!last)
        return;
    coll_disconnect(connection->client);
    free(connection);
}

static struct nccl_connection *connection_find(void)
{
    pthread_mutex_lock(&lock);
    struct nccl_connection *found = newest && newest->owner == getpid() ? newest : NULL;
    if (found)
        found->references++;
    pthread_mutex_unlock(&lock);
    return found;
}

/* Creating an id needs a reply from the daemon, and has no side effects. */
static bool connection_is_lost(const struct nccl_connection *connection)
{
    return coll_id_create(connection->client, &(coll_id){{0}}) == COLL_ERR_DAEMON;
}

static ncclResult_t connection_open(struct nccl_connection **result)
{
    struct nccl_connection *connection = malloc(sizeof *connection);
    if (!connection)
        return result_no_memory();
    *connection = (struct nccl_connection){.owner = getpid(), .references = 1};
    coll_status status = coll_connect(NULL, &connection->client);
    if (status) {
        free(connection);
        return result_from(status);
    }
    pthread_mutex_lock(&lock);
    *result = newest = connection;
    pthread_mutex_unlock(&lock);
    return ncclSuccess;
}

ncclResult_t connection_get(struct nccl_connection **connection)
{
    /* Threads that start together share one. It is not the other lock, which an abort needs. */
    static pthread_mutex_t opening = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&opening);
    CLEANUP(connection_drop) struct nccl_connection *known = connection_find();
    *connection = known && !connection_is_lost(known) ? connection_hold(known) : NULL;
    ncclResult_t result = *connection ? ncclSuccess : connection_open(connection);
    pthread_mutex_unlock(&opening);
    return result;
}
