/* IPC handles. One names the exporter's memfd, which the importer opens through /proc. */
#include "tests/support/simulated_gpu/simulator.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

struct handle {
    int32_t pid, fd;
    uint64_t physical, inode;
    uint64_t check;
};
_Static_assert(sizeof(struct handle) <= sizeof(api_ipc_handle), "it is the handle's contents");

static uint64_t handle_check(const struct handle *handle)
{
    uint64_t hash = hash_mix((uint64_t)handle->pid << 32, (uint64_t)handle->fd);
    return hash_mix(hash_mix(hash, handle->physical), handle->inode);
}

int cuIpcGetMemHandle(api_ipc_handle *exported, api_address base)
{
    ENTER(NEEDS_CONTEXT);
    const struct region *region = region_find(base);
    struct stat status;
    if (!region || region->kind != REGION_DEVICE || fstat(region->fd, &status))
        return API_INVALID_VALUE;
    struct handle handle = {getpid(), region->fd, (uint64_t)machine.physical_ids[region->device],
                            status.st_ino, 0};
    handle.check = handle_check(&handle);
    memcpy(exported, &handle, sizeof handle);
    return 0;
}

/* The descriptor's number may have been reused: look before opening, and again after. */
static int handle_open(const struct handle *handle, size_t *bytes)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", handle->pid, handle->fd);
    struct stat status;
    if (stat(path, &status) || !S_ISREG(status.st_mode) || status.st_ino != handle->inode)
        return -1;
    int fd = open(path, O_RDWR | O_CLOEXEC);
    if (fd >= 0 && (fstat(fd, &status) || status.st_ino != handle->inode))
        close_fd(&fd);
    *bytes = (size_t)status.st_size;
    return fd;
}

static int handle_import(const struct handle *handle, api_address *base)
{
    size_t bytes = 0;
    CLEANUP(close_fd) int fd = handle_open(handle, &bytes);
    if (fd < 0)
        return CUDA_INVALID_HANDLE;
    if (machine.stale_imports && bytes > KIB && bytes <= MIB)
        return CUDA_ALREADY_MAPPED;
    struct region *region = region_create(REGION_IMPORTED, bytes, 0);
    if (!region || !region_back(region, fd)) {
        region_destroy(region);
        return API_OUT_OF_MEMORY;
    }
    region->inode = handle->inode;
    region->opens = 1;
    region->is_imported = true;
    for (int device = 0; device < machine.device_count; device++)
        if ((uint64_t)machine.physical_ids[device] == handle->physical)
            region->device = device;
    *base = region->address;
    return 0;
}

int cuIpcOpenMemHandle_v2(api_address *base, api_ipc_handle exported, unsigned flags)
{
    ENTER(NEEDS_CONTEXT | NEEDS_NO_CAPTURE);
    mapping_wait();
    struct handle handle;
    memcpy(&handle, &exported, sizeof handle);
    int device = context_current()->device;
    if (flags != CUDA_IPC_LAZY_PEER_ACCESS || handle.check != handle_check(&handle))
        return API_INVALID_VALUE;
    if (handle.pid == getpid())
        return CUDA_INVALID_CONTEXT;
    if (handle.physical != (uint64_t)machine.physical_ids[device] && !machine.peer_access)
        return CUDA_PEER_ACCESS_UNSUPPORTED;
    list_for_each(struct region, region, &regions, node) {
        if (region->inode == handle.inode && region->access == 1U << device) {
            region->opens++;
            *base = region->address;
            return 0;
        }
    }
    return handle_import(&handle, base);
}

int cuIpcCloseMemHandle(api_address base)
{
    ENTER(NEEDS_CONTEXT | NEEDS_NO_CAPTURE);
    int error = device_wait_to_unmap(context_current()->device);
    struct region *region = region_at(REGION_IMPORTED, base);
    if (!region || region->access != 1U << context_current()->device)
        return API_INVALID_VALUE;
    if (!--region->opens)
        region_destroy(region);
    return error;
}

/* For tests. */
__attribute__((visibility("default"))) unsigned simulated_open_imports(void);
unsigned simulated_open_imports(void)
{
    unsigned count = 0;
    pthread_mutex_lock(&simulator_lock);
    list_for_each(struct region, region, &regions, node)
        count += region->is_imported;
    pthread_mutex_unlock(&simulator_lock);
    return count;
}
