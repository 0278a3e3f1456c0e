#include "libclient/memory/import.h"

#include "libclient/memory/memory.h"
#include "libclient/memory/table.h"

/* Up to here, two more copies cost less than an import. */
#define MOST_STAGED (64 * MIB)
/* A GPU with less to spare is not asked for a staging ring. */
#define ROOM_TO_STAGE (1024 * MIB)
/* A large allocation is imported anew for each of its first few calls. */
#define BRIEF_IMPORTS 2
/* An import is out of use after this long, or after so many of its longest pauses if that is more.
 */
#define SHORTEST_KEEP (1 * SECOND)
#define PAUSES_KEPT 4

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

/* Whether the application could not replace so much memory while the daemon held it. */
static bool device_lacks(struct client_device *device, uint64_t bytes)
{
    size_t available;
    DEVICE_GUARD(guard, device);
    return !guard.error && !guard.driver->memory_available(&available) && available < bytes;
}

bool device_has_room(struct client_device *device, uint64_t bytes)
{
    return !device_lacks(device, bytes + ROOM_TO_STAGE);
}

enum import_term { IMPORT_NONE, IMPORT_BRIEF, IMPORT_KEPT };

static bool import_should_be_brief(const struct allocation *allocation)
{
    return allocation_is_large(allocation) &&
           (allocation->uses.count <= BRIEF_IMPORTS ||
            device_lacks(allocation->device, allocation->device->kept_large_bytes));
}

static bool use_may_stage(struct import_use use)
{
    return !use.stages_whole && (use.is_captured || use.bytes <= MOST_STAGED) &&
           device_has_room(use.device, 0);
}

/* Sets the charge of this copy of the entry, if the import needs a new one. */
static enum import_term import_choose(struct allocation *allocation, struct import_use use)
{
    bool is_charged = allocation->charge; /* for an import by an earlier daemon */
    allocation->charge = NULL;
    if (allocation->owner != OWNER_APPLICATION || is_charged)
        return IMPORT_KEPT;
    struct import_charge *charge = import_charge_take(use.device, allocation->bytes, false);
    if (!charge && use_may_stage(use))
        return IMPORT_NONE;
    if (!use.is_captured && (!charge || import_should_be_brief(allocation))) {
        import_charge_drop(charge);
        return IMPORT_BRIEF;
    }
    allocation->charge = charge ? charge : import_charge_take(use.device, allocation->bytes, true);
    return IMPORT_KEPT;
}

coll_status memory_import(struct coll_client *client, const struct gpu_pointer *where,
                          struct import_use use, struct import *import, struct error *err)
{
    struct allocation allocation = {.base = where->base,
                                    .bytes = where->bytes,
                                    .device = use.device,
                                    .buffer_id = where->id,
                                    .is_virtual = where->is_virtual};
    *import = (struct import){0};
    /* The application may map other pages at its own virtual memory, and replay a graph on them. */
    if (!where->exportable || use.device->closed ||
        (where->is_virtual && !memory_is_allocated(client, where->base)))
        return COLL_OK;
    table_note_use(client, &allocation);
    import->region = allocation.region;
    if (allocation.region || allocation.uses.refused)
        return COLL_OK;
    enum import_term term = import_choose(&allocation, use);
    if (term == IMPORT_NONE)
        return COLL_OK;
    coll_status status = allocation_export(client, &allocation, err);
    if (!allocation.region) {
        import_charge_drop(allocation.charge);
        allocation.charge = NULL;
    }
    if (status)
        return status;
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

struct import_charge *memory_hold_charge(struct coll_client *client, const void *address)
{
    pthread_mutex_lock(&client->memory_lock);
    const struct allocation *entry = table_find(client, address, 1);
    struct import_charge *charge = entry ? entry->charge : NULL;
    if (charge)
        charge->holders++;
    pthread_mutex_unlock(&client->memory_lock);
    return charge;
}

static bool allocation_was_freed(const struct allocation *allocation)
{
    struct gpu_pointer where;
    if (allocation->owner != OWNER_APPLICATION)
        return false;
    allocation->device->driver->pointer_describe(allocation->base, &where);
    return where.memory != GPU_MEMORY_DEVICE || where.id != allocation->buffer_id;
}

/* While a graph holds it too, ending it would free nothing. */
static bool import_should_end(const struct allocation *allocation, uint64_t drained)
{
    const struct allocation_uses *uses = &allocation->uses;
    if (!allocation->charge || allocation->charge->holders > 1 || drained <= uses->last)
        return false;
    return allocation->charge->is_excess ||
           drained - uses->last > max_u64(SHORTEST_KEEP, PAUSES_KEPT * uses->longest_pause) ||
           (allocation_is_large(allocation) &&
            device_lacks(allocation->device, allocation->device->kept_large_bytes));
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
        } else if (count < ARRAY_SIZE(regions) && import_should_end(allocation, drained)) {
            regions[count++] = allocation->region;
            allocation->region = 0;
            import_charge_drop(allocation->charge);
            allocation->charge = NULL;
        }
    }
    pthread_mutex_unlock(&client->memory_lock);
    allocations_destroy(client, &taken);
    while (count)
        region_release(client, regions[--count]);
}
