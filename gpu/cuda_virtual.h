/* The entries for virtual memory. cuda.c includes this after device_current(). */
#pragma once

#include <fcntl.h>

/* Only a mapping that fills its reservation is one allocation, unlike PyTorch's growing segments.
 */
static bool virtual_is_exportable(const struct gpu_pointer *where)
{
    uint64_t types = 0;
    size_t mapped = 0;
    api_pointer_attribute attributes[] = {CUDA_POINTER_HANDLE_TYPES, CUDA_POINTER_MAPPING_SIZE};
    void *values[] = {&types, &mapped};
    return !CALL(pointer_attributes, ARRAY_SIZE(attributes), attributes, values, where->base) &&
           types & CUDA_HANDLE_FD && mapped == where->bytes;
}

enum audience { FOR_OWN_DEVICE, FOR_ITS_PEERS, FOR_ALL_DEVICES };

static int virtual_allow(void *base, size_t bytes, enum audience audience)
{
    struct cuda_access accesses[API_MAX_DEVICES];
    int own = device_current(), devices = 0, error = device_count(&devices);
    size_t count = 0;
    for (int device = 0; !error && device < devices && device < API_MAX_DEVICES; device++) {
        bool reaches = device == own;
        if (audience != FOR_OWN_DEVICE)
            error = device_reaches(device, own, &reaches);
        if (reaches)
            accesses[count++] =
                (struct cuda_access){{CUDA_LOCATION_DEVICE, device}, CUDA_ACCESS_READ_WRITE};
        else if (audience == FOR_ALL_DEVICES)
            return API_NOT_SUPPORTED;
    }
    return error ? error : CALL(address_allow, base, bytes, accesses, count);
}

/* Takes the physical memory, which then lives as long as it is mapped. */
static int virtual_map(unsigned long long physical, size_t bytes, enum audience audience,
                       void **base)
{
    void *address = NULL;
    int error = CALL(address_reserve, &address, bytes, 0, NULL, 0);
    if (!error && !(error = CALL(address_map, address, bytes, 0, physical, 0)) &&
        (error = virtual_allow(address, bytes, audience)))
        (void)CALL(address_unmap, address, bytes);
    if (error && address)
        (void)CALL(address_free, address, bytes);
    if (!error)
        *base = address;
    (void)CALL(physical_release, physical);
    return error;
}

/* A NIC can register it, as it can what cuMemAlloc() gives. */
static int virtual_alloc(size_t bytes, void **pointer)
{
    int device = device_current(), for_nics = 0;
    (void)CALL(device_attribute, &for_nics, CUDA_DEVICE_VIRTUAL_FOR_NICS, device);
    struct cuda_physical_properties properties = {CUDA_PHYSICAL_PINNED,
                                                  CUDA_HANDLE_FD,
                                                  {CUDA_LOCATION_DEVICE, device},
                                                  .for_nics = for_nics != 0};
    unsigned long long physical = 0;
    int error = CALL(physical_create, &physical, bytes, &properties, 0);
    return error ? error : virtual_map(physical, bytes, FOR_ALL_DEVICES, pointer);
}

static int virtual_export(void *base, int *fd)
{
    unsigned long long physical = 0;
    int error = CALL(physical_retain, &physical, base);
    if (error)
        return error;
    if (!(error = CALL(physical_export, fd, physical, CUDA_HANDLE_FD, 0)))
        fcntl(*fd, F_SETFD, FD_CLOEXEC);
    (void)CALL(physical_release, physical);
    return error;
}

/* A descriptor may also be of a multicast object, whose mapping can wait for ever. */
static bool physical_is_plain(unsigned long long physical)
{
    struct cuda_physical_properties found = {0};
    return !CALL(physical_describe, &found, physical) && found.type == CUDA_PHYSICAL_PINNED &&
           found.location.type == CUDA_LOCATION_DEVICE &&
           found.location.device == device_current() && !found.usage;
}

static int virtual_import(int fd, size_t bytes, bool is_local, void **base)
{
    unsigned long long physical = 0;
    int error = CALL(physical_import, &physical, (void *)(intptr_t)fd, CUDA_HANDLE_FD);
    if (!error && is_local && !physical_is_plain(physical)) {
        (void)CALL(physical_release, physical);
        return API_INVALID_VALUE;
    }
    return error ? error
                 : virtual_map(physical, bytes, is_local ? FOR_ITS_PEERS : FOR_OWN_DEVICE, base);
}

static int virtual_unmap(void *base, size_t bytes)
{
    int error = CALL(address_unmap, base, bytes);
    return error ? error : CALL(address_free, base, bytes);
}
