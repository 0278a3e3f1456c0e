#include "libclient/memory/allocation.h"

#include "proto/limits.h"

#include <errno.h>
#include <stdio.h>
#include <sys/mman.h>

void region_release(struct coll_client *client, uint64_t region)
{
    Colld__Release release = COLLD__RELEASE__INIT;
    release.region = region;
    if (region)
        client_send(client, RPC(RELEASE), &release, NULL);
}

void region_release_and_wait(struct coll_client *client, uint64_t region)
{
    Colld__Release release = COLLD__RELEASE__INIT;
    release.region = region;
    struct error ignored;
    CLEANUP(rpc_reply_clear) struct rpc_reply reply = RPC_REPLY_INIT;
    if (region)
        client_call_once(client, RPC(RELEASE), &release, RPC_TIMEOUT, COLLD__REPLY__BODY__NOT_SET,
                         &reply, &ignored);
}

uint64_t region_deposit(struct coll_client *client, struct client_device *device, void *base)
{
    Colld__Deposit deposit = COLLD__DEPOSIT__INIT;
    Colld__Rpc message = COLLD__RPC__INIT;
    message.body_case = RPC(DEPOSIT);
    message.deposit = &deposit;
    CLEANUP(close_fd) int fd = -1;
    CLEANUP(rpc_reply_clear) struct rpc_reply reply = RPC_REPLY_INIT;
    DEVICE_GUARD(guard, device);
    if (guard.error || guard.driver->virtual_export(base, &fd) ||
        rpc_call_with_fd(&client->rpc, &message, fd, RPC_TIMEOUT, REPLY(REGION), &reply,
                         &(struct error){0}))
        return 0;
    return reply.reply->region->id;
}

static coll_status allocation_unmappable(const struct allocation *allocation, struct error *err)
{
    return error_set(err, COLL_ERR_NO_MEMORY, "cannot map %zu bytes: %s", allocation->bytes,
                     strerror(errno));
}

coll_status allocation_map(struct allocation *allocation, const struct rpc_reply *reply,
                           struct error *err)
{
    const Colld__Region *region = reply->reply->region;
    allocation->bytes = region->bytes;
    allocation->region = region->id;
    allocation->generation = reply->generation;
    if (reply->fds[0] < 0)
        return error_set(err, COLL_ERR_NO_MEMORY,
                         "shared memory did not arrive: out of file descriptors?");
    void *base = mmap(NULL, region->bytes, PROT_READ | PROT_WRITE, MAP_SHARED, reply->fds[0], 0);
    if (base == MAP_FAILED)
        return allocation_unmappable(allocation, err);
    allocation->base = base;
    return COLL_OK;
}

coll_status allocation_export(struct coll_client *client, struct allocation *allocation,
                              struct error *err)
{
    struct client_device *device = allocation->device;
    uint8_t handle[GPU_HANDLE_BYTES];
    CLEANUP(close_fd) int fd = -1;
    DEVICE_GUARD(guard, device);
    if (device->closed || guard.error ||
        (allocation->is_virtual ? device->driver->virtual_export(allocation->base, &fd)
                                : device->driver->ipc_export(allocation->base, handle)))
        return COLL_OK;
    Colld__GpuId id = device_id(device);
    Colld__Import import = COLLD__IMPORT__INIT;
    import.gpu = &id;
    if (allocation->is_virtual)
        import.virtual_bytes = allocation->bytes;
    else
        import.ipc_handle = (ProtobufCBinaryData){sizeof handle, handle};
    CLEANUP(rpc_reply_clear) struct rpc_reply reply = RPC_REPLY_INIT;
    if (client_call_with_fd(client, RPC(IMPORT), &import, fd, RPC_TIMEOUT, REPLY(REGION), &reply,
                            err))
        return err->status == COLL_ERR_DAEMON ? err->status : COLL_OK;
    allocation->region = reply.reply->region->id;
    allocation->generation = reply.generation;
    device->daemon_concurrent = reply.reply->region->concurrent;
    return COLL_OK;
}

/*
 * Its free must wait for the streams as cudaFree() does, and freeing the companion does just that.
 * Synchronizing the context would break another thread's capture.
 */
static bool allocation_create_virtual(struct allocation *allocation)
{
    const struct gpu_driver *driver = allocation->device->driver;
    return driver->virtual_alloc && allocation->bytes % GPU_PAGE_BYTES == 0 &&
           !driver->memory_alloc(1, (void **)&allocation->companion) &&
           !driver->virtual_alloc(allocation->bytes, (void **)&allocation->base);
}

static coll_status allocation_create_on_gpu(struct allocation *allocation, struct error *err)
{
    struct client_device *device = allocation->device;
    const struct gpu_driver *driver = device->driver;
    allocation->bytes = gpu_allocation_size(allocation->bytes);
    DEVICE_GUARD(guard, device);
    int error = guard.error;
    allocation->is_virtual =
        !error && allocation->is_virtual && allocation_create_virtual(allocation);
    if (!error && !allocation->is_virtual)
        error = driver->memory_alloc(allocation->bytes, (void **)&allocation->base);
    /* The fill may share a hardware queue with a stream that waits, so no call may need it. */
    bool zeroes = allocation->owner == OWNER_MEM_ALLOC;
    if (!error && zeroes)
        error = driver->memory_fill(allocation->base, 0, allocation->bytes, device->stream);
    if (!error && zeroes)
        error = driver->stream_synchronize(device->stream);
    if (error) {
        char action[64];
        snprintf(action, sizeof action, "allocate %zu bytes on the GPU", allocation->bytes);
        return gpu_error(err, driver, error, action);
    }
    struct gpu_pointer where;
    driver->pointer_describe(allocation->base, &where);
    allocation->buffer_id = where.id;
    return COLL_OK;
}

static coll_status allocation_create_on_host(struct coll_client *client,
                                             struct allocation *allocation, struct error *err)
{
    Colld__Allocate allocate = COLLD__ALLOCATE__INIT;
    allocate.bytes = allocation->bytes;
    CLEANUP(rpc_reply_clear) struct rpc_reply reply = RPC_REPLY_INIT;
    if (client_call(client, RPC(ALLOCATE), &allocate, RPC_TIMEOUT, REPLY(REGION), &reply, err))
        return err->status;
    if (allocation_map(allocation, &reply, err))
        return err->status;
    if (allocation->owner == OWNER_MEM_ALLOC &&
        !revocation_init(&allocation->revocation, reply.fds[0], allocation->bytes))
        return allocation_unmappable(allocation, err);
    if (!memfd_keep(client, &reply, &allocation->memfd))
        allocation->region = 0;
    return COLL_OK;
}

coll_status allocation_fill(struct coll_client *client, struct allocation *allocation,
                            struct error *err)
{
    coll_status status = allocation->device ? allocation_create_on_gpu(allocation, err)
                                            : allocation_create_on_host(client, allocation, err);
    /* The daemon that made it has just been replaced. */
    while (!status && !allocation->device && !allocation->region) {
        struct allocation wanted = {.bytes = allocation->bytes, .owner = allocation->owner};
        allocation_destroy(client, allocation);
        *allocation = wanted;
        status = allocation_create_on_host(client, allocation, err);
    }
    if (status)
        allocation_destroy(client, allocation);
    return status;
}

/* See GPU_PAGE_BYTES. Freeing the first try now would wait for the streams. */
static coll_status allocation_move_to_own_page(struct coll_client *client,
                                               struct allocation *allocation, struct error *err)
{
    struct allocation whole = {
        .bytes = GPU_PAGE_BYTES, .device = allocation->device, .owner = OWNER_LIBRARY};
    if (allocation_fill(client, &whole, &(struct error){0}))
        return COLL_OK;
    whole.companion = allocation->base;
    *allocation = whole;
    err->status = COLL_OK;
    return allocation_export(client, allocation, err);
}

coll_status allocation_create(struct coll_client *client, struct client_device *device,
                              size_t bytes, struct allocation *allocation, struct error *err)
{
    *allocation = (struct allocation){.bytes = bytes, .device = device, .owner = OWNER_LIBRARY};
    coll_status status = allocation_fill(client, allocation, err);
    if (status || !device)
        return status;
    err->status = COLL_OK;
    if (allocation_export(client, allocation, err) ||
        (err->status == COLL_ERR_DEVICE && allocation->bytes < GPU_PAGE_BYTES &&
         allocation_move_to_own_page(client, allocation, err))) {
        allocation_destroy(client, allocation);
        return err->status;
    }
    if (!allocation->region && err->status != COLL_ERR_LIMIT) /* which may pass */
        device->closed = true;
    return COLL_OK;
}

static void allocation_free_on_gpu(const struct allocation *allocation)
{
    DEVICE_GUARD(guard, allocation->device);
    if (guard.error)
        return;
    guard.driver->memory_free(allocation->companion);
    if (allocation->is_virtual && allocation->base)
        guard.driver->virtual_unmap(allocation->base, allocation->bytes);
    else
        guard.driver->memory_free(allocation->base);
}

/* Freeing GPU memory waits for the streams, so by then the daemon has seen every call on it. */
void allocation_destroy(struct coll_client *client, struct allocation *allocation)
{
    if (allocation->base && !allocation->device) {
        munmap(allocation->base, allocation->bytes);
        revocation_clear(&allocation->revocation, allocation->bytes);
    } else if ((allocation->base || allocation->companion) &&
               allocation->owner != OWNER_APPLICATION) {
        allocation_free_on_gpu(allocation);
    }
    if (allocation_is_orphaned(client, allocation))
        allocation->region = 0;
    memfd_free(client, allocation->memfd);
    if (allocation->device && allocation->owner == OWNER_MEM_ALLOC)
        region_release_and_wait(client, allocation->region);
    else
        region_release(client, allocation->region);
    import_charge_drop(allocation->charge);
    *allocation = (struct allocation){0};
}
