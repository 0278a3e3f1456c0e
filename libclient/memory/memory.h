/* Memory that the daemon can reach: what coll_mem_alloc() made, and GPU allocations it imported. */
#pragma once

#include "libclient/client/device.h"
#include "libclient/memory/revocation.h"

struct allocation {
    struct list node;
    char *base;
    size_t bytes;
    uint64_t region;              /* 0 if the daemon could not import it */
    struct client_device *device; /* NULL for host memory */
    uint64_t buffer_id;           /* the driver's, for GPU memory */
    enum { OWNER_APPLICATION, OWNER_MEM_ALLOC, OWNER_LIBRARY } owner;
    struct revocation revocation; /* for host memory from coll_mem_alloc() */
};

/* Zeroed memory, known to the daemon if it can be. These are in no table. */
coll_status allocation_create(struct coll_client *client, struct client_device *device,
                              size_t bytes, struct allocation *allocation, struct error *err);
void allocation_destroy(struct coll_client *client, struct allocation *allocation);

/* Maps the host memory of a Region reply. */
coll_status allocation_map(struct allocation *allocation, const struct rpc_reply *reply,
                           struct error *err);

/* Copies the entry for host memory from coll_mem_alloc(), if the address lies in any. */
bool memory_find_host(struct coll_client *client, const void *address, struct allocation *found);

/*
 * Takes a range of such memory away from everyone else who has mapped it. It cannot be shared
 * again. Returns false, for now, if the system has no memory for that.
 */
bool memory_revoke(struct coll_client *client, struct byte_range range);
bool memory_is_revoked(struct coll_client *client, struct byte_range range);

/* Imports the allocation, once. *region is 0 if the memory must be staged instead. */
coll_status memory_import(struct coll_client *client, struct client_device *device,
                          const struct gpu_pointer *where, uint64_t *region, struct error *err);

/* Finds out whether the daemon can use the GPU, and sets device->closed if not. */
coll_status memory_probe(struct coll_client *client, struct client_device *device,
                         struct error *err);

/* Releases the imports of memory that the application has freed. */
void memory_sweep(struct coll_client *client);
void memory_clear(struct coll_client *client);
