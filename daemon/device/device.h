/* Whatever holds memory and can copy and reduce it: the host, or a GPU of either vendor. */
#pragma once

#include "base/mailbox.h"
#include "gpu/gpu.h"
#include "plan/executor.h"

struct device;
struct region;
struct scratch;

/* Told when work that a device left pending has ended; with a fault, if the device failed. */
struct device_user {
    void (*finished)(struct device_user *user, const struct error *err);
    struct scratch *scratch; /* that its work may name */

    /* The bytes that the CPU may still read and write in this turn. It may overdraw a little. */
    int64_t *allowance;
    struct {
        const struct step *step; /* or NULL */
        uint64_t round, done;
    } interrupted; /* the work during which that ran out */
};

enum device_start { DEVICE_DONE, DEVICE_PENDING, DEVICE_FULL, DEVICE_FAILED };

struct device_ops {
    /* On the engine's thread. */
    enum device_start (*start)(struct device *device, const struct work *work,
                               struct device_user *user, struct error *err);
    /* On the worker thread. */
    void (*unmap)(struct device *device, struct region *region);
};

struct device {
    const struct device_ops *ops;
    int16_t number; /* in plans */
};

extern struct device host_device;

/* Creates a sealed memfd of zeroes. Its size is fixed, so no client can make a mapping fault. */
coll_status host_create_file(const char *name, size_t bytes, int *fd, struct error *err);

/* Fills in the region's memory. */
coll_status host_allocate(struct region *region, size_t bytes, struct error *err);

/* --- GPUs --- */

/* On the worker thread. Opens the GPU if need be, and fills in the region's memory. */
coll_status gpus_import(struct region *region, enum gpu_vendor vendor,
                        const uint8_t uuid[GPU_UUID_BYTES], const uint8_t handle[GPU_HANDLE_BYTES],
                        struct error *err);

/* On any thread. GPUs are numbered as they are opened, and stay open. NULL past the last. */
struct device *gpus_find(int number);
uint64_t gpus_of_vendor(enum gpu_vendor vendor); /* a bit for each */
const struct gpu_info *gpu_device_info(const struct device *device);
const char *gpu_device_vendor(const struct device *device);
bool gpu_device_failed(const struct device *device);

/* On the engine's thread. Starts to set all bits of the range, as pending work, if it can. */
bool gpu_device_poison(struct device *device, char *start, size_t bytes, struct device_user *user,
                       uint32_t *pending);

/* Before the first import. run() is posted once, when a GPU first fails for good. */
void gpus_report_failure(struct mailbox *mailbox, void (*run)(struct message *));

/* On the engine's thread. Reports finished work, and returns whether there was any. */
bool gpus_poll(void);
bool gpus_busy(void);

static inline struct device *device_find(int number)
{
    return number == PLAN_HOST ? &host_device : gpus_find(number);
}
