#include "libclient/progress/thread.h"

#include "base/mailbox.h"
#include "libclient/comm/release.h"
#include "libclient/gpu/capture.h"
#include "libclient/gpu/sync_points.h"
#include "libclient/memory/import.h"
#include "libclient/p2p/exports.h"
#include "libclient/p2p/watch.h"
#include "libclient/progress/progress.h"

#include <errno.h>
#include <poll.h>
#include <sys/eventfd.h>

enum load { LOAD_NONE, LOAD_WAITING, LOAD_MOVING };

/* A communicator whose lock the application holds is driven by that thread. */
static enum load progress_thread_work(struct coll_client *client, bool upkeep, bool watch)
{
    enum load load = LOAD_NONE;
    uint64_t began = upkeep ? clock_now() : 0;
    size_t unfinished = 0; /* communicators that may have calls in the daemon lane */
    pthread_mutex_lock(&client->comms_lock);
    list_for_each(struct coll_comm, comm, &client->comms, node) {
        unfinished++;
        if (!release_progress(comm, true))
            load = (enum load)max_u64(load, LOAD_WAITING);
        list_for_each(struct attachment, attachment, &comm->attachments, node)
            attachment->watch(attachment);
        if (!(comm->needs_progress_thread || upkeep || watch) || !comm_try_lock(comm))
            continue;
        if (upkeep)
            captures_sweep(comm);
        if (upkeep && sync_points_hold_a_stream(comm))
            rpc_heartbeat(&client->rpc);
        if (upkeep && comm->p2p)
            exports_sweep(comm, false);
        if (watch && comm->p2p)
            p2p_watch(comm);
        if (comm_progress(comm))
            load = LOAD_MOVING;
        else if (comm_is_busy(comm))
            comm_watch_deadlines(comm);
        comm->needs_progress_thread = comm_is_busy(comm);
        unfinished -= upkeep && !comm_is_busy(comm) && sync_points_are_idle(comm);
        load = (enum load)max_u64(load, comm->needs_progress_thread);
        pthread_mutex_unlock(&comm->lock);
    }
    pthread_mutex_unlock(&client->comms_lock);
    if (upkeep)
        memory_sweep(client, unfinished ? 0 : began);
    return load;
}

static void progress_thread_sleep(struct coll_client *client, uint64_t duration)
{
    struct pollfd wakeup = {.fd = client->progress_thread.wakeup, .events = POLLIN};
    struct timespec timeout = timespec_from(duration);
    if (ppoll(&wakeup, 1, duration == UINT64_MAX ? NULL : &timeout, NULL) > 0)
        eventfd_read(client->progress_thread.wakeup, &(eventfd_t){0});
}

static void *progress_thread_run(void *argument)
{
    struct coll_client *client = argument;
    struct backoff backoff = {0};
    uint64_t upkeep_at = 0, watch_at = 0;
    while (!client->progress_thread.stopping) {
        uint64_t now = clock_now();
        bool upkeep = client->progress_thread.has_upkeep && now >= upkeep_at;
        upkeep_at = upkeep ? now + client->rpc.heartbeat_interval : upkeep_at;
        bool watch = client->progress_thread.watches_kernels && now >= watch_at;
        watch_at = watch ? now + P2P_WATCH_INTERVAL : watch_at;
        enum load load = progress_thread_work(client, upkeep, watch);
        if (load == LOAD_MOVING)
            backoff = (struct backoff){0};
        if (load == LOAD_MOVING || (load == LOAD_WAITING && backoff_pause(&backoff)))
            continue;
        /* Says that it will sleep, and then looks once more. */
        if (!atomic_exchange(&client->progress_thread.asleep, true))
            continue;
        uint64_t idle =
            client->progress_thread.has_upkeep ? client->rpc.heartbeat_interval : UINT64_MAX;
        if (client->progress_thread.watches_kernels)
            idle = min_u64(idle, P2P_WATCH_INTERVAL);
        progress_thread_sleep(client, load == LOAD_WAITING ? backoff_nap(&backoff) : idle);
        if (!atomic_exchange(&client->progress_thread.asleep, false))
            backoff = (struct backoff){0};
    }
    return NULL;
}

coll_status progress_thread_start(struct coll_client *client, struct error *err)
{
    client->progress_thread.wakeup = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    int error = client->progress_thread.wakeup < 0
                    ? errno
                    : thread_start(&client->progress_thread.thread, "collclient",
                                   progress_thread_run, client);
    client->progress_thread.running = !error;
    if (error)
        return error_set(err, COLL_ERR_NO_MEMORY, "cannot start the progress thread: %s",
                         strerror(error));
    return COLL_OK;
}

void progress_thread_stop(struct coll_client *client)
{
    if (client->progress_thread.running) {
        client->progress_thread.stopping = true;
        eventfd_write(client->progress_thread.wakeup, 1);
        pthread_join(client->progress_thread.thread, NULL);
    }
    close_fd(&client->progress_thread.wakeup);
}
