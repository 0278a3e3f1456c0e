#include "libclient/client/device.h"

static const struct gpu_driver *driver_find(struct fault *fault)
{
    struct fault ignored;
    const struct gpu_driver *driver = gpu_driver_in_use();
    if (driver)
        return gpu_driver_load(driver->vendor, fault);
    driver = gpu_driver_load(GPU_CUDA, fault);
    return driver ? driver : gpu_driver_load(GPU_HIP, &ignored);
}

static coll_status device_open(struct device *device, struct fault *fault)
{
    int count = 0;
    if (!(device->driver = driver_find(fault)))
        return fault->status;
    device->driver->device_count(&count);
    if (device->ordinal >= count)
        return fault_set(fault, COLL_ERR_INVALID, "device %d does not exist: this process sees %d",
                         device->ordinal, count);
    VISIT(visit, device);
    int error = visit.error;
    if (!error)
        error = device->driver->device_describe(device->ordinal, &device->info);
    if (!error)
        error = device->driver->stream_create(&device->stream);
    return device_check(device, error, "open the GPU", fault);
}

static coll_status device_add(struct coll_client *client, int ordinal, struct fault *fault)
{
    struct device *device = calloc(1, sizeof *device);
    if (!device)
        return fault_set(fault, COLL_ERR_NO_MEMORY, "out of memory");
    device->ordinal = ordinal;
    if (device_open(device, fault)) {
        free(device);
        return fault->status;
    }
    client->devices[ordinal] = device;
    client->helper.has_chores = true;
    helper_wake(client);
    return COLL_OK;
}

coll_status device_get(struct coll_client *client, int ordinal, struct device **device,
                       struct fault *fault)
{
    if (ordinal < 0 || ordinal >= MAX_DEVICES)
        return fault_set(fault, COLL_ERR_INVALID, "device %d is neither COLL_HOST nor from 0 to %d",
                         ordinal, MAX_DEVICES - 1);
    if ((*device = client->devices[ordinal]))
        return COLL_OK;
    pthread_mutex_lock(&client->devices_lock);
    coll_status status = client->devices[ordinal] ? COLL_OK : device_add(client, ordinal, fault);
    pthread_mutex_unlock(&client->devices_lock);
    *device = client->devices[ordinal];
    return status;
}

coll_status device_load_program(struct coll_client *client, struct device *device, bool scripts,
                                struct fault *fault)
{
    VISIT(visit, device);
    struct gpu_program *program = NULL;
    coll_status status = device_check(device, visit.error, "use the GPU", fault);
    pthread_mutex_lock(&client->devices_lock);
    if (!status && !device->program &&
        !(status = gpu_program_load(device->driver, device->ordinal, &program, fault)))
        device->program = program;
    if (!status && scripts)
        status = device_check(device, gpu_program_load_scripts(device->program, &device->info),
                              "load the GPU kernels", fault);
    pthread_mutex_unlock(&client->devices_lock);
    return status;
}

static void device_close(struct device *device)
{
    VISIT(visit, device);
    if (visit.error)
        return;
    gpu_program_free(device->program);
    device->driver->stream_destroy(device->stream);
}

void devices_clear(struct coll_client *client)
{
    for (int ordinal = 0; ordinal < MAX_DEVICES; ordinal++) {
        if (client->devices[ordinal])
            device_close(client->devices[ordinal]);
        free(client->devices[ordinal]);
    }
}
