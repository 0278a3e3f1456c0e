/* colld imports a buffer when it is first used, so a registration is only a receipt. */
#include "libclient/nccl/communicator.h"
#include "libclient/nccl/process.h"

ncclResult_t ncclMemAlloc(void **pointer, size_t bytes)
{
    coll_client *client;
    if (!pointer)
        return result_null("ptr");
    *pointer = NULL;
    if (!bytes)
        return ncclSuccess;
    ncclResult_t result = process_client(&client);
    return result ? result : result_from(coll_mem_alloc(client, bytes, process_device(), pointer));
}
WITH_PROFILING_NAME(ncclMemAlloc);

ncclResult_t ncclMemFree(void *pointer)
{
    coll_client *client;
    if (!pointer)
        return ncclSuccess;
    ncclResult_t result = process_client(&client);
    return result ? result : result_from(coll_mem_free(client, pointer));
}
WITH_PROFILING_NAME(ncclMemFree);

ncclResult_t ncclCommRegister(ncclComm_t comm, void *buffer, UNUSED size_t bytes, void **handle)
{
    HOLD_OR_RETURN(comm);
    if (!buffer || !handle)
        return result_null("buff or handle");
    struct list *receipt = malloc(sizeof *receipt);
    if (!(*handle = receipt))
        return result_no_memory();
    pthread_mutex_lock(&comm->lock);
    list_append(&comm->registrations, receipt);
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
    struct list *receipt = comm->registrations.next;
    while (receipt != &comm->registrations && receipt != handle)
        receipt = receipt->next;
    bool found = receipt != &comm->registrations;
    if (found) {
        list_remove(receipt);
        free(receipt);
    }
    pthread_mutex_unlock(&comm->lock);
    if (!found)
        return result_set(ncclInvalidUsage, "the handle is not registered with this communicator");
    return ncclSuccess;
}
WITH_PROFILING_NAME(ncclCommDeregister);

ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *buffer, size_t bytes,
                                    ncclWindow_t *window, UNUSED int flags)
{
    return ncclCommRegister(comm, buffer, bytes, (void **)window);
}
WITH_PROFILING_NAME(ncclCommWindowRegister);

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window)
{
    return ncclCommDeregister(comm, window);
}
WITH_PROFILING_NAME(ncclCommWindowDeregister);
