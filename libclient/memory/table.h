/*
 * The client's table of the application's memory that the daemon can reach, by address. It owns its
 * entries, and the client's memory_lock guards it. Only this folder uses it.
 */
#pragma once

#include "libclient/memory/allocation.h"

/* These two need the lock. What is taken is to be destroyed without it. */
struct allocation *table_find(struct coll_client *client, const void *base, size_t bytes);
void table_take(struct coll_client *client, struct allocation *allocation, struct list *taken);
void allocations_destroy(struct coll_client *client, struct list *taken);

/*
 * Takes over the memory, also on failure. An older entry at its address is for memory that the
 * application has freed, unless it has the same buffer id. Then it gets the import if it has none,
 * and *allocation becomes that entry.
 */
coll_status table_add(struct coll_client *client, struct allocation *allocation, struct error *err);

bool table_copy(struct coll_client *client, const void *address, struct allocation *copy);
