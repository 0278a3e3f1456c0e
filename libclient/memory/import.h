/*
 * Which GPU allocations the daemon imports, and for how long. Any thread may call these.
 *
 * An import keeps GPU memory allocated after its owner has freed it, and no driver reports a free.
 * But importing for every call would slow a training loop. So imports are kept up to a fixed total,
 * and other memory is staged or imported for one call. Within that total, an import is kept only
 * while calls come back to it, and a large one not on a GPU that is nearly full.
 */
#pragma once

#include "libclient/memory/charge.h"

struct import_use {
    struct client_device *device;
    bool is_captured;  /* so its import cannot be brief */
    bool stages_whole; /* so staging would take as much memory as the import can hold */
    uint64_t bytes;    /* of the call's larger buffer */
};

struct import {
    uint64_t region; /* 0 if the memory must be staged instead */
    bool is_brief;   /* it serves one call, and the caller releases it */
};

/* Finds or makes an import of the allocation. */
coll_status memory_import(struct coll_client *client, const struct gpu_pointer *where,
                          struct import_use use, struct import *import, struct error *err);

/* For a captured call that uses the memory. NULL if that has no charge. */
struct import_charge *memory_hold_charge(struct coll_client *client, const void *address);

/*
 * Releases the imports of memory that the application has freed. Those out of use go too, if their
 * last use was well before `drained`: a time by which all earlier calls had ended, or 0.
 */
void memory_sweep(struct coll_client *client, uint64_t drained);

/* Whether staging that is not strictly needed may take so much of the GPU. */
bool device_has_room(struct client_device *device, uint64_t bytes);
