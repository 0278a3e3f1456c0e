#include "libclient/client/device.h"

static const struct gpu_driver *driver_find(struct error *err)
{
    struct error ignored;
    const struct gpu_driver *driver = gpu_driver_in_use();
    if (driver)
        return gpu_driver_load(driver->vendor, err);
    driver = gpu_driver_load(GPU_CUDA, err);
    return driver ? driver : gpu_driver_load(GPU_HIP, &ignored);
}

static coll_status device_open(struct client_device *device, struct error *err)
{
    int count = 0;
    if (!(device->driver = driver_find(err)))
        return err->status;
    device->driver->device_count(&count);
    if (device->ordinal >= count)
        return error_set(err, COLL_ERR_INVALID, "device %d does not exist: this process sees %d",
                         device->ordinal, count);
    DEVICE_GUARD(guard, device);
    int error = guard.error;
    if (!error)
        error = device->driver->device_describe(device->ordinal, &device->info);
    if (!error)
        error = device->driver->stream_create(&device->stream);
    return device_check(device, error, "open the GPU", err);
}

static coll_status device_add(struct coll_client *client, int ordinal, struct error *err)
{
    struct client_device *device = calloc(1, sizeof *device);
    if (!device)
        return error_set(err, COLL_ERR_NO_MEMORY, "out of memory");
    device->ordinal = ordinal;
    if (device_open(device, err)) {
        free(device);
        return err->status;
    }
    client->devices[ordinal] = device;
    client->progress_thread.has_upkeep = true;
    client_wake_progress_thread(client);
    return COLL_OK;
}

coll_status device_get(struct coll_client *client, int ordinal, struct client_device **device,
                       struct error *err)
{
    if (ordinal < 0 || ordinal >= MAX_DEVICES)
        return error_set(err, COLL_ERR_INVALID, "device %d is neither COLL_HOST nor from 0 to %d",
                         ordinal, MAX_DEVICES - 1);
    if ((*device = client->devices[ordinal]))
        return COLL_OK;
    pthread_mutex_lock(&client->devices_lock);
    coll_status status = client->devices[ordinal] ? COLL_OK : device_add(client, ordinal, err);
    pthread_mutex_unlock(&client->devices_lock);
    *device = client->devices[ordinal];
    return status;
}

coll_status device_load_program(struct coll_client *client, struct client_device *device,
                                bool direct, struct error *err)
{
    DEVICE_GUARD(guard, device);
    struct gpu_program *program = NULL;
    coll_status status = device_check(device, guard.error, "use the GPU", err);
    pthread_mutex_lock(&client->devices_lock);
    if (!status && !device->program &&
        !(status = gpu_program_load(device->driver, device->ordinal, &program, err)))
        device->program = program;
    if (!status && direct)
        status = device_check(device, gpu_program_load_direct(device->program, &device->info),
                              "load the GPU kernels", err);
    pthread_mutex_unlock(&client->devices_lock);
    return status;
}

static void device_close(struct client_device *device)
{
    DEVICE_GUARD(guard, device);
    if (guard.error)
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
