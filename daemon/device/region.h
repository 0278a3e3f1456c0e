/*
 * A region is a client's memory that the daemon has mapped: shared host memory, or an imported GPU
 * allocation. It is reference-counted. Any thread may find and hold one, so a call keeps its
 * buffers mapped even if the client frees them or exits.
 */
#pragma once

#include "base/hash_table.h"
#include "base/mailbox.h"
#include "daemon/core/quota.h"

struct region {
    struct device *device; /* NULL until it has memory, and for a deposit, which is only its fd */
    char *base;
    size_t bytes;
    int fd;          /* of host memory or a deposit; of virtual memory until it is imported */
    bool discard;    /* its owner has freed it */
    bool is_pool;    /* so its owner's peers may read it until their call ends */
    bool is_own;     /* GPU memory that the daemon has allocated */
    bool is_virtual; /* see gpu/gpu.h */

    uint64_t id, owner;
    struct hash_node in_table;
    bool is_published;
    struct charge for_itself, for_bytes, for_fd, for_mapping;
    _Atomic uint32_t holders;
    struct list of_owner;
    struct message release;
};

struct region_totals {
    uint64_t regions, host_bytes, gpu_bytes;
};

/* The caller holds it. NULL if memory runs out. */
struct region *region_new(uint64_t owner);

/* From now on it is found by its id, until it is withdrawn. It gets one if it has none. */
coll_status region_publish(struct region *region, struct error *err);
void region_withdraw(struct region *region);

/* Returns it held, or NULL if that owner has none with the id. */
struct region *region_find(uint64_t id, uint64_t owner);
struct region *region_find_mapped(uint64_t id, uint64_t owner); /* so not a deposit */

/* The last to let go has it unmapped on the worker thread. Takes NULL. */
void region_drop(struct region *region);

/* Who pays for it. The account counts its regions that are dropped, and those that are unmapped. */
static inline struct account *region_account(const struct region *region)
{
    return region->for_itself.account ? region->for_itself.account : region->for_bytes.account;
}

struct region_totals region_totals(void);
