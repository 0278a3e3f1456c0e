/*
 * The client's one thread. It moves requests along while their caller is elsewhere, notices the
 * daemon's death or silence, and lets the daemon drop GPU memory and graphs that the application
 * has freed.
 */
#include "base/mailbox.h"
#include "libclient/call/capture.h"
#include "libclient/call/sync_points.h"
#include "libclient/client/memory.h"
#include "libclient/comm/release.h"
#include "libclient/progress/progress.h"

#include <errno.h>
#include <poll.h>
#include <sys/eventfd.h>

void helper_wake(struct coll_client *client)
{
    if (atomic_exchange(&client->helper.asleep, false))
        eventfd_write(client->helper.wakeup, 1);
}

static void helper_mourn(struct coll_client *client)
{
    struct fault fault;
    dial_lost(&client->dial, &fault);
    pthread_mutex_lock(&client->comms_lock);
    client->lost = true;
    list_for_each(struct coll_comm, comm, &client->comms, node)
        comm_halt(comm, &fault);
    pthread_mutex_unlock(&client->comms_lock);
}

enum load { LOAD_NONE, LOAD_WAITING, LOAD_MOVING };

/* A communicator whose own thread is in the library moves without help. */
static enum load helper_work(struct coll_client *client, bool chores)
{
    enum load load = LOAD_NONE;
    pthread_mutex_lock(&client->comms_lock);
    list_for_each(struct coll_comm, comm, &client->comms, node) {
        if (!release_progress(comm, true))
            load = (enum load)max_u64(load, LOAD_WAITING);
        if (!(comm->needs_helper || chores) || !comm_try_lock(comm))
            continue;
        if (chores)
            captures_sweep(comm);
        if (chores && gates_hold_a_stream(comm))
            dial_take_pulse(&client->dial);
        if (comm_progress(comm))
            load = LOAD_MOVING;
        else if (comm_is_busy(comm))
            comm_watch_deadlines(comm);
        comm->needs_helper = comm_is_busy(comm);
        load = (enum load)max_u64(load, comm->needs_helper);
        pthread_mutex_unlock(&comm->lock);
    }
    pthread_mutex_unlock(&client->comms_lock);
    if (chores)
        memory_sweep(client);
    return load;
}

static void helper_sleep(struct coll_client *client, uint64_t duration)
{
    struct pollfd fds[] = {{.fd = client->helper.wakeup, .events = POLLIN},
                           {.fd = client->lost ? -1 : client->dial.socket, .events = POLLRDHUP}};
    struct timespec timeout = timespec_from(duration);
    ppoll(fds, ARRAY_SIZE(fds), duration == UINT64_MAX ? NULL : &timeout, NULL);
    if (fds[0].revents)
        eventfd_read(client->helper.wakeup, &(eventfd_t){0});
    if (fds[1].revents)
        helper_mourn(client);
}

static void *helper_run(void *argument)
{
    struct coll_client *client = argument;
    struct patience patience = {0};
    uint64_t chores_at = 0;
    while (!client->helper.stopping) {
        uint64_t now = clock_now();
        bool chores = client->helper.has_chores && now >= chores_at;
        chores_at = chores ? now + client->dial.pulse_interval : chores_at;
        enum load load = helper_work(client, chores);
        if (load == LOAD_MOVING)
            patience = (struct patience){0};
        if (load == LOAD_MOVING || (load == LOAD_WAITING && patience_pause(&patience)))
            continue;
        /* Says that it will sleep, and then looks once more. */
        if (!atomic_exchange(&client->helper.asleep, true))
            continue;
        uint64_t idle = client->helper.has_chores ? client->dial.pulse_interval : UINT64_MAX;
        helper_sleep(client, load == LOAD_WAITING ? patience_nap(&patience) : idle);
        if (!atomic_exchange(&client->helper.asleep, false))
            patience = (struct patience){0};
    }
    return NULL;
}

coll_status helper_start(struct coll_client *client, struct fault *fault)
{
    client->helper.wakeup = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    int error = client->helper.wakeup < 0
                    ? errno
                    : thread_start(&client->helper.thread, "collclient", helper_run, client);
    client->helper.running = !error;
    if (error)
        return fault_set(fault, COLL_ERR_NO_MEMORY, "cannot start the client's thread: %s",
                         strerror(error));
    return COLL_OK;
}

void helper_stop(struct coll_client *client)
{
    if (client->helper.running) {
        client->helper.stopping = true;
        eventfd_write(client->helper.wakeup, 1);
        pthread_join(client->helper.thread, NULL);
    }
    close_fd(&client->helper.wakeup);
}
