/* A GPU that the client has used, by the application's own ordinal. */
#pragma once

#include "gpu/program.h"
#include "libclient/client/client.h"

struct device {
    const struct gpu_driver *driver;
    int ordinal;
    struct gpu_info info;
    void *stream; /* for calls that the host drives; it never waits, so it always drains */
    _Atomic(struct gpu_program *) program;
    _Atomic bool closed;            /* the daemon cannot use this GPU */
    _Atomic bool daemon_concurrent; /* known once it has imported something */
    _Atomic(void *) probe;
};

/* Loads a driver if the application has not. */
coll_status device_get(struct coll_client *client, int ordinal, struct device **device,
                       struct fault *fault);

coll_status device_load_program(struct coll_client *client, struct device *device, bool scripts,
                                struct fault *fault);

void devices_clear(struct coll_client *client);

/* Makes the device current for the rest of the block, unless .error is set. */
struct visit {
    const struct gpu_driver *driver;
    struct gpu_scope scope;
    int error;
};

#define VISIT(name, device) CLEANUP(visit_end) struct visit name = visit_begin(device)

static inline struct visit visit_begin(const struct device *device)
{
    struct visit visit = {.driver = device->driver};
    visit.error = device->driver->enter(device->ordinal, &visit.scope);
    return visit;
}

static inline void visit_end(const struct visit *visit)
{
    if (!visit->error)
        visit->driver->leave(&visit->scope);
}

/* COLL_OK if error is 0. */
static inline coll_status device_check(const struct device *device, int error, const char *action,
                                       struct fault *fault)
{
    return error ? gpu_fault(fault, device->driver, error, action) : COLL_OK;
}

static inline Colld__GpuId device_id(struct device *device)
{
    Colld__GpuId id = COLLD__GPU_ID__INIT;
    id.vendor = device->driver->vendor;
    id.uuid = (ProtobufCBinaryData){GPU_UUID_BYTES, device->info.uuid};
    return id;
}
