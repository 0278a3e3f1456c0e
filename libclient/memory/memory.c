#include "libclient/memory/memory.h"

#include "libclient/memory/table.h"
#include "proto/limits.h"

#define PROBE_BYTES 256

bool memory_find_host(struct coll_client *client, const void *address, struct allocation *found)
{
    return table_copy(client, address, found) && !found->device;
}

bool memory_is_allocated(struct coll_client *client, const void *address)
{
    struct allocation found;
    return table_copy(client, address, &found) && found.owner == OWNER_MEM_ALLOC;
}

static struct byte_range allocation_range(const struct allocation *allocation)
{
    return (struct byte_range){allocation->base, allocation->bytes};
}

/* NULL if the caller has freed the memory under its call. */
static struct allocation *table_find_revocable(struct coll_client *client, struct byte_range range)
{
    struct allocation *found = table_find(client, range.start, 1);
    return found && found->revocation.twin &&
                   range_fits((uint64_t)(range.start - found->base), range.bytes, found->bytes)
               ? found
               : NULL;
}

bool memory_revoke(struct coll_client *client, struct byte_range range)
{
    client->has_revoked = true;
    pthread_mutex_lock(&client->memory_lock);
    struct allocation *found = table_find_revocable(client, range);
    bool remapped = found && revocation_remap(&found->revocation, allocation_range(found), range);
    pthread_mutex_unlock(&client->memory_lock);
    if (remapped)
        revocation_copy(range);
    return remapped || !found;
}

bool memory_is_revoked(struct coll_client *client, struct byte_range range)
{
    if (!client->has_revoked)
        return false;
    pthread_mutex_lock(&client->memory_lock);
    const struct allocation *found = table_find_revocable(client, range);
    bool revoked = found && revocation_touches(&found->revocation, allocation_range(found), range);
    pthread_mutex_unlock(&client->memory_lock);
    return revoked;
}

/* The memory stays until the client goes, since freeing it would wait for the GPU's streams. */
coll_status memory_probe(struct coll_client *client, struct client_device *device,
                         struct error *err)
{
    struct allocation allocation;
    if (device->probe)
        return COLL_OK;
    if (allocation_create(client, device, PROBE_BYTES, &allocation, err) ||
        table_add(client, &allocation, err))
        return err->status;
    device->probe = allocation.base;
    return COLL_OK;
}

void memory_forget_daemon(struct coll_client *client)
{
    pthread_mutex_lock(&client->memory_lock);
    list_for_each(struct allocation, allocation, &client->allocations, node) {
        if (allocation_is_orphaned(client, allocation))
            allocation->region = 0;
        allocation->uses.refused = false;
    }
    pthread_mutex_unlock(&client->memory_lock);
}

void memory_clear(struct coll_client *client)
{
    struct list taken = {&taken, &taken};
    pthread_mutex_lock(&client->memory_lock);
    list_for_each(struct allocation, allocation, &client->allocations, node) {
        if (allocation->device) /* The connection's end releases it, with no wait for the daemon. */
            allocation->region = 0;
        table_take(client, allocation, &taken);
    }
    pthread_mutex_unlock(&client->memory_lock);
    allocations_destroy(client, &taken);
}

coll_status memory_alloc(struct coll_client *client, size_t bytes, struct client_device *device,
                         bool may_be_virtual, void **ptr, struct error *err)
{
    if (bytes > MAX_BUFFER_BYTES)
        return error_set(err, COLL_ERR_NO_MEMORY, "cannot allocate %zu bytes: the limit is %zu",
                         bytes, (size_t)MAX_BUFFER_BYTES);
    struct allocation allocation = {.bytes = max_u64(bytes, 1),
                                    .device = device,
                                    .is_virtual = device && may_be_virtual,
                                    .owner = OWNER_MEM_ALLOC};
    if (allocation_fill(client, &allocation, err) || table_add(client, &allocation, err))
        return err->status;
    *ptr = allocation.base;
    return COLL_OK;
}

coll_status coll_mem_alloc(coll_client *client, size_t bytes, int ordinal, void **ptr)
{
    if (!ptr)
        return last_error_null("coll_mem_alloc", "ptr");
    *ptr = NULL;
    if (client_check(client, "coll_mem_alloc"))
        return COLL_ERR_INVALID;
    struct error err;
    struct client_device *device = NULL;
    if ((ordinal != COLL_HOST && device_get(client, ordinal, &device, &err)) ||
        memory_alloc(client, bytes, device, true, ptr, &err))
        return last_error_publish(&err);
    return COLL_OK;
}

coll_status memory_free(struct coll_client *client, void *ptr)
{
    struct list taken = {&taken, &taken};
    pthread_mutex_lock(&client->memory_lock);
    struct allocation *allocation = table_find(client, ptr, 1);
    if (allocation && allocation->base == ptr && allocation->owner == OWNER_MEM_ALLOC)
        table_take(client, allocation, &taken);
    pthread_mutex_unlock(&client->memory_lock);
    if (list_empty(&taken))
        return last_error_set(COLL_ERR_INVALID,
                              "coll_mem_free: ptr %p is not from this client's coll_mem_alloc()",
                              ptr);
    allocations_destroy(client, &taken);
    return COLL_OK;
}
