/* Whatever holds memory and can copy and reduce it: the host, or a GPU of either vendor. */
#pragma once

#include "plan/executor/executor.h"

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
