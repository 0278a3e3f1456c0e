/*
 * One block of host or GPU memory that the daemon can reach, and knows as a region. The daemon
 * makes host memory and the library maps it; the library allocates GPU memory and the daemon
 * imports it. Whoever holds the struct owns the memory, and any thread may call these.
 */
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
    bool awaits_export; /* from coll_mem_alloc(), until a call in the daemon lane uses it */
    enum { OWNER_APPLICATION, OWNER_MEM_ALLOC, OWNER_LIBRARY } owner;
    struct revocation revocation; /* for host memory from coll_mem_alloc() */
};

/* Zeroed memory, known to the daemon if it can be. It is not entered in the client's table. */
coll_status allocation_create(struct coll_client *client, struct client_device *device,
                              size_t bytes, struct allocation *allocation, struct error *err);
void allocation_destroy(struct coll_client *client, struct allocation *allocation);

/* Like allocation_create(), for an allocation whose bytes, device and owner are set. */
coll_status allocation_fill(struct coll_client *client, struct allocation *allocation,
                            struct error *err);

/* Has the daemon import GPU memory. If it cannot, the region stays 0 and calls stage the data. */
coll_status allocation_export(struct coll_client *client, struct allocation *allocation,
                              struct error *err);

/* Maps the host memory of a Region reply. */
coll_status allocation_map(struct allocation *allocation, const struct rpc_reply *reply,
                           struct error *err);

/* Tells the daemon that a region is no longer used. Takes 0. */
void region_release(struct coll_client *client, uint64_t region);
