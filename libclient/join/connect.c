/* coll_connect() and coll_disconnect(), and what fork() and exit() do to clients. */
#include "base/variable.h"
#include "libclient/join/leave.h"
#include "libclient/join/reconnect.h"
#include "libclient/memory/memory.h"
#include "libclient/p2p/quiet.h"
#include "libclient/progress/thread.h"
#include "libclient/stack/reporter.h"

static void fork_prepare(void)
{
    pthread_mutex_lock(&clients_lock);
}

static void fork_in_parent(void)
{
    pthread_mutex_unlock(&clients_lock);
}

/* The child's copies stay as they are, since other threads may have been changing them. */
static void fork_in_child(void)
{
    list_for_each(struct coll_client, client, &clients, node) {
        client->inherited = true;
        close_fd(&client->rpc.socket);
        close_fd(&client->progress_thread.wakeup);
        close_fd(&client->reattach.wakeup);
        close_fd(&client->stack_reporter.socket);
    }
    quiet_threads = (struct quiet_threads){0};
    pthread_mutex_unlock(&clients_lock);
}

/*
 * The daemon cannot tell an exit from a crash, after which it does not wait for receivers. Waiting
 * for a lock could keep the process from ending.
 */
static void exit_note(int status, UNUSED void *argument)
{
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec++;
    if (status || pthread_mutex_timedlock(&clients_lock, &deadline))
        return;
    list_for_each(struct coll_client, client, &clients, node) {
        if (client->inherited || pthread_mutex_timedlock(&client->reattach.lock, &deadline))
            continue;
        list_for_each(struct coll_comm, comm, &client->comms, node)
            comm->rank_block->exits_well = true;
        pthread_mutex_unlock(&client->reattach.lock);
    }
    pthread_mutex_unlock(&clients_lock);
}

static void watch_process(void)
{
    on_exit(exit_note, NULL);
    pthread_atfork(fork_prepare, fork_in_parent, fork_in_child);
}

static void client_free(struct coll_client *client)
{
    watcher_stop(client);
    stack_reporter_stop(client);
    progress_thread_stop(client);
    memory_clear(client);
    devices_clear(client);
    pthread_mutex_lock(&clients_lock);
    list_remove(&client->node);
    pthread_mutex_unlock(&clients_lock);
    rpc_close(&client->rpc);
    free(client);
}

coll_status coll_connect(const char *socket_path, coll_client **result)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!result)
        return last_error_null("coll_connect", "client");
    *result = NULL;
    pthread_once(&once, watch_process);
    struct coll_client *client = malloc(sizeof *client);
    if (!client)
        return last_error_set(COLL_ERR_NO_MEMORY, "coll_connect: out of memory");
    *client = (struct coll_client){.reconnect_lock = PTHREAD_MUTEX_INITIALIZER,
                                   .comms_lock = PTHREAD_MUTEX_INITIALIZER,
                                   .memory_lock = PTHREAD_MUTEX_INITIALIZER,
                                   .devices_lock = PTHREAD_MUTEX_INITIALIZER,
                                   .reattach = {.lock = PTHREAD_MUTEX_INITIALIZER, .wakeup = -1},
                                   .progress_thread.wakeup = -1,
                                   .stack_reporter.socket = -1};
    list_init(&client->node);
    list_init(&client->comms);
    list_init(&client->reattach.memfds);
    list_init(&client->allocations);
    struct error err;
    if (rpc_open(&client->rpc, socket_path, &err) ||
        variable_switch("COLL_LANE", "auto direct", "daemon", &client->daemon_lane_only, &err) ||
        progress_thread_start(client, &err) || stack_reporter_start(client, &err) ||
        watcher_start(client, &err)) {
        client_free(client);
        return last_error_publish(&err);
    }
    pthread_mutex_lock(&clients_lock);
    list_append(&clients, &client->node);
    pthread_mutex_unlock(&clients_lock);
    *result = client;
    return COLL_OK;
}

void coll_disconnect(coll_client *client)
{
    if (!client || client->inherited)
        return;
    list_for_each(struct coll_comm, comm, &client->comms, node)
        comm_leave(comm);
    client_free(client);
}
