#include "libclient/memory/memory.h"

#include "proto/limits.h"

#include <search.h>

#define PROBE_BYTES 256
/* On one GPU. NCCL takes more for each communicator, so what fits beside that fits beside this. */
#define MOST_KEPT (576 * MIB)
/* Up to here, two more copies cost less than an import. */
#define MOST_STAGED (64 * MIB)
/* A GPU with less to spare is not asked for a staging ring. */
#define ROOM_TO_STAGE (1024 * MIB)
/* An allocation of this size is imported anew for each of its first few calls. */
#define LARGE_ALLOCATION (64 * MIB)
#define BRIEF_IMPORTS 2
/* An import is out of use after this long, or after so many of its longest pauses if that is more.
 */
#define SHORTEST_KEEP (1 * SECOND)
#define PAUSES_KEPT 4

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
    client->allocation_changes++;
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
 * application has freed, unless it has the same buffer id. Then it gets the import if it has none,
 * and *allocation becomes that entry.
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
        if (!old->region) {
            old->region = spare.region;
            old->generation = spare.generation;
            old->uses = spare.uses;
            spare.region = 0;
        }
        *allocation = *old;
    } else if (entry) {
        *entry = *allocation;
        if ((added = tsearch(entry, &client->allocation_tree, allocation_compare))) {
            list_append(&client->allocations, &entry->node);
            client->allocation_count++;
            client->allocation_changes++;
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

/* Counts a use of the allocation's entry, and copies that over it, if there is one. */
static void table_note_use(struct coll_client *client, struct allocation *allocation)
{
    uint64_t now = clock_now();
    pthread_mutex_lock(&client->memory_lock);
    struct allocation *entry = table_find(client, allocation->base, 1);
    if (!entry || !entry->device || entry->buffer_id != allocation->buffer_id)
        entry = allocation;
    struct allocation_uses *uses = &entry->uses;
    if (uses->count++ && now > uses->last)
        uses->longest_pause = max_u64(uses->longest_pause, now - uses->last);
    uses->last = now;
    *allocation = *entry;
    pthread_mutex_unlock(&client->memory_lock);
}

static bool allocation_is_large(const struct allocation *allocation)
{
    return allocation->owner == OWNER_APPLICATION && allocation->bytes >= LARGE_ALLOCATION;
}

struct kept_bytes {
    uint64_t all, large;
};

/* The table is locked. */
static struct kept_bytes table_kept(struct coll_client *client, const struct client_device *device)
{
    struct kept_bytes kept = {0};
    list_for_each(struct allocation, allocation, &client->allocations, node) {
        if (allocation->device != device || !allocation->region ||
            allocation->owner != OWNER_APPLICATION)
            continue;
        kept.all += allocation->bytes;
        kept.large += allocation_is_large(allocation) ? allocation->bytes : 0;
    }
    return kept;
}

/* Whether the application could not replace so much memory while the daemon held it. */
static bool device_lacks(struct client_device *device, uint64_t bytes)
{
    size_t available;
    DEVICE_GUARD(guard, device);
    return !guard.error && !guard.driver->memory_available(&available) && available < bytes;
}

enum import_term { IMPORT_NONE, IMPORT_BRIEF, IMPORT_KEPT };

/* Large allocations leave some room to small ones, whose calls an import would slow the most. */
static enum import_term import_choose(struct coll_client *client,
                                      const struct allocation *allocation, struct import_use use)
{
    if (allocation->owner != OWNER_APPLICATION || use.user == IMPORT_FOR_OLD_GRAPH)
        return IMPORT_KEPT;
    pthread_mutex_lock(&client->memory_lock);
    struct kept_bytes kept = table_kept(client, allocation->device);
    pthread_mutex_unlock(&client->memory_lock);
    bool is_large = allocation_is_large(allocation);
    bool fits = kept.all + allocation->bytes <= MOST_KEPT &&
                (!is_large || kept.large + allocation->bytes <= MOST_KEPT - LARGE_ALLOCATION);
    if (use.user == IMPORT_FOR_GRAPH)
        return fits ? IMPORT_KEPT : IMPORT_NONE;
    if (!fits)
        return use.bytes > MOST_STAGED || device_lacks(allocation->device, ROOM_TO_STAGE)
                   ? IMPORT_BRIEF
                   : IMPORT_NONE;
    return is_large && (allocation->uses.count <= BRIEF_IMPORTS ||
                        device_lacks(allocation->device, kept.large + allocation->bytes))
               ? IMPORT_BRIEF
               : IMPORT_KEPT;
}

coll_status memory_import(struct coll_client *client, const struct gpu_pointer *where,
                          struct import_use use, struct import *import, struct error *err)
{
    struct allocation allocation = {
        .base = where->base, .bytes = where->bytes, .device = use.device, .buffer_id = where->id};
    *import = (struct import){0};
    if (!where->exportable || use.device->closed)
        return COLL_OK;
    table_note_use(client, &allocation);
    import->region = allocation.region;
    if (allocation.region || allocation.uses.refused)
        return COLL_OK;
    enum import_term term = import_choose(client, &allocation, use);
    if (term == IMPORT_NONE)
        return COLL_OK;
    if (allocation_export(client, &allocation, err))
        return err->status;
    allocation.uses.refused = !allocation.region;
    if (allocation.region && term == IMPORT_BRIEF) {
        *import = (struct import){allocation.region, true};
        allocation.region = 0;
    }
    allocation.owner = OWNER_APPLICATION; /* of this copy, which is not to free the memory */
    if (table_add(client, &allocation, err))
        return err->status;
    import->region = import->region ? import->region : allocation.region;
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

static bool import_should_end(struct coll_client *client, const struct allocation *allocation,
                              uint64_t drained)
{
    const struct allocation_uses *uses = &allocation->uses;
    if (allocation->owner != OWNER_APPLICATION || !allocation->region || drained <= uses->last)
        return false;
    return drained - uses->last > max_u64(SHORTEST_KEEP, PAUSES_KEPT * uses->longest_pause) ||
           (allocation_is_large(allocation) &&
            device_lacks(allocation->device, table_kept(client, allocation->device).large));
}

/* Those out of use keep their entries, so that a slow loop is known by its pauses. */
void memory_sweep(struct coll_client *client, uint64_t drained)
{
    struct list taken = {&taken, &taken};
    uint64_t regions[256];
    size_t count = 0;
    pthread_mutex_lock(&client->memory_lock);
    list_for_each(struct allocation, allocation, &client->allocations, node) {
        if (allocation_was_freed(allocation)) {
            table_take(client, allocation, &taken);
        } else if (count < ARRAY_SIZE(regions) && import_should_end(client, allocation, drained)) {
            regions[count++] = allocation->region;
            allocation->region = 0;
        }
    }
    pthread_mutex_unlock(&client->memory_lock);
    allocations_destroy(client, &taken);
    while (count)
        region_release(client, regions[--count]);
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
