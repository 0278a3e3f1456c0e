/*
 * A libfabric.so.1 for the daemon: the real one, made strict in the manner of verbs, with FI_HMEM
 * for the simulated CUDA driver's memory.
 */
#include "daemon/net/ofi/fabric.h"
#include "gpu/gpu.h"
#include "tests/daemon/net/strict.h"

#define EXPORTED __attribute__((visibility("default")))

/* How far above its device address the simulated driver keeps the memory itself. */
#define BACKING_OFFSET ((size_t)1 << 37)

static void *locate(const void *address, int *device)
{
    struct error err;
    struct gpu_pointer pointer = {0};
    const struct gpu_driver *driver = gpu_driver_load(GPU_CUDA, &err);
    if (driver)
        driver->pointer_describe(address, &pointer);
    *device = pointer.memory == GPU_MEMORY_DEVICE ? pointer.device : -1;
    if (*device < 0)
        return (void *)address;
    return (char *)address + BACKING_OFFSET;
}

__attribute__((constructor)) static void start(void)
{
    strict_install("verbs", locate);
}

EXPORTED uint32_t fi_version(void)
{
    return libfabric.version();
}

EXPORTED int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
                        const struct fi_info *hints, struct fi_info **info)
{
    return libfabric.get_info(version, node, service, flags, hints, info);
}

EXPORTED struct fi_info *fi_dupinfo(const struct fi_info *info)
{
    return libfabric.copy_info(info);
}

EXPORTED void fi_freeinfo(struct fi_info *info)
{
    libfabric.free_info(info);
}

EXPORTED int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context)
{
    return libfabric.open_fabric(attr, fabric, context);
}

EXPORTED const char *fi_strerror(int errnum)
{
    return libfabric.describe(errnum);
}
