#include "libclient/memory/table.h"

#include <search.h>

/* Ranges that overlap compare as equal. */
static int allocation_compare(const void *left, const void *right)
{
    const struct allocation *a = left, *b = right;
    if ((uintptr_t)a->base + a->bytes <= (uintptr_t)b->base)
        return -1;
    return (uintptr_t)b->base + b->bytes <= (uintptr_t)a->base;
}

struct allocation *table_find(struct coll_client *client, const void *base, size_t bytes)
{
    struct allocation key = {.base = (char *)base, .bytes = bytes};
    struct allocation **found = tfind(&key, &client->allocation_tree, allocation_compare);
    return found ? *found : NULL;
}

void table_take(struct coll_client *client, struct allocation *allocation, struct list *taken)
{
    tdelete(allocation, &client->allocation_tree, allocation_compare);
    client->allocation_count--;
    client->allocation_changes++;
    list_remove(&allocation->node);
    list_append(taken, &allocation->node);
}

void allocations_destroy(struct coll_client *client, struct list *taken)
{
    list_for_each(struct allocation, allocation, taken, node) {
        allocation_destroy(client, allocation);
        free(allocation);
    }
}

coll_status table_add(struct coll_client *client, struct allocation *allocation, struct error *err)
{
    struct allocation *entry = malloc(sizeof *entry), *old, spare = *allocation;
    struct list stale = {&stale, &stale};
    bool added = false;
    pthread_mutex_lock(&client->memory_lock);
    while ((old = table_find(client, allocation->base, allocation->bytes)) &&
           !(old->device && old->buffer_id == allocation->buffer_id)) {
        table_take(client, old, &stale);
        old->base = old->companion = NULL;
    }
    if (old) {
        if (!old->region) {
            old->region = spare.region;
            old->generation = spare.generation;
            old->uses = spare.uses;
            spare.region = 0;
        }
        if (!old->charge) {
            old->charge = spare.charge;
            spare.charge = NULL;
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

bool table_copy(struct coll_client *client, const void *address, struct allocation *copy)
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
