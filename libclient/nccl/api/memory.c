/*
 * NCCL's allocation and registration of memory. colld imports a buffer when it is first used, so a
 * registration does nothing but hand out a handle.
 */
#include "libclient/nccl/comm/communicator.h"
#include "libclient/nccl/device.h"

#include <collclient_private.h>

/* Memory goes with the connection that made it, which need not be the newest. */
struct nccl_allocation {
    struct list node;
    void *pointer;
    struct nccl_connection *connection;
};

static pthread_mutex_t allocations_lock = PTHREAD_MUTEX_INITIALIZER;
static struct list allocations = {&allocations, &allocations};

static void allocation_free(struct nccl_allocation *allocation)
{
    connection_drop(&allocation->connection);
    free(allocation);
}

static struct nccl_allocation *allocation_take(const void *pointer)
{
    struct nccl_allocation *found = NULL;
    pthread_mutex_lock(&allocations_lock);
    list_for_each(struct nccl_allocation, allocation, &allocations, node) {
        if (allocation->pointer == pointer) {
            list_remove(&allocation->node);
            found = allocation;
            break;
        }
    }
    pthread_mutex_unlock(&allocations_lock);
    return found;
}

ncclResult_t ncclMemAlloc(void **pointer, size_t bytes)
{
    if (!pointer)
        return result_null("ptr");
    *pointer = NULL;
    if (!bytes)
        return ncclSuccess;
    struct nccl_allocation *allocation = calloc(1, sizeof *allocation);
    if (!allocation)
        return result_no_memory();
    ncclResult_t result = connection_get(&allocation->connection);
    if (!result)
        result = result_from(
            coll_mem_alloc(allocation->connection->client, bytes, current_device(), pointer));
    if (result) {
        allocation_free(allocation);
        return result;
    }
    allocation->pointer = *pointer;
    pthread_mutex_lock(&allocations_lock);
    list_append(&allocations, &allocation->node);
    pthread_mutex_unlock(&allocations_lock);
    return ncclSuccess;
}
WITH_PROFILING_NAME(ncclMemAlloc);

ncclResult_t ncclMemFree(void *pointer)
{
    if (!pointer)
        return ncclSuccess;
    struct nccl_allocation *allocation = allocation_take(pointer);
    if (!allocation)
        return result_set(ncclInvalidArgument,
                          "%s: ptr %p is not from ncclMemAlloc(), or has been freed", __func__,
                          pointer);
    ncclResult_t result = result_from(coll_mem_free(allocation->connection->client, pointer));
    allocation_free(allocation);
    return result;
}
WITH_PROFILING_NAME(ncclMemFree);

/* The communicator frees those that are left by their first member. */
struct registration {
    struct list node;
    const void *buffer;
};

ncclResult_t ncclCommRegister(ncclComm_t comm, void *buffer, UNUSED size_t bytes, void **handle)
{
    HOLD_OR_RETURN(comm);
    if (!buffer || !handle)
        return result_null("buff or handle");
    struct registration *registration = malloc(sizeof *registration);
    if (!(*handle = registration))
        return result_no_memory();
    registration->buffer = buffer;
    if (comm->joined)
        colld_comm_register(comm->joined, buffer);
    pthread_mutex_lock(&comm->lock);
    list_append(&comm->registrations, &registration->node);
    pthread_mutex_unlock(&comm->lock);
    return ncclSuccess;
}
WITH_PROFILING_NAME(ncclCommRegister);

ncclResult_t ncclCommDeregister(ncclComm_t comm, void *handle)
{
    HOLD_OR_RETURN(comm);
    if (!handle)
        return ncclSuccess;
    pthread_mutex_lock(&comm->lock);
    struct registration *found = NULL;
    list_for_each(struct registration, registration, &comm->registrations, node)
        found = registration == handle ? registration : found;
    if (found)
        list_remove(&found->node);
    pthread_mutex_unlock(&comm->lock);
    if (!found)
        return result_set(ncclInvalidUsage, "the handle is not registered with this communicator");
    if (comm->joined)
        colld_comm_deregister(comm->joined, found->buffer);
    free(found);
    return ncclSuccess;
}
WITH_PROFILING_NAME(ncclCommDeregister);
