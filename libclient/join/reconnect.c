#include "libclient/join/reconnect.h"

#include "libclient/comm/failure.h"
#include "libclient/memory/memory.h"
#include "libclient/stack/reporter.h"

/* One that was only silent may still use buffers, and nothing could tell that afterwards. */
static coll_status daemon_check_gone(struct coll_client *client, struct error *err)
{
    bool gone = true, exited = rpc_daemon_has_exited(&client->rpc);
    pthread_mutex_lock(&client->comms_lock);
    list_for_each(struct coll_comm, comm, &client->comms, node) {
        gone &= comm_daemon_has_let_go(comm, USE_HOST) && comm_daemon_has_let_go(comm, USE_GPU);
        if (!comm_is_orphaned(comm))
            comm->daemon_exited = exited && !client->rpc.silent;
    }
    pthread_mutex_unlock(&client->comms_lock);
    return gone ? COLL_OK : rpc_lost(&client->rpc, err);
}

static coll_status client_replace_daemon(struct coll_client *client, struct error *err)
{
    CLEANUP(rpc_close) struct rpc_client fresh;
    if (rpc_open(&fresh, client->rpc.path, err) || daemon_check_gone(client, err))
        return err->status;
    /* First, so that no other thread names an old handle or region to the new daemon. */
    client->generation++;
    memory_forget_daemon(client);
    if (rpc_replace(&client->rpc, &fresh, err))
        return err->status;
    client->lost = false;
    client_wake_progress_thread(client);
    stack_reporter_stop(client);
    return stack_reporter_start(client, err);
}

coll_status client_reconnect(struct coll_client *client, struct error *err)
{
    pthread_mutex_lock(&client->reconnect_lock);
    coll_status status = client->lost ? client_replace_daemon(client, err) : COLL_OK;
    pthread_mutex_unlock(&client->reconnect_lock);
    return status;
}
