#include "libclient/nccl/device.h"

#include "gpu/gpu.h"

#include <pthread.h>
#include <string.h>

static const struct gpu_driver *first_driver;

/* A program may call NCCL before any GPU function, and still means a GPU. */
static void driver_load(void)
{
    struct error ignored;
    for (int vendor = 0; !first_driver && vendor < GPU_VENDOR_COUNT; vendor++)
        first_driver = gpu_driver_load(vendor, &ignored);
}

static const struct gpu_driver *driver_get(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    const struct gpu_driver *driver = gpu_driver_in_use();
    if (driver)
        return driver;
    pthread_once(&once, driver_load);
    return first_driver;
}

int current_device(void)
{
    const struct gpu_driver *driver = driver_get();
    if (!driver)
        return COLL_HOST;
    int current = driver->device_current();
    return current < 0 ? 0 : current;
}

int visible_device_count(void)
{
    const struct gpu_driver *driver = driver_get();
    int count = 0;
    return driver && !driver->device_count(&count) ? count : 0;
}

/* RCCL uses OCP's only where the hardware has them. A GPU that cannot be asked counts as FNUZ. */
bool device_fp8_is_fnuz(int device)
{
    const struct gpu_driver *driver = device == COLL_HOST ? NULL : driver_get();
    struct gpu_info info;
    if (!driver || driver->vendor != GPU_HIP)
        return false;
    return driver->device_describe(device, &info) ||
           (strcmp(info.architecture, "gfx950") != 0 &&
            strncmp(info.architecture, "gfx12", strlen("gfx12")) != 0);
}
