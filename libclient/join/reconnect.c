#include "libclient/join/reconnect.h"

#include "base/mailbox.h"
#include "libclient/comm/failure.h"
#include "libclient/join/join.h"
#include "libclient/memory/memory.h"
#include "libclient/stack/reporter.h"

#include <errno.h>
#include <poll.h>
#include <sys/eventfd.h>

/* Between attempts, the watcher pauses for a fraction of the time since the loss. */
#define SHORTEST_PAUSE (2 * MILLISECOND)
#define PAUSE_FRACTION 8

/* --- With the reattach lock --- */

/* A daemon that was stopped, or that dropped this client, has said so in the shm segment. */
static void comms_review(struct coll_client *client)
{
    struct error err;
    rpc_lost(&client->rpc, &err);
    list_for_each(struct coll_comm, comm, &client->comms, node) {
        if (comm->shm.header->final || comm->rank_block->left)
            comm_set_reattaches(comm, false);
        if (!comm->reattaches || client->rpc.silent || comm->persistent_requests ||
            comm->requests != comm->rank_block->served)
            comm_halt(comm, &err);
    }
    client_wake_progress_thread(client);
}

/* See daemon/coordinator/repair.h. Ranks that can reattach can shrink, and so have no such vote. */
static void orphan_note_vote(struct coll_comm *comm, bool daemon_exited)
{
    struct rank_block *rank_block = comm->rank_block;
    comm->daemon_exited =
        daemon_exited &&
        (!comm_can_reattach(comm) ||
         (comm->shm.header->final && !(rank_block->standing & STANDING_PASSED_OVER)));
    if (comm->daemon_exited)
        rank_block->standing |= STANDING_MOVED;
}

/* One that was only silent may still use buffers, and nothing could tell that afterwards. */
static coll_status daemon_check_gone(struct coll_client *client, struct error *err)
{
    bool gone = true, exited = rpc_daemon_has_exited(&client->rpc);
    comms_review(client);
    list_for_each(struct coll_comm, comm, &client->comms, node) {
        gone &= comm_daemon_has_let_go(comm, USE_HOST) && comm_daemon_has_let_go(comm, USE_GPU) &&
                (exited || !comm->reattaches);
        if (!comm_is_orphaned(comm))
            orphan_note_vote(comm, exited && !client->rpc.silent);
    }
    return gone ? COLL_OK : rpc_lost(&client->rpc, err);
}

/* The process to which other ranks have brought a shm segment. After an upgrade there are several.
 */
static uint64_t comms_find_daemon(struct coll_client *client)
{
    list_for_each(struct coll_comm, comm, &client->comms, node)
        if (comm->reattaches)
            return comm->shm.header->daemon;
    return 0;
}

static void comm_take_refusal(struct coll_comm *comm, const struct error *refusal)
{
    struct error err;
    error_format(&err, COLL_ERR_DAEMON, "\"%s\": colld was restarted, and refused %s: %s",
                 comm->name, RANK_NAME(comm->global_ranks, comm->rank), refusal->text);
    comm_halt(comm, &err);
    comm_set_reattaches(comm, false);
    comm->rank_block->departed = true;
}

static coll_status comms_reattach(struct coll_client *client, struct rpc_client *fresh,
                                  struct error *err)
{
    list_for_each(struct coll_comm, comm, &client->comms, node) {
        if (!comm->reattaches || !comm_reattach(comm, fresh, err))
            continue;
        if (err->status == COLL_ERR_DAEMON)
            return err->status;
        comm_take_refusal(comm, err);
    }
    return COLL_OK;
}

/* Repeats what other threads may have just told the old connection, or the old doorbell. */
static void comm_resume(struct coll_comm *comm)
{
    comm->generation = comm->client->rpc.generation;
    eventfd_write(comm->doorbell, 1);
    struct error err;
    if (!comm->shm.header->status && shm_read_error(&comm->shm, true, &err))
        comm_send_report(comm, &err);
}

static coll_status client_move(struct coll_client *client, struct rpc_client *fresh,
                               struct error *err)
{
    if (memfds_restore(client, fresh, err) || comms_reattach(client, fresh, err) ||
        rpc_replace(&client->rpc, fresh, err))
        return err->status;
    memory_forget_daemon(client);
    list_for_each(struct coll_comm, comm, &client->comms, node)
        if (comm->reattaches)
            comm_resume(comm);
    client->reattach.obstacle.status = COLL_OK;
    client->lost = false;
    return COLL_OK;
}

/* --- With the reconnect lock --- */

static coll_status client_replace_daemon(struct coll_client *client, struct error *err)
{
    pthread_mutex_lock(&client->reattach.lock);
    bool for_repair = !client->reattach.comms;
    coll_status status = daemon_check_gone(client, err);
    uint64_t daemon = comms_find_daemon(client);
    pthread_mutex_unlock(&client->reattach.lock);
    /* Under systemd, calling would start a daemon that has been stopped on purpose. */
    if (status || (!for_repair && !client->reattach.comms))
        return rpc_lost(&client->rpc, err);
    CLEANUP(rpc_close) struct rpc_client fresh;
    status = rpc_open_again(&fresh, &client->rpc, daemon, err);
    pthread_mutex_lock(&client->reattach.lock);
    status = status ? status : client_move(client, &fresh, err);
    if (status && status != COLL_ERR_DAEMON)
        client->reattach.obstacle = *err;
    pthread_mutex_unlock(&client->reattach.lock);
    if (status)
        return status;
    eventfd_write(client->reattach.wakeup, 1);
    stack_reporter_restart(client);
    return COLL_OK;
}

coll_status client_reconnect(struct coll_client *client, struct error *err)
{
    pthread_mutex_lock(&client->reconnect_lock);
    coll_status status = client->lost ? client_replace_daemon(client, err) : COLL_OK;
    pthread_mutex_unlock(&client->reconnect_lock);
    return status;
}

/* --- The watcher --- */

static void client_lose_daemon(struct coll_client *client)
{
    pthread_mutex_lock(&client->reattach.lock);
    client->reattach.lost_at = clock_now();
    client->lost = true;
    comms_review(client);
    pthread_mutex_unlock(&client->reattach.lock);
}

static void watcher_sleep(struct coll_client *client)
{
    bool lost = client->lost;
    struct pollfd fds[] = {{.fd = client->reattach.wakeup, .events = POLLIN},
                           {.fd = lost ? -1 : client->rpc.socket, .events = POLLRDHUP}};
    uint64_t pause =
        max_u64((clock_now() - client->reattach.lost_at) / PAUSE_FRACTION, SHORTEST_PAUSE);
    struct timespec timeout = timespec_from(min_u64(pause, client->rpc.heartbeat_interval));
    ppoll(fds, ARRAY_SIZE(fds), lost && client->reattach.comms ? &timeout : NULL, NULL);
    if (fds[0].revents)
        eventfd_read(client->reattach.wakeup, &(eventfd_t){0});
    if (fds[1].revents)
        client_lose_daemon(client);
}

static void *watcher_run(void *argument)
{
    struct coll_client *client = argument;
    struct error err;
    while (!client->reattach.stopping) {
        if (client->reattach.comms && client_reconnect(client, &err))
            client->reattach.tried_at = clock_now();
        watcher_sleep(client);
    }
    return NULL;
}

coll_status watcher_start(struct coll_client *client, struct error *err)
{
    client->reattach.wakeup = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    int error = client->reattach.wakeup < 0 ? errno
                                            : thread_start(&client->reattach.thread,
                                                           "collclient-conn", watcher_run, client);
    client->reattach.running = !error;
    if (error)
        return error_set(err, COLL_ERR_NO_MEMORY, "cannot start a thread: %s", strerror(error));
    return COLL_OK;
}

void watcher_stop(struct coll_client *client)
{
    if (client->reattach.running) {
        client->reattach.stopping = true;
        eventfd_write(client->reattach.wakeup, 1);
        pthread_join(client->reattach.thread, NULL);
    }
    close_fd(&client->reattach.wakeup);
}
