#include "libclient/memory/memory.h"

#include "proto/limits.h"

#include <search.h>

#define PROBE_BYTES 256

/* Ranges that overlap compare as equal. */
static int allocation_compare(const void *left, const void *right)
{
    const struct allocation *a = left, *b = right;
    if ((uintptr_t)a->base + a->bytes <= (uintptr_t)b->base)
        return -1;
    return (uintptr_t)b->base + b->bytes <= (uintptr_t)a->base;
}

static struct allocation *table_find(struct coll_client *client, const void *base, size_t bytes)
{
    struct allocation key = {.base = (char *)base, .bytes = bytes};
    struct allocation **found = tfind(&key, &client->allocation_tree, allocation_compare);
    return found ? *found : NULL;
}

static void table_take(struct coll_client *client, struct allocation *allocation,
                       struct list *taken)
{
    tdelete(allocation, &client->allocation_tree, allocation_compare);
    client->allocation_count--;
    list_remove(&allocation->node);
    list_append(taken, &allocation->node);
}

static void allocations_destroy(struct coll_client *client, struct list *taken)
{
    list_for_each(struct allocation, allocation, taken, node) {
        allocation_destroy(client, allocation);
        free(allocation);
    }
}

/*
 * Takes over the memory, also on failure. An older entry at its address is for memory that the
 * application has freed, unless another thread has just imported the same. Then *allocation
 * becomes that entry.
 */
static coll_status table_add(struct coll_client *client, struct allocation *allocation,
                             struct error *err)
{
    struct allocation *entry = malloc(sizeof *entry), *old, spare = *allocation;
    struct list stale = {&stale, &stale};
    bool added = false;
    pthread_mutex_lock(&client->memory_lock);
    while ((old = table_find(client, allocation->base, allocation->bytes)) &&
           !(old->device && old->buffer_id == allocation->buffer_id)) {
        table_take(client, old, &stale);
        old->base = NULL;
    }
    if (old) {
        *allocation = *old;
    } else if (entry) {
        *entry = *allocation;
        if ((added = tsearch(entry, &client->allocation_tree, allocation_compare))) {
            list_append(&client->allocations, &entry->node);
            client->allocation_count++;
        }
    }
    pthread_mutex_unlock(&client->memory_lock);
    allocations_destroy(client, &stale);
    if (added)
        return COLL_OK;
    free(entry);
    allocation_destroy(client, &spare);
    return old ? COLL_OK : error_set(err, COLL_ERR_NO_MEMORY, "out of memory");
}

static bool table_copy(struct coll_client *client, const void *address, struct allocation *copy)
{
    if (!atomic_load_explicit(&client->allocation_count, memory_order_relaxed))
        return false;
    pthread_mutex_lock(&client->memory_lock);
    const struct allocation *found = table_find(client, address, 1);
    if (found)
        *copy = *found;
    pthread_mutex_unlock(&client->memory_lock);
    return found;
}

bool memory_find_host(struct coll_client *client, const void *address, struct allocation *found)
{
    return table_copy(client, address, found) && !found->device;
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

/* *copy is of an entry, and gets its region. Another thread may be doing the same. */
static coll_status table_export(struct coll_client *client, struct allocation *copy,
                                struct error *err)
{
    if (allocation_export(client, copy, err))
        return err->status;
    uint64_t spare = copy->region;
    pthread_mutex_lock(&client->memory_lock);
    struct allocation *entry = table_find(client, copy->base, 1);
    if (entry && entry->awaits_export && entry->buffer_id == copy->buffer_id) {
        entry->awaits_export = false;
        entry->region = spare;
        spare = 0;
    }
    copy->region = entry ? entry->region : 0;
    pthread_mutex_unlock(&client->memory_lock);
    region_release(client, spare);
    return COLL_OK;
}

coll_status memory_import(struct coll_client *client, struct client_device *device,
                          const struct gpu_pointer *where, uint64_t *region, struct error *err)
{
    struct allocation allocation;
    *region = 0;
    if (!where->exportable || device->closed)
        return COLL_OK;
    if (!table_copy(client, where->base, &allocation) || !allocation.device ||
        allocation.buffer_id != where->id) {
        allocation = (struct allocation){
            .base = where->base, .bytes = where->bytes, .device = device, .buffer_id = where->id};
        if (allocation_export(client, &allocation, err) || table_add(client, &allocation, err))
            return err->status;
    } else if (allocation.awaits_export && table_export(client, &allocation, err)) {
        return err->status;
    }
    *region = allocation.region;
    return COLL_OK;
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

static bool allocation_was_freed(const struct allocation *allocation)
{
    struct gpu_pointer where;
    if (allocation->owner != OWNER_APPLICATION)
        return false;
    allocation->device->driver->pointer_describe(allocation->base, &where);
    return where.memory != GPU_MEMORY_DEVICE || where.id != allocation->buffer_id;
}

static void table_prune(struct coll_client *client, bool all)
{
    struct list taken = {&taken, &taken};
    pthread_mutex_lock(&client->memory_lock);
    list_for_each(struct allocation, allocation, &client->allocations, node)
        if (all || allocation_was_freed(allocation))
            table_take(client, allocation, &taken);
    pthread_mutex_unlock(&client->memory_lock);
    allocations_destroy(client, &taken);
}

void memory_sweep(struct coll_client *client)
{
    table_prune(client, false);
}

void memory_clear(struct coll_client *client)
{
    table_prune(client, true);
}

coll_status coll_mem_alloc(coll_client *client, size_t bytes, int ordinal, void **ptr)
{
    if (!ptr)
        return last_error_null("coll_mem_alloc", "ptr");
    *ptr = NULL;
    if (client_check(client, "coll_mem_alloc"))
        return COLL_ERR_INVALID;
    if (bytes > MAX_BUFFER_BYTES)
        return last_error_set(COLL_ERR_NO_MEMORY, "cannot allocate %zu bytes: the limit is %zu",
                              bytes, (size_t)MAX_BUFFER_BYTES);
    struct error err;
    struct allocation allocation = {.bytes = max_u64(bytes, 1), .owner = OWNER_MEM_ALLOC};
    if ((ordinal != COLL_HOST && device_get(client, ordinal, &allocation.device, &err)) ||
        allocation_fill(client, &allocation, &err) || table_add(client, &allocation, &err))
        return last_error_publish(&err);
    *ptr = allocation.base;
    return COLL_OK;
}

coll_status coll_mem_free(coll_client *client, void *ptr)
{
    if (!ptr)
        return COLL_OK;
    if (client_check(client, "coll_mem_free"))
        return COLL_ERR_INVALID;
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
