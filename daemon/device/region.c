#include "daemon/device/region.h"

#include "daemon/core/worker.h"
#include "daemon/device/host.h"

#define MOST_REGIONS (1U << 19)

static struct {
    pthread_mutex_t lock;
    struct hash_table regions;
    uint64_t last_id;
    struct region_totals totals;
} table = {.lock = PTHREAD_MUTEX_INITIALIZER};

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

/* Ids follow the clock, so that those of a client that has come from a sibling stay unique. */
coll_status region_publish(struct region *region, struct error *err)
{
    pthread_mutex_lock(&table.lock);
    region->is_published = (table.regions.buckets || hash_table_init(&table.regions)) &&
                           table.regions.node_count < MOST_REGIONS;
    if (region->is_published) {
        table.last_id = max_u64(table.last_id + 1, clock_now());
        region->id = region->id ? region->id : table.last_id;
        hash_table_insert(&table.regions, &region->in_table, hash_mix(region->owner, region->id));
        table.totals.regions++;
        *total_bytes(region) += region->bytes;
    }
    pthread_mutex_unlock(&table.lock);
    return region->is_published
               ? COLL_OK
               : error_set(err, COLL_ERR_LIMIT, "colld holds too many memory regions");
}

void region_withdraw(struct region *region)
{
    pthread_mutex_lock(&table.lock);
    hash_table_remove(&table.regions, &region->in_table);
    pthread_mutex_unlock(&table.lock);
}

struct region *region_find(uint64_t id, uint64_t owner)
{
    struct region *found = NULL;
    pthread_mutex_lock(&table.lock);
    for (struct hash_node *node = NULL;
         !found && table.regions.buckets &&
         (node = hash_table_find(&table.regions, hash_mix(owner, id), node));) {
        struct region *region = CONTAINER_OF(node, struct region, in_table);
        found = region->id == id && region->owner == owner ? region : NULL;
    }
    if (found)
        atomic_fetch_add(&found->holders, 1);
    pthread_mutex_unlock(&table.lock);
    return found;
}

struct region *region_find_mapped(uint64_t id, uint64_t owner)
{
    struct region *region = region_find(id, owner);
    if (!region || region->device)
        return region;
    region_drop(region);
    return NULL;
}

static void region_free(struct message *message)
{
    struct region *region = CONTAINER_OF(message, struct region, release);
    struct account *account = region_account(region);
    if (region->device)
        region->device->ops->unmap(region->device, region);
    close_fd(&region->fd);
    charge_refund(&region->for_itself);
    charge_refund(&region->for_bytes);
    charge_refund(&region->for_fd);
    charge_refund(&region->for_mapping);
    if (region->is_published) {
        pthread_mutex_lock(&table.lock);
        table.totals.regions--;
        *total_bytes(region) -= region->bytes;
        pthread_mutex_unlock(&table.lock);
    }
    free(region);
    if (account)
        account->regions_unmapped++;
}

static void region_release(struct message *message)
{
    struct region *region = CONTAINER_OF(message, struct region, release);
    worker_finish_freeing(region_account(region),
                          region->device == &host_device ? region->bytes : 0, message, region_free);
}

void region_drop(struct region *region)
{
    if (!region || atomic_fetch_sub(&region->holders, 1) > 1)
        return;
    struct account *account = region_account(region);
    if (account)
        account->regions_dropped++;
    worker_post_for(account, &region->release, region_release);
}

struct region_totals region_totals(void)
{
    pthread_mutex_lock(&table.lock);
    struct region_totals totals = table.totals;
    pthread_mutex_unlock(&table.lock);
    return totals;
}
