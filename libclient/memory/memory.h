/*
 * The application's memory that the daemon can reach: what coll_mem_alloc() made, and the GPU
 * allocations that calls have had imported (import.h). A look-up returns a copy. Any thread may
 * call these.
 */
#pragma once

#include "libclient/memory/allocation.h"

/* Copies the entry for host memory from coll_mem_alloc(), if the address lies in any. */
bool memory_find_host(struct coll_client *client, const void *address, struct allocation *found);

/* Whether the address lies in any memory from coll_mem_alloc(). */
bool memory_is_allocated(struct coll_client *client, const void *address);

/* The end of coll_mem_alloc() and of coll_mem_free(). The device is NULL for host memory. */
coll_status memory_alloc(struct coll_client *client, size_t bytes, struct client_device *device,
                         bool may_be_virtual, void **ptr, struct error *err);
coll_status memory_free(struct coll_client *client, void *ptr);

/*
 * Takes a range of such memory away from everyone else who has mapped it. It cannot be shared
 * again. Returns false, for now, if the system has no memory for that.
 */
bool memory_revoke(struct coll_client *client, struct byte_range range);
bool memory_is_revoked(struct coll_client *client, struct byte_range range);

/* Finds out whether the daemon can use the GPU, and sets device->closed if not. */
coll_status memory_probe(struct coll_client *client, struct client_device *device,
                         struct error *err);

/* GPU memory will be imported again. Host memory that was not restored is staged from now on. */
void memory_forget_daemon(struct coll_client *client);
void memory_clear(struct coll_client *client);
