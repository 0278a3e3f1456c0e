/* Physical memory mapped into reserved addresses, as in PyTorch's expandable segments. */
#include "tests/support/simulated_gpu/simulator.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#define GRANULE (2 * MIB)

struct physical {
    int fd, device;
    size_t bytes;
    bool is_exportable, is_imported;
};

static int physical_open(unsigned long long *handle, struct physical physical)
{
    *handle = (uintptr_t)memcpy(simulator_alloc(sizeof physical), &physical, sizeof physical);
    return 0;
}

static bool granular(size_t bytes)
{
    return bytes && bytes % GRANULE == 0;
}

static bool location_valid(const struct cuda_location *location)
{
    return location->type == CUDA_LOCATION_DEVICE && device_exists(location->device);
}

int cuMemGetAllocationGranularity(size_t *bytes, const api_physical_properties *properties,
                                  UNUSED int kind)
{
    ENTER(NEEDS_INIT);
    *bytes = GRANULE;
    return location_valid(&properties->location) ? 0 : API_INVALID_VALUE;
}

int cuMemCreate(unsigned long long *handle, size_t bytes, const api_physical_properties *properties,
                unsigned long long flags)
{
    ENTER(NEEDS_HEALTH);
    if (flags || !granular(bytes) || properties->type != CUDA_PHYSICAL_PINNED ||
        !location_valid(&properties->location))
        return API_INVALID_VALUE;
    int fd = physical_create(properties->location.device, bytes);
    if (fd < 0)
        return API_OUT_OF_MEMORY;
    return physical_open(handle,
                         (struct physical){fd, properties->location.device, bytes,
                                           properties->handle_types & CUDA_HANDLE_FD, false});
}

int cuMemRetainAllocationHandle(unsigned long long *handle, void *address)
{
    ENTER(NEEDS_INIT);
    const struct region *region = region_find(address);
    if (!region || region->kind != REGION_MAPPED)
        return API_INVALID_VALUE;
    return physical_open(handle,
                         (struct physical){fcntl(region->fd, F_DUPFD_CLOEXEC, 0), region->device,
                                           region->bytes, region->fd >= 0, false});
}

int cuMemExportToShareableHandle(void *fd, unsigned long long handle, api_handle_type type,
                                 unsigned long long flags)
{
    ENTER(NEEDS_INIT);
    const struct physical *physical = (struct physical *)(uintptr_t)handle;
    if (flags || type != CUDA_HANDLE_FD || !physical->is_exportable)
        return API_INVALID_VALUE;
    return (*(int *)fd = dup(physical->fd)) < 0 ? API_OUT_OF_MEMORY : 0;
}

int cuMemImportFromShareableHandle(unsigned long long *handle, void *shared, api_handle_type type)
{
    ENTER(NEEDS_HEALTH);
    int fd = (int)(intptr_t)shared;
    struct stat status;
    if (type != CUDA_HANDLE_FD || fstat(fd, &status))
        return API_INVALID_VALUE;
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    int id = physical_identify(path), device = id < 0 ? -1 : machine.device_count - 1;
    while (device > 0 && machine.physical_ids[device] != id)
        device--;
    if (device < 0 || (machine.physical_ids[device] != id && !machine.peer_access))
        return API_INVALID_VALUE;
    return physical_open(handle, (struct physical){fcntl(fd, F_DUPFD_CLOEXEC, 0), device,
                                                   (size_t)status.st_size, false, true});
}

int cuMemGetAllocationPropertiesFromHandle(api_physical_properties *properties,
                                           unsigned long long handle)
{
    ENTER(NEEDS_INIT);
    const struct physical *physical = (struct physical *)(uintptr_t)handle;
    *properties = (api_physical_properties){CUDA_PHYSICAL_PINNED,
                                            .location = {CUDA_LOCATION_DEVICE, physical->device}};
    return 0;
}

int cuMemRelease(unsigned long long handle)
{
    ENTER(NEEDS_INIT);
    struct physical *physical = (struct physical *)(uintptr_t)handle;
    close(physical->fd);
    free(physical);
    return 0;
}

int cuMemAddressReserve(api_address *address, size_t bytes, size_t alignment,
                        UNUSED api_address hint, unsigned long long flags)
{
    ENTER(NEEDS_HEALTH);
    if (flags || !granular(bytes) || alignment > GRANULE)
        return API_INVALID_VALUE;
    const struct region *region = region_create(REGION_RESERVED, bytes, GRANULE);
    if (!region)
        return API_OUT_OF_MEMORY;
    *address = region->address;
    return 0;
}

static bool any_mapped(const char *address, size_t bytes)
{
    for (size_t offset = 0; offset < bytes; offset += GRANULE)
        if (region_find(address + offset))
            return true;
    return false;
}

int cuMemAddressFree(api_address address, size_t bytes)
{
    ENTER(NEEDS_INIT);
    struct region *region = region_at(REGION_RESERVED, address);
    if (!region || region->bytes != bytes || any_mapped(address, bytes))
        return API_INVALID_VALUE;
    region_destroy(region);
    return 0;
}

static struct region *reservation_around(const void *address, size_t bytes)
{
    list_for_each(struct region, region, &regions, node)
        if (region->kind == REGION_RESERVED &&
            range_fits((uintptr_t)address - (uintptr_t)region->address, bytes, region->bytes))
            return region;
    return NULL;
}

int cuMemMap(api_address address, size_t bytes, size_t offset, unsigned long long handle,
             unsigned long long flags)
{
    ENTER(NEEDS_HEALTH);
    const struct physical *physical = (struct physical *)(uintptr_t)handle;
    struct region *reservation = reservation_around(address, bytes);
    if (flags || offset || bytes != physical->bytes || !granular((uintptr_t)address) ||
        !reservation || any_mapped(address, bytes))
        return API_INVALID_VALUE;
    struct region *region = region_create_within(reservation, address, bytes);
    region->device = physical->device;
    region->is_imported = physical->is_imported;
    region->fd = physical->is_exportable ? fcntl(physical->fd, F_DUPFD_CLOEXEC, 0) : -1;
    if (region_back(region, physical->fd))
        return 0;
    region_destroy(region);
    return API_OUT_OF_MEMORY;
}

/* Whether the range is a run of whole mappings. */
static bool whole_mappings(const char *address, size_t bytes)
{
    size_t offset = 0;
    const struct region *region = NULL;
    while (offset < bytes && (region = region_at(REGION_MAPPED, address + offset)))
        offset += region->bytes;
    return bytes && offset == bytes;
}

int cuMemUnmap(api_address address, size_t bytes)
{
    ENTER(NEEDS_INIT);
    if (!whole_mappings(address, bytes))
        return API_INVALID_VALUE;
    for (size_t offset = 0; offset < bytes; offset += GRANULE)
        region_destroy(region_at(REGION_MAPPED, (char *)address + offset));
    return 0;
}

int cuMemSetAccess(api_address address, size_t bytes, const api_access *accesses, size_t count)
{
    ENTER(NEEDS_HEALTH);
    if (!whole_mappings(address, bytes))
        return API_INVALID_VALUE;
    for (const api_access *access = accesses; access < accesses + count; access++) {
        if (!location_valid(&access->location) || access->flags != CUDA_ACCESS_READ_WRITE)
            return API_INVALID_VALUE;
        for (size_t offset = 0; offset < bytes; offset += GRANULE) {
            struct region *region = region_find((char *)address + offset);
            if (region->device != access->location.device && !machine.peer_access)
                return API_INVALID_DEVICE;
            region->access |= 1U << access->location.device;
        }
    }
    return 0;
}
