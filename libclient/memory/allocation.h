/*
 * One block of host or GPU memory that the daemon can reach, and knows as a region. The daemon
 * makes host memory and the library maps it; the library allocates GPU memory and the daemon
 * imports it. Whoever holds the struct owns the memory, and any thread may call these.
 */
#pragma once

#include "libclient/memory/charge.h"
#include "libclient/memory/memfd.h"
#include "libclient/memory/revocation.h"

struct allocation {
    struct list node;
    char *base;
    size_t bytes;
    uint64_t region;              /* 0 while the daemon has no import of it */
    uint32_t generation;          /* of the connection that gave it that */
    struct memfd *memfd;          /* of host memory, or NULL */
    struct client_device *device; /* NULL for host memory */
    char *companion;              /* plain GPU memory that is freed just before this */
    bool is_virtual;              /* see gpu/gpu.h; until it is filled, whether it may be */
    uint64_t buffer_id;           /* the driver's, for GPU memory */
    enum { OWNER_APPLICATION, OWNER_MEM_ALLOC, OWNER_LIBRARY } owner;
    struct allocation_uses {
        uint64_t count, last, longest_pause; /* by calls in the daemon lane */
        bool refused;                        /* the daemon could not import it */
    } uses;
    struct import_charge *charge; /* while the application's own is kept imported */
    struct revocation revocation; /* for host memory from coll_mem_alloc() */
};

/* Whether its region was that of a daemon that the client has lost. */
static inline bool allocation_is_orphaned(const struct coll_client *client,
                                          const struct allocation *allocation)
{
    return allocation->memfd ? allocation->memfd->refused
                             : allocation->generation != client->rpc.generation;
}

/* Known to the daemon if it can be, and zeroed on the host. It is not in the client's table. */
coll_status allocation_create(struct coll_client *client, struct client_device *device,
                              size_t bytes, struct allocation *allocation, struct error *err);
void allocation_destroy(struct coll_client *client, struct allocation *allocation);

/* For an allocation whose bytes, device and owner are set. GPU memory is not yet imported. */
coll_status allocation_fill(struct coll_client *client, struct allocation *allocation,
                            struct error *err);

/* Has the daemon import GPU memory. If it cannot, the region stays 0 and calls stage the data. */
coll_status allocation_export(struct coll_client *client, struct allocation *allocation,
                              struct error *err);

/* Tells the daemon that the client has no more use for a region. Takes 0. */
void region_release(struct coll_client *client, uint64_t region);
/* GPU memory comes back only once the daemon has let go of it. */
void region_release_and_wait(struct coll_client *client, uint64_t region);

/* Leaves a GPU's virtual memory with the daemon, for peers to fetch. Returns the region, or 0. */
uint64_t region_deposit(struct coll_client *client, struct client_device *device, void *base);

/* Maps the host memory of a Region reply. */
coll_status allocation_map(struct allocation *allocation, const struct rpc_reply *reply,
                           struct error *err);
