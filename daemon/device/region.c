#include "daemon/device/region.h"

#include "daemon/core/worker.h"
#include "daemon/device/host.h"

/* An id is a slot in the table, under a serial number that never repeats. */
#define SLOT_BITS 20
#define SLOT_MASK ((1U << SLOT_BITS) - 1)

static struct {
    pthread_mutex_t lock;
    struct region **slots;
    uint32_t room, used, next;
    uint64_t serial;
    struct region_totals totals;
} table = {.lock = PTHREAD_MUTEX_INITIALIZER};

static _Atomic uint64_t dropped_count, unmapped_count;

struct region *region_new(uint64_t owner)
{
    struct region *region = calloc(1, sizeof *region);
    if (region) {
        region->fd = -1;
        region->owner = owner;
        region->holders = 1;
        list_init(&region->of_owner);
    }
    return region;
}

static uint64_t *total_bytes(const struct region *region)
{
    return region->device == &host_device ? &table.totals.host_bytes : &table.totals.gpu_bytes;
}

/* Keeps the table at most half full, so that a free slot is near. */
static bool table_make_room(void)
{
    if (2 * table.used < table.room)
        return true;
    uint32_t room = table.room ? 2 * table.room : 256;
    struct region **slots =
        room <= SLOT_MASK + 1 ? reallocarray(table.slots, room, sizeof(struct region *)) : NULL;
    if (!slots)
        return false;
    memset(slots + table.room, 0, (room - table.room) * sizeof(struct region *));
    table.slots = slots;
    table.room = room;
    return true;
}

coll_status region_publish(struct region *region, struct error *err)
{
    pthread_mutex_lock(&table.lock);
    if (table_make_room()) {
        while (table.slots[table.next])
            table.next = (table.next + 1) % table.room;
        table.slots[table.next] = region;
        table.used++;
        region->id = ++table.serial << SLOT_BITS | table.next;
        table.totals.regions++;
        *total_bytes(region) += region->bytes;
    }
    pthread_mutex_unlock(&table.lock);
    return region->id ? COLL_OK
                      : error_set(err, COLL_ERR_LIMIT, "colld holds too many memory regions");
}

void region_withdraw(struct region *region)
{
    pthread_mutex_lock(&table.lock);
    table.slots[region->id & SLOT_MASK] = NULL;
    table.used--;
    pthread_mutex_unlock(&table.lock);
}

struct region *region_find(uint64_t id, uint64_t owner)
{
    pthread_mutex_lock(&table.lock);
    struct region *region = (id & SLOT_MASK) < table.room ? table.slots[id & SLOT_MASK] : NULL;
    if (region && region->id == id && region->owner == owner)
        atomic_fetch_add(&region->holders, 1);
    else
        region = NULL;
    pthread_mutex_unlock(&table.lock);
    return region;
}

static void region_release(struct message *message)
{
    struct region *region = CONTAINER_OF(message, struct region, release);
    if (region->device)
        region->device->ops->unmap(region->device, region);
    close_fd(&region->fd);
    charge_refund(&region->for_itself);
    charge_refund(&region->for_bytes);
    if (region->id) {
        pthread_mutex_lock(&table.lock);
        table.totals.regions--;
        *total_bytes(region) -= region->bytes;
        pthread_mutex_unlock(&table.lock);
    }
    free(region);
    unmapped_count++;
}

void region_drop(struct region *region)
{
    if (!region || atomic_fetch_sub(&region->holders, 1) > 1)
        return;
    dropped_count++;
    worker_post(&region->release, region_release);
}

uint64_t regions_dropped(void)
{
    return dropped_count;
}

bool regions_are_unmapped(uint64_t dropped)
{
    return unmapped_count >= dropped;
}

struct region_totals region_totals(void)
{
    pthread_mutex_lock(&table.lock);
    struct region_totals totals = table.totals;
    pthread_mutex_unlock(&table.lock);
    return totals;
}
