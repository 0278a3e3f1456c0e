/*
 * The engine's working memory. No client ever maps it, and plans write it before they read it, so
 * all jobs share one pool. An operation holds a buffer only while it runs. On the engine's thread,
 * but for unmapping, which the worker thread does.
 */
#pragma once

#include "base/mailbox.h"
#include "daemon/device/device.h"
#include "gpu/gpu.h"

struct scratch {
    char *base;
    size_t bytes;
    bool spoiled; /* a GPU or a node that failed may yet write to it, so it serves nobody else */
    struct net_pool *pool; /* once it has been registered with the net */

    struct pin {
        const struct gpu_driver *driver;
        struct device *device;
        int ordinal;
        char *mapped;
    } pins[GPU_VENDOR_COUNT];
    uint64_t idle_since;
    struct list node;
    struct message release;
};

/* NULL if memory runs out. */
struct scratch *scratch_take(size_t bytes);
void scratch_return(struct scratch *scratch);

/* Returns the driver's error. The device is current. */
int scratch_pin(struct scratch *scratch, const struct gpu_driver *driver, struct device *device,
                int ordinal);

/* Frees buffers that are long idle, or too many. Returns when to call again, or UINT64_MAX. */
uint64_t scratch_trim(uint64_t now);

/* On any thread. */
uint64_t scratch_total_bytes(void);
