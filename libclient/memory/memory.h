/*
 * The client's table of the application's memory that the daemon can reach: what coll_mem_alloc()
 * made, and the GPU allocations that calls have had imported. The table owns its entries, and a
 * look-up returns a copy. Any thread may call these.
 *
 * An import keeps GPU memory allocated after its owner has freed it, and no driver reports a free.
 * But importing for every call would slow a training loop. So imports are kept up to a fixed total,
 * and other memory is staged or imported for one call. Within that total, an import is kept only
 * while calls come back to it, and a large one not on a GPU that is nearly full.
 */
#pragma once

#include "libclient/memory/allocation.h"

/* Copies the entry for host memory from coll_mem_alloc(), if the address lies in any. */
bool memory_find_host(struct coll_client *client, const void *address, struct allocation *found);

/* Whether the address lies in any memory from coll_mem_alloc(). */
bool memory_is_allocated(struct coll_client *client, const void *address);

/* The end of coll_mem_free(). */
coll_status memory_free(struct coll_client *client, void *ptr);

/*
 * Takes a range of such memory away from everyone else who has mapped it. It cannot be shared
 * again. Returns false, for now, if the system has no memory for that.
 */
bool memory_revoke(struct coll_client *client, struct byte_range range);
bool memory_is_revoked(struct coll_client *client, struct byte_range range);

struct import_use {
    struct client_device *device;
    /* A graph's import cannot be brief, and once it has been captured it cannot stage either. */
    enum { IMPORT_FOR_CALL, IMPORT_FOR_GRAPH, IMPORT_FOR_OLD_GRAPH } user;
    uint64_t bytes; /* of the call's larger buffer */
};

struct import {
    uint64_t region; /* 0 if the memory must be staged instead */
    bool is_brief;   /* it serves one call, and the caller releases it */
};

/* Finds or makes an import of the allocation. */
coll_status memory_import(struct coll_client *client, const struct gpu_pointer *where,
                          struct import_use use, struct import *import, struct error *err);

/* Finds out whether the daemon can use the GPU, and sets device->closed if not. */
coll_status memory_probe(struct coll_client *client, struct client_device *device,
                         struct error *err);

/*
 * Releases the imports of memory that the application has freed. Those out of use go too, if their
 * last use was well before `drained`: a time by which all earlier calls had ended, or 0.
 */
void memory_sweep(struct coll_client *client, uint64_t drained);

/* GPU memory will be imported again. Host memory that was not restored is staged from now on. */
void memory_forget_daemon(struct coll_client *client);
void memory_clear(struct coll_client *client);
