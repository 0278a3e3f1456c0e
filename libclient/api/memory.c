/* Freeing and registering memory, which concern the client's communicators too. */
#include "libclient/memory/memory.h"
#include "libclient/p2p/exports.h"
#include "libclient/p2p/watch.h"

#include <collclient_private.h>

coll_status coll_mem_free(coll_client *client, void *ptr)
{
    if (!ptr)
        return COLL_OK;
    if (client_check(client, "coll_mem_free"))
        return COLL_ERR_INVALID;
    pthread_mutex_lock(&client->comms_lock);
    list_for_each(struct coll_comm, comm, &client->comms, node) {
        if (!memory_is_allocated(client, ptr) || !comm_try_lock(comm))
            continue;
        exports_withdraw(comm, ptr);
        comm_unlock(comm);
    }
    pthread_mutex_unlock(&client->comms_lock);
    return memory_free(client, ptr);
}

void colld_comm_register(coll_comm *comm, const void *address)
{
    if (comm_check(comm, "registering memory") || !comm->p2p)
        return;
    comm_lock(comm);
    exports_register(comm, address);
    p2p_begin_watching(comm);
    comm_unlock(comm);
}

void colld_comm_deregister(coll_comm *comm, const void *address)
{
    if (comm_check(comm, "deregistering memory"))
        return;
    comm_lock(comm);
    exports_deregister(comm, address);
    comm_unlock(comm);
}
