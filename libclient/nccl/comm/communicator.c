#include "libclient/nccl/comm/communicator.h"

#include "libclient/nccl/comm/reaper.h"
#include "libclient/nccl/comm/watchdog.h"
#include "libclient/nccl/device.h"

#include <collclient_private.h>
#include <stdio.h>

static pthread_mutex_t handles_lock = PTHREAD_MUTEX_INITIALIZER;
static struct list handles = {&handles, &handles};

static _Atomic pid_t exit_watcher; /* the process that has registered exit_note() */
static bool exits_well;

/* Whoever starts a call or a task counts it first, and then looks whether it has been revoked. */
static bool communicator_depart(ncclComm_t comm, bool is_exiting)
{
    comm->revoked = true;
    return comm->joined && !comm->calls && comm->tasks_done == comm->tasks_queued &&
           colld_comm_depart(comm->joined, is_exiting);
}

static void exit_note(int status, UNUSED void *argument)
{
    exits_well = !status;
}

/* Many programs end without ncclCommDestroy(). This runs after their own exit handlers. */
__attribute__((destructor)) static void communicators_depart(void)
{
    if (!exits_well || exit_watcher != getpid())
        return;
    pthread_mutex_lock(&handles_lock);
    list_for_each(struct ncclComm, comm, &handles, node)
        communicator_depart(comm, true);
    pthread_mutex_unlock(&handles_lock);
}

ncclComm_t communicator_new(struct nccl_connection *connection, int device,
                            struct nccl_config config)
{
    if (atomic_exchange(&exit_watcher, connection->owner) != connection->owner)
        on_exit(exit_note, NULL);
    ncclComm_t comm = malloc(sizeof *comm);
    if (!comm)
        return NULL;
    *comm = (struct ncclComm){.references = 1,
                              .connection = connection_hold(connection),
                              .device = device,
                              .config = config,
                              .fp8_is_fnuz = device_fp8_is_fnuz(device),
                              .lock = PTHREAD_MUTEX_INITIALIZER,
                              .task_done = PTHREAD_COND_INITIALIZER};
    list_init(&comm->factors);
    list_init(&comm->registrations);
    if (!watchdog_add(comm)) {
        connection_drop(&comm->connection);
        free(comm);
        return NULL;
    }
    pthread_mutex_lock(&handles_lock);
    list_append(&handles, &comm->node);
    pthread_mutex_unlock(&handles_lock);
    return comm;
}

void communicator_close(ncclComm_t comm)
{
    pthread_mutex_lock(&handles_lock);
    bool open = !list_empty(&comm->node);
    list_remove(&comm->node);
    pthread_mutex_unlock(&handles_lock);
    if (open)
        communicator_drop(&comm);
}

ncclComm_t communicator_hold(ncclComm_t comm)
{
    if (comm)
        comm->references++;
    return comm;
}

ncclComm_t communicator_find(ncclComm_t handle)
{
    ncclComm_t found = NULL;
    pthread_mutex_lock(&handles_lock);
    list_for_each(struct ncclComm, comm, &handles, node) {
        if (comm == handle) {
            found = communicator_hold(comm);
            break;
        }
    }
    pthread_mutex_unlock(&handles_lock);
    return found;
}

ncclComm_t communicator_get(ncclComm_t handle, const char *function)
{
    ncclComm_t comm = communicator_find(handle);
    if (!comm)
        result_explain("%s: comm is %s", function,
                       handle ? "not a communicator, or has been destroyed" : "NULL");
    return comm;
}

/* Each item starts with its node. */
static void items_free(struct list *items)
{
    for (struct list *item = items->next, *next; item != items; item = next) {
        next = item->next;
        free(item);
    }
}

void communicator_drop(ncclComm_t *reference)
{
    ncclComm_t comm = *reference;
    *reference = NULL;
    if (!comm || --comm->references)
        return;
    watchdog_remove(comm);
    bool own = comm->connection->owner == getpid();
    if (!own || !comm->aborted || !reaper_start(comm->joined, comm->connection)) {
        /* Leaving releases the streams, so a failure until then must be printed first. */
        if (comm->joined && own && coll_comm_flush(comm->joined))
            communicator_verdict(comm);
        coll_comm_leave(comm->joined);
        connection_drop(&comm->connection);
    }
    items_free(&comm->factors);
    items_free(&comm->registrations);
    free(comm);
}

coll_status communicator_verdict(ncclComm_t comm)
{
    /* A peer's leaving is no error once this rank has finished too. */
    if (!comm->joined || comm->revoked || comm->finalized)
        return COLL_OK;
    coll_status status = coll_comm_error(comm->joined);
    if (status && !atomic_exchange(&comm->announced, true))
        result_announce(coll_last_error());
    return status;
}

ncclResult_t communicator_state(ncclComm_t comm)
{
    pthread_mutex_lock(&comm->lock);
    ncclResult_t result = comm->tasks_done == comm->tasks_queued ? comm->failure : ncclInProgress;
    if (result && result != ncclInProgress)
        result_explain("%s", comm->failure_text);
    pthread_mutex_unlock(&comm->lock);
    return result ? result : result_from(communicator_verdict(comm));
}

ncclResult_t communicator_check_ready(ncclComm_t comm, const char *function)
{
    if (comm->tasks_done != comm->tasks_queued)
        return result_set(ncclInvalidArgument,
                          "%s: the communicator is not ready: end its group, and wait until "
                          "ncclCommGetAsyncError() gives ncclSuccess",
                          function);
    return comm->joined ? ncclSuccess : communicator_state(comm);
}

ncclResult_t communicator_check_active(ncclComm_t comm, const char *function)
{
    if (comm->finalized || comm->revoked)
        return result_set(ncclInvalidUsage, "%s: the communicator has been %s", function,
                          comm->revoked ? "revoked" : "finalized");
    if (comm->suspended)
        return result_set(ncclInvalidUsage,
                          "%s: the communicator is suspended: call ncclCommResume() first",
                          function);
    return ncclSuccess;
}

void communicator_abort(ncclComm_t comm)
{
    if (atomic_exchange(&comm->aborted, true))
        return;
    communicator_verdict(comm);
    if (!communicator_depart(comm, false))
        communicator_revoke(comm);
}

void communicator_revoke(ncclComm_t comm)
{
    communicator_verdict(comm);
    comm->revoked = true;
    if (comm->joined && !comm->finalized)
        coll_comm_abort(comm->joined);
}

void communicator_set_joined(ncclComm_t comm, coll_comm *joined)
{
    comm->joined = joined;
    if (comm->revoked)
        communicator_revoke(comm);
}

void communicator_await_tasks(ncclComm_t comm, unsigned position)
{
    pthread_mutex_lock(&comm->lock);
    while (comm->tasks_done != position)
        pthread_cond_wait(&comm->task_done, &comm->lock);
    pthread_mutex_unlock(&comm->lock);
}

void communicator_end_task(ncclComm_t comm)
{
    pthread_mutex_lock(&comm->lock);
    comm->tasks_done++;
    pthread_cond_broadcast(&comm->task_done);
    pthread_mutex_unlock(&comm->lock);
}

void communicator_fail(ncclComm_t comm, ncclResult_t result, const char *text)
{
    pthread_mutex_lock(&comm->lock);
    comm->failure = result;
    snprintf(comm->failure_text, sizeof comm->failure_text, "%s", text);
    pthread_mutex_unlock(&comm->lock);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error)
{
    HOLD_OR_RETURN(comm);
    if (!error)
        return result_null("asyncError");
    *error = communicator_state(comm);
    return ncclSuccess;
}
WITH_PROFILING_NAME(ncclCommGetAsyncError);

const char *ncclGetLastError(ncclComm_t comm)
{
    CLEANUP(communicator_drop) ncclComm_t held = communicator_find(comm);
    if (held)
        communicator_state(held);
    return result_last_text();
}
WITH_PROFILING_NAME(ncclGetLastError);

static ncclResult_t communicator_read(ncclComm_t comm, int (*read)(const coll_comm *), int *value,
                                      const char *function)
{
    CLEANUP(communicator_drop) ncclComm_t held = communicator_get(comm, function);
    if (!held)
        return ncclInvalidArgument;
    if (!value)
        return result_set(ncclInvalidArgument, "%s: the place for the answer is NULL", function);
    if (!comm->joined && communicator_check_ready(comm, function))
        return ncclInvalidArgument;
    *value = read ? read(comm->joined) : comm->device;
    return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int *size)
{
    return communicator_read(comm, coll_comm_size, size, __func__);
}
WITH_PROFILING_NAME(ncclCommCount);

ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank)
{
    return communicator_read(comm, coll_comm_rank, rank, __func__);
}
WITH_PROFILING_NAME(ncclCommUserRank);

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int *device)
{
    return communicator_read(comm, NULL, device, __func__);
}
WITH_PROFILING_NAME(ncclCommCuDevice);
