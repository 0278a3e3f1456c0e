/* NCCL's functions that make a communicator: init, split and shrink. Each submits a task. */
#include "libclient/nccl/api/init.h"

#include "libclient/nccl/device.h"
#include "proto/limits.h"

#include <collclient_private.h>
#include <string.h>

/* Between the tries of a shrink that lacks a quorum. */
#define FIRST_PAUSE_US 20000
#define LAST_PAUSE_US 2000000

_Static_assert(sizeof(ncclUniqueId) == sizeof(coll_id), "an id is passed on as it is");

ncclResult_t task_submit(struct task *task, ncclComm_t *handle, struct nccl_connection *connection,
                         int device, const ncclConfig_t *given)
{
    if (!task)
        return result_no_memory();
    struct nccl_config config;
    ncclResult_t result = config_read(given, task->comm ? &task->comm->config : NULL, &config);
    if (!result && task->color != NCCL_SPLIT_NOCOLOR &&
        !(task->new_comm = communicator_hold(communicator_new(connection, device, config))))
        result = result_no_memory();
    if (result) {
        task_free(task);
        return result;
    }
    if (task->follows_new_comm)
        task->blocking = config.blocking;
    task->handle = handle;
    *handle = task->new_comm;
    return group_add_task(task);
}

coll_comm_options task_join_options(const struct task *task)
{
    ncclComm_t comm = task->new_comm ? task->new_comm : task->comm;
    return config_join_options(&comm->config, comm->device);
}

/* --- Joining --- */

ncclResult_t ncclGetUniqueId(ncclUniqueId *id)
{
    if (!id)
        return result_null("uniqueId");
    CLEANUP(connection_drop) struct nccl_connection *connection = NULL;
    ncclResult_t result = connection_get(&connection);
    return result ? result : result_from(coll_id_create(connection->client, (coll_id *)id));
}
WITH_PROFILING_NAME(ncclGetUniqueId);

static coll_status join_run(struct task *task)
{
    coll_comm *joined;
    coll_comm_options options = task_join_options(task);
    coll_status status = coll_comm_join_id(task->new_comm->connection->client, &task->id,
                                           task->rank, task->size, &options, &joined);
    if (!status)
        communicator_set_joined(task->new_comm, joined);
    return task_note(task, status);
}

static ncclResult_t join(ncclComm_t *comm, const ncclUniqueId *id, int rank, int size, int device,
                         const ncclConfig_t *config)
{
    if (!comm)
        return result_set(ncclInvalidArgument, "the place for the new communicator is NULL");
    *comm = NULL;
    if (rank < 0 || rank >= size)
        return result_set(ncclInvalidArgument, "there is no rank %d among %d ranks", rank, size);
    CLEANUP(connection_drop) struct nccl_connection *connection = NULL;
    ncclResult_t result = connection_get(&connection);
    if (result)
        return result;
    struct task *task = task_new(join_run, NULL, 0);
    if (task) {
        memcpy(&task->id, id, sizeof task->id);
        task->rank = rank;
        task->size = size;
        task->follows_new_comm = true;
    }
    return task_submit(task, comm, connection, device, config);
}

/* ncclInProgress never arises inside a group, so it is never noted. */
ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config)
{
    return group_note(join(comm, &id, rank, size, current_device(), config));
}
WITH_PROFILING_NAME(ncclCommInitRankConfig);

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id, int rank)
{
    return ncclCommInitRankConfig(comm, size, id, rank, NULL);
}
WITH_PROFILING_NAME(ncclCommInitRank);

/* Ranks reach the coordinator through their daemons, so one id serves any number. */
ncclResult_t ncclCommInitRankScalable(ncclComm_t *comm, int size, int rank, int id_count,
                                      ncclUniqueId *ids, ncclConfig_t *config)
{
    if (id_count < 1 || !ids)
        return group_note(result_set(ncclInvalidArgument, "%s: there is no id", __func__));
    return ncclCommInitRankConfig(comm, size, ids[0], rank, config);
}
WITH_PROFILING_NAME(ncclCommInitRankScalable);

static ncclResult_t devices_check(const int *devices, int size, int available)
{
    for (int rank = 0; available && rank < size; rank++) {
        int device = devices ? devices[rank] : rank;
        if (device < 0 || device >= available)
            return result_set(ncclInvalidArgument,
                              "ncclCommInitAll: device %d does not exist: this process sees %d",
                              device, available);
    }
    return ncclSuccess;
}

ncclResult_t ncclCommInitAll(ncclComm_t *comms, int size, const int *devices)
{
    if (!comms || size < 1)
        return result_set(ncclInvalidArgument, "%s: comms is NULL or ndev is below 1", __func__);
    ncclUniqueId id;
    int available = visible_device_count();
    ncclResult_t result = devices_check(devices, size, available);
    if (result || (result = ncclGetUniqueId(&id)))
        return result;
    ncclGroupStart();
    for (int rank = 0; rank < size; rank++) {
        int device = devices ? devices[rank] : rank;
        group_note(join(&comms[rank], &id, rank, size, available ? device : COLL_HOST, NULL));
    }
    return ncclGroupEnd();
}
WITH_PROFILING_NAME(ncclCommInitAll);

/* --- Splitting and shrinking --- */

static coll_status task_request_shrink(const struct task *task, uint32_t flags,
                                       coll_comm **survivors)
{
    coll_shrink_options options = {.size = sizeof options,
                                   .flags = flags | (task_join_options(task).flags & COMM_CHANNELS),
                                   .exclude = task->exclude,
                                   .exclude_count = (size_t)task->exclude_count,
                                   .timeout_ms = timeout_unless_set(DEFAULT_TIMEOUT_MS)};
    return coll_comm_shrink(task->comm->joined, &options, survivors);
}

/* Whether all ranks asked as for a planned shrink, and a failure came while they waited. */
static bool shrink_needs_quorum(coll_comm *parent, coll_comm *survivors, uint32_t flags)
{
    enum { HEALTHY, FAILED_MEANWHILE, HAD_QUORUM };
    int32_t state = !flags ? HAD_QUORUM : coll_comm_error(parent) ? FAILED_MEANWHILE : HEALTHY;
    /* If this fails, so has the new communicator, and the program will see that. */
    return !coll_allreduce(survivors, &state, &state, 1, COLL_INT32, COLL_MAX, NULL) &&
           state == FAILED_MEANWHILE;
}

/* NCCL lets any ranks go on. After a failure two halves might both do so, hence the quorum. */
static coll_status task_find_survivors(const struct task *task, coll_comm **survivors)
{
    coll_comm *parent = task->comm->joined;
    int size = coll_comm_size(parent);
    coll_status status;
    if (2 * task->exclude_count >= size) {
        /* One rank that has seen a failure makes it take a quorum for all. */
        uint32_t flags = coll_comm_error(parent) ? 0 : COLL_ALLOW_MINORITY;
        status = task_request_shrink(task, flags, survivors);
        if (status && status != COLL_ERR_NO_QUORUM)
            return status;
        if (!status && !shrink_needs_quorum(parent, *survivors, flags))
            return COLL_OK;
        coll_comm_leave(*survivors);
    }
    /* Excluded ranks may be about to end. Tries are counted, so that all ranks give up together. */
    for (useconds_t pause = FIRST_PAUSE_US;; pause *= 10) {
        status = task_request_shrink(task, 0, survivors);
        if (status != COLL_ERR_NO_QUORUM || pause > LAST_PAUSE_US)
            return status;
        usleep(pause);
    }
}

static coll_status task_shrink(struct task *task, coll_comm **survivors)
{
    coll_comm *parent = task->comm->joined;
    if (task_note(task, task_find_survivors(task, survivors)))
        return task->err.status;
    int lost = coll_comm_size(parent) - task->exclude_count - coll_comm_size(*survivors);
    if (lost <= 0)
        return COLL_OK;
    coll_comm_leave(*survivors);
    return error_set(&task->err, COLL_ERR_PEER_LOST,
                     "%d of the ranks that were not excluded are gone: %s", lost,
                     coll_comm_error(parent) ? coll_last_error() : "they did not arrive");
}

static coll_status shrink_run(struct task *task)
{
    coll_comm *survivors;
    coll_status status = task_shrink(task, &survivors);
    if (!status)
        communicator_set_joined(task->new_comm, survivors);
    return status;
}

static coll_status split_run(struct task *task)
{
    /* To colld a revoked communicator has failed, and can only be shrunk. */
    coll_comm *renewed = NULL, *part;
    if (task->comm->revoked && task_shrink(task, &renewed))
        return task->err.status;
    coll_comm *parent = renewed ? renewed : task->comm->joined;
    coll_comm_options options = task_join_options(task);
    if (!task_note(task, coll_comm_split(parent, task->color, task->key, &options, &part)) && part)
        communicator_set_joined(task->new_comm, part);
    coll_comm_leave(renewed);
    return task->err.status;
}

ncclResult_t parent_check(ncclComm_t parent, ncclComm_t *child, const char *function)
{
    if (!child)
        return result_set(ncclInvalidArgument, "%s: newcomm is NULL", function);
    *child = NULL;
    if (!parent)
        return ncclInvalidArgument;
    if (parent->finalized || (parent->suspended && !parent->revoked))
        return communicator_check_active(parent, function);
    return parent->joined ? ncclSuccess : communicator_check_ready(parent, function);
}

ncclResult_t parent_refuse(ncclComm_t parent, ncclResult_t refusal)
{
    group_note(refusal);
    if (parent && parent->joined && !parent->suspended && !parent->revoked &&
        parent->tasks_done == parent->tasks_queued)
        group_add_operation(&(struct nccl_operation){.comm = parent, .refused = true});
    return refusal;
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *part,
                           ncclConfig_t *config)
{
    CLEANUP(communicator_drop) ncclComm_t parent = communicator_get(comm, __func__);
    ncclResult_t result = parent_check(parent, part, __func__);
    if (result || (result = config_read(config, NULL, &(struct nccl_config){0})))
        return parent_refuse(parent, result);
    struct task *task = task_new(split_run, parent, 0);
    if (task) {
        task->color = color;
        task->key = key;
    }
    return group_note(task_submit(task, part, parent->connection, parent->device, config));
}
WITH_PROFILING_NAME(ncclCommSplit);

ncclResult_t ncclCommShrink(ncclComm_t comm, int *exclude, int exclude_count, ncclComm_t *survivors,
                            ncclConfig_t *config, int flags)
{
    CLEANUP(communicator_drop) ncclComm_t parent = communicator_get(comm, __func__);
    ncclResult_t result = parent_check(parent, survivors, __func__);
    if (!result && (!exclude || exclude_count < 1 || flags & ~NCCL_SHRINK_ABORT ||
                    exclude_count >= coll_comm_size(parent->joined)))
        result = result_set(ncclInvalidArgument,
                            "%s: it needs known flags, and some of the ranks to exclude", __func__);
    if (result)
        return group_note(result);
    if (flags & NCCL_SHRINK_ABORT)
        communicator_revoke(parent);
    struct task *task = task_new(shrink_run, parent, exclude_count);
    if (task)
        memcpy(task->exclude, exclude, (size_t)exclude_count * sizeof *exclude);
    return group_note(task_submit(task, survivors, parent->connection, parent->device, config));
}
WITH_PROFILING_NAME(ncclCommShrink);
