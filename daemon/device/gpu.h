/*
 * The GPUs that the daemon has opened, of either vendor. A GPU is opened when a client's memory on
 * it is first imported, and closed when it has held none for a while. Its struct and its number
 * stay. Each function names its thread.
 */
#pragma once

#include "base/mailbox.h"
#include "daemon/device/device.h"
#include "daemon/net/net.h"
#include "gpu/gpu.h"

/* On the worker thread. Opens the GPU if need be, and fills in the region's memory. */
coll_status gpus_import(struct region *region, enum gpu_vendor vendor,
                        const uint8_t uuid[GPU_UUID_BYTES], const uint8_t handle[GPU_HANDLE_BYTES],
                        struct error *err);

/* Zeroed GPU memory of the daemon's own, which NICs read and write, and a rank can import. */
struct gpu_pool {
    struct net *net;
    enum gpu_vendor vendor;
    uint8_t uuid[GPU_UUID_BYTES];
    struct region *region; /* with its size; gets the memory, also if a later step fails */

    struct net_pool *registered;
    uint8_t handle[GPU_HANDLE_BYTES];
};

/* On the worker thread. Opens the GPU if need be. */
coll_status gpus_make_pool(struct gpu_pool *pool, struct error *err);

/* On the worker thread. Closes those that have been idle so long. Returns whether any is open. */
bool gpus_close_idle(uint64_t nanoseconds);

/* On any thread. GPUs are numbered as they are first opened. NULL past the last. */
struct device *gpus_find(int number);
uint64_t gpus_of_vendor(enum gpu_vendor vendor); /* a bit for each */
const struct gpu_info *gpu_device_info(const struct device *device);
enum gpu_vendor gpu_device_vendor(const struct device *device);
const char *gpu_device_vendor_name(const struct device *device); /* "cuda", "hip" */
bool gpu_device_is_open(const struct device *device);
bool gpu_device_failed(const struct device *device);

/* On any thread. What the GPU's driver knows of an address in this process. */
struct gpu_pointer gpu_device_describe_pointer(const struct device *device, const void *address);

/* On the engine's thread. Starts to set all bits of the range, as pending work, if it can. */
bool gpu_device_poison(struct device *device, char *start, size_t bytes, struct device_user *user,
                       uint32_t *pending);

/*
 * On the engine's thread, before a copy between two GPUs of one vendor. Has the worker enable peer
 * access, and returns false until it has tried. Without that, the driver copies through the host.
 */
bool gpu_device_connect(struct device *device, struct device *peer);

/* Before the first import. run() is posted once, when a GPU first fails for good. */
void gpus_report_failure(struct mailbox *mailbox, void (*run)(struct message *));

/* On the engine's thread. Reports finished work, and returns whether there was any. */
bool gpus_poll(void);
bool gpus_busy(void);
