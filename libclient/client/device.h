/*
 * A GPU that the client has used, by the application's own ordinal. The client opens it on first
 * use and keeps it until it disconnects. Any thread may use it.
 */
#pragma once

#include "base/numa.h"
#include "gpu/program.h"
#include "libclient/client/client.h"

struct client_device {
    const struct gpu_driver *driver;
    int ordinal;
    struct gpu_info info;
    void *stream; /* for calls that the host drives; it never waits, so it always drains */
    _Atomic(struct gpu_program *) program;
    _Atomic bool closed;                           /* the daemon cannot use this GPU */
    _Atomic bool daemon_concurrent;                /* known once it has imported something */
    _Atomic(void *) probe;                         /* see memory_probe() */
    _Atomic uint64_t kept_bytes, kept_large_bytes; /* see memory/charge.h */
};

/* Loads a driver if the application has not. */
coll_status device_get(struct coll_client *client, int ordinal, struct client_device **device,
                       struct error *err);

coll_status device_load_program(struct coll_client *client, struct client_device *device,
                                bool direct, struct error *err);

void devices_clear(struct coll_client *client);

/* Makes the device current for the rest of the block, unless .error is set. */
struct device_guard {
    const struct gpu_driver *driver;
    struct gpu_scope scope;
    int error;
};

#define DEVICE_GUARD(name, device)                                                                 \
    CLEANUP(device_guard_end) struct device_guard name = device_guard_begin(device)

static inline struct device_guard device_guard_begin(const struct client_device *device)
{
    struct device_guard guard = {.driver = device->driver};
    guard.error = device->driver->enter(device->ordinal, &guard.scope);
    return guard;
}

static inline void device_guard_end(const struct device_guard *guard)
{
    if (!guard->error)
        guard->driver->leave(&guard->scope);
}

/* COLL_OK if error is 0. */
static inline coll_status device_check(const struct client_device *device, int error,
                                       const char *action, struct error *err)
{
    return error ? gpu_error(err, device->driver, error, action) : COLL_OK;
}

/* For new host memory that the GPU will use, before anybody pins it. */
static inline void device_draw_near(const struct client_device *device, void *base, size_t bytes)
{
    numa_place_near(device->info.pci_address, base, bytes);
}

static inline Colld__GpuId device_id(struct client_device *device)
{
    Colld__GpuId id = COLLD__GPU_ID__INIT;
    id.vendor = device->driver->vendor;
    id.uuid = (ProtobufCBinaryData){GPU_UUID_BYTES, device->info.uuid};
    id.pci_address = device->info.pci_address;
    return id;
}
