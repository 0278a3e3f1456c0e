/*
 * ncclCommGrow() and its id. The new ranks are colld's spares, which get their numbers as they
 * come, whereas NCCL's choose them. So all first meet in a communicator without GPUs, and a split
 * then puts them in order.
 */
#include "libclient/nccl/api/init.h"
#include "libclient/nccl/device.h"

#include <collclient_private.h>
#include <string.h>

#define NO_OFFER INT32_MAX

static bool id_is_valid(const char id[COLL_ID_BYTES])
{
    return !strncmp(id, ID_PREFIX, strlen(ID_PREFIX)) && !id[COLL_ID_BYTES - 1];
}

static void grow_id_set(ncclComm_t comm, const void *id)
{
    pthread_mutex_lock(&comm->lock);
    memcpy(&comm->grow_id, id, sizeof comm->grow_id);
    pthread_mutex_unlock(&comm->lock);
}

ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId *id)
{
    HOLD_OR_RETURN(comm);
    if (!id)
        return result_null("uniqueId");
    ncclResult_t result = communicator_check_ready(comm, __func__);
    if (!result && !(result = result_from(coll_id_create(comm->connection->client, (coll_id *)id))))
        grow_id_set(comm, id);
    return result;
}
WITH_PROFILING_NAME(ncclCommGetUniqueId);

/* No old rank has to pass the id, not even the one that made it. One that does comes first. */
static coll_status task_agree_on_id(struct task *task)
{
    ncclComm_t comm = task->comm;
    int32_t size = coll_comm_size(comm->joined), offer = task->rank;
    if (!id_is_valid(task->id.opaque)) {
        pthread_mutex_lock(&comm->lock);
        task->id = comm->grow_id;
        pthread_mutex_unlock(&comm->lock);
        offer = id_is_valid(task->id.opaque) ? size + task->rank : NO_OFFER;
    }
    if (task_note(task,
                  coll_allreduce(comm->joined, &offer, &offer, 1, COLL_INT32, COLL_MIN, NULL)))
        return task->err.status;
    if (offer == NO_OFFER)
        return error_set(&task->err, COLL_ERR_INVALID,
                         "ncclCommGrow: no rank has an unused id from ncclCommGetUniqueId()");
    return task_note(task, coll_broadcast(comm->joined, &task->id, &task->id, sizeof task->id,
                                          COLL_UINT8, offer % size, NULL));
}

static coll_status task_meet(struct task *task, coll_comm **met)
{
    coll_comm_options options = task_join_options(task);
    options.device = COLL_HOST;
    options.token = "grow"; /* The id is unique, and the new ranks may have another launcher. */
    const char *name = task->id.opaque + strlen(ID_PREFIX);
    if (!task->comm)
        return task_note(
            task, coll_comm_join_spare(task->new_comm->connection->client, name, &options, met));
    if (task_check_revoked(task) || task_agree_on_id(task))
        return task->err.status;
    coll_comm *parent = task->comm->joined;
    return task_note(
        task, coll_comm_grow(parent, name, task->size - coll_comm_size(parent), &options, met));
}

/* All ranks see the same wishes, so all of them fail or none. */
static coll_status task_check_places(struct task *task, coll_comm *met)
{
    int size = coll_comm_size(met);
    CLEANUP(free_pointer) struct place {
        int32_t rank, size;
    } *places = calloc((size_t)size, sizeof *places);
    CLEANUP(free_pointer) bool *taken = calloc((size_t)size, sizeof *taken);
    if (!places || !taken)
        return error_set(&task->err, COLL_ERR_NO_MEMORY, "out of memory");
    struct place own = {task->rank, task->size};
    if (task_note(task, coll_allgather(met, &own, places, 2, COLL_INT32, NULL)))
        return task->err.status;
    for (const struct place *place = places; place < places + size; place++) {
        if (place->size != size || place->rank < 0 || place->rank >= size)
            return error_set(&task->err, COLL_ERR_MISMATCH,
                             "ncclCommGrow: rank %d passed nRanks %d, and the old ranks %d",
                             place->rank, place->size, size);
        if (taken[place->rank])
            return error_set(&task->err, COLL_ERR_MISMATCH,
                             "ncclCommGrow: two ranks have the number %d", place->rank);
        taken[place->rank] = true;
    }
    return COLL_OK;
}

static coll_status grow_run(struct task *task)
{
    coll_comm *met = NULL, *grown;
    coll_comm_options options = task_join_options(task);
    if (!task_meet(task, &met) && !task_check_places(task, met) &&
        !task_note(task, coll_comm_split(met, 0, task->rank, &options, &grown))) {
        communicator_set_joined(task->new_comm, grown);
        if (task->comm)
            grow_id_set(task->comm, &(coll_id){{0}});
    }
    coll_comm_leave(met);
    return task->err.status;
}

static ncclResult_t grow_submit(ncclComm_t parent, struct nccl_connection *connection, int size,
                                const ncclUniqueId *id, int rank, ncclComm_t *grown,
                                const ncclConfig_t *config)
{
    struct task *task = task_new(grow_run, parent, 0);
    if (task) {
        if (id)
            memcpy(&task->id, id, sizeof task->id);
        task->rank = rank;
        task->size = size;
        task->follows_new_comm = true;
    }
    return task_submit(task, grown, connection, parent ? parent->device : current_device(), config);
}

static ncclResult_t grow_as_old_rank(ncclComm_t comm, int size, const ncclUniqueId *id, int rank,
                                     ncclComm_t *grown, const ncclConfig_t *config)
{
    CLEANUP(communicator_drop) ncclComm_t parent = communicator_get(comm, "ncclCommGrow");
    ncclResult_t result = parent_check(parent, grown, "ncclCommGrow");
    if (result || (result = communicator_check_active(parent, "ncclCommGrow")) ||
        (result = config_read(config, NULL, &(struct nccl_config){0})))
        return parent_refuse(parent, result);
    if (rank != -1 || size <= coll_comm_size(parent->joined))
        return parent_refuse(
            parent,
            result_set(ncclInvalidArgument,
                       "ncclCommGrow: an old rank must pass rank -1 and more than %d ranks, not "
                       "rank %d of %d",
                       coll_comm_size(parent->joined), rank, size));
    return grow_submit(parent, parent->connection, size, id, coll_comm_rank(parent->joined), grown,
                       config);
}

static ncclResult_t grow_as_new_rank(int size, const ncclUniqueId *id, int rank, ncclComm_t *grown,
                                     const ncclConfig_t *config)
{
    if (!grown)
        return result_set(ncclInvalidArgument, "ncclCommGrow: newcomm is NULL");
    *grown = NULL;
    if (!id || !id_is_valid(id->internal))
        return result_set(ncclInvalidArgument,
                          "ncclCommGrow: a new rank needs the id from ncclCommGetUniqueId()");
    if (rank < 0 || rank >= size)
        return result_set(ncclInvalidArgument, "there is no rank %d among %d ranks", rank, size);
    CLEANUP(connection_drop) struct nccl_connection *connection = NULL;
    ncclResult_t result = connection_get(&connection);
    return result ? result : grow_submit(NULL, connection, size, id, rank, grown, config);
}

ncclResult_t ncclCommGrow(ncclComm_t comm, int size, const ncclUniqueId *id, int rank,
                          ncclComm_t *grown, ncclConfig_t *config)
{
    ncclResult_t result = comm ? grow_as_old_rank(comm, size, id, rank, grown, config)
                               : grow_as_new_rank(size, id, rank, grown, config);
    /* NCCL's does not say so either: only the new communicator's state does. */
    return result == ncclInProgress ? ncclSuccess : group_note(result);
}
WITH_PROFILING_NAME(ncclCommGrow);
