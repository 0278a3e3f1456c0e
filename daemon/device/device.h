/*
 * A device is whatever holds memory and can copy and reduce it: the host (host.h), or a GPU
 * (gpu.h). The engine starts a plan's steps through this interface. Devices live as long as the
 * daemon.
 */
#pragma once

#include "plan/executor/executor.h"

#include <stdatomic.h>

struct account;
struct device;
struct region;
struct scratch;

/* Whoever starts work on a device. */
struct device_user {
    /* Work that was left pending has ended. err is NULL unless the device failed. */
    void (*finished)(struct device_user *user, const struct error *err);
    struct scratch *scratch; /* that its work may name */
    const struct account *account;

    /*
     * The bytes that the CPU may still read and write in this turn of the engine. It may overdraw a
     * little.
     */
    int64_t *allowance;
    struct {
        const struct step *step; /* or NULL */
        uint64_t round, done;
    } interrupted; /* the work during which that ran out */
};

enum device_start {
    DEVICE_DONE,
    DEVICE_PENDING, /* finished() follows */
    DEVICE_FULL,    /* offer the same work again later */
    DEVICE_FAILED,
};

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
    /* Of a GPU, which stays open for them: its regions, and the scratch buffers that it has pinned.
     */
    _Atomic uint32_t regions, pins;
};
