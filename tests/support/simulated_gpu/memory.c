/* Allocating, registering and describing memory. */
#include "tests/support/simulated_gpu/simulator.h"

#include <glob.h>
#include <search.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#define POISON 0xa5
#define NAME_SIZE 128

static const char *physical_name(char name[NAME_SIZE], int device)
{
    snprintf(name, NAME_SIZE, "simulated-gpu:%s:%d:", machine.name, machine.physical_ids[device]);
    return name;
}

static uint64_t bytes_allocated_here(int device)
{
    uint64_t bytes = 0;
    list_for_each(struct region, region, &regions, node)
        if (region->device == device && !region->is_imported &&
            (region->kind == REGION_DEVICE || region->kind == REGION_POOLED || region->reservation))
            bytes += region->bytes;
    return bytes;
}

int physical_create(int device, size_t bytes)
{
    if (!range_fits(bytes_allocated_here(device), bytes, machine.memory_bytes))
        return -1;
    char name[NAME_SIZE];
    int fd = memfd_create(physical_name(name, device), MFD_CLOEXEC);
    void *memory = MAP_FAILED;
    if (fd >= 0 && !ftruncate(fd, (off_t)bytes))
        memory = mmap(NULL, bytes, PROT_WRITE, MAP_SHARED | MAP_POPULATE, fd, 0);
    if (memory == MAP_FAILED) {
        close_fd(&fd);
        return -1;
    }
    memset(memory, POISON, bytes);
    munmap(memory, bytes);
    return fd;
}

int physical_identify(const char *link)
{
    char target[2 * NAME_SIZE] = "", prefix[NAME_SIZE];
    int length = snprintf(prefix, sizeof prefix, "/memfd:simulated-gpu:%s:", machine.name);
    if (readlink(link, target, sizeof target - 1) < 0 ||
        strncmp(target, prefix, (size_t)length) != 0)
        return -1;
    return (int)strtol(target + length, NULL, 10);
}

struct memory_usage {
    const char *name;
    size_t count;
    uint64_t inodes[4096];
    uint64_t bytes;
};

static int inode_differs(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(uint64_t));
}

static void usage_count(struct memory_usage *usage, uint64_t inode, uint64_t bytes)
{
    size_t before = usage->count;
    if (before < ARRAY_SIZE(usage->inodes))
        lsearch(&inode, usage->inodes, &usage->count, sizeof inode, inode_differs);
    usage->bytes += usage->count > before ? bytes : 0;
}

static void usage_add(struct memory_usage *usage, const char *maps)
{
    FILE *file = fopen(maps, "re");
    char line[512];
    while (file && fgets(line, sizeof line, file)) {
        if (!strstr(line, usage->name))
            continue;
        char *rest = line; /* start-end permissions offset device inode name */
        uint64_t start = strtoull(rest, &rest, 16);
        uint64_t end = strtoull(rest + 1, &rest, 16);
        usage_count(usage, strtoull(strchr(strchr(rest, ':'), ' '), NULL, 10), end - start);
    }
    if (file)
        fclose(file);
}

/* Counts what any process still maps or has a descriptor of, so an import that outlives its
 * allocation shows. */
int cuMemGetInfo_v2(size_t *free, size_t *total)
{
    ENTER(NEEDS_CONTEXT);
    char name[NAME_SIZE];
    struct memory_usage usage = {.name = physical_name(name, context_current()->device)};
    glob_t paths;
    if (glob("/proc/[0-9]*/maps", GLOB_NOSORT, NULL, &paths))
        return API_NOT_SUPPORTED;
    for (size_t i = 0; i < paths.gl_pathc; i++)
        usage_add(&usage, paths.gl_pathv[i]);
    globfree(&paths);
    if (glob("/proc/[0-9]*/fd/*", GLOB_NOSORT, NULL, &paths))
        return API_NOT_SUPPORTED;
    struct stat status;
    for (size_t i = 0; i < paths.gl_pathc; i++)
        if (physical_identify(paths.gl_pathv[i]) ==
                machine.physical_ids[context_current()->device] &&
            !stat(paths.gl_pathv[i], &status))
            usage_count(&usage, status.st_ino, (uint64_t)status.st_size);
    globfree(&paths);
    *total = machine.memory_bytes;
    *free = *total - min_u64(usage.bytes, *total);
    return 0;
}

static int memory_alloc(enum region_kind kind, size_t bytes, void **address)
{
    if (!bytes)
        return API_INVALID_VALUE;
    bool host = kind == REGION_MANAGED || kind == REGION_PINNED;
    int fd = host ? -1 : physical_create(context_current()->device, bytes);
    struct region *region = host || fd >= 0 ? region_create(kind, bytes, 0) : NULL;
    if (!region || !region_back(region, fd)) {
        region_destroy(region);
        close_fd(&fd);
        return API_OUT_OF_MEMORY;
    }
    if (host)
        memset(region->backing, POISON, bytes);
    region->fd = fd;
    *address = region->address;
    return 0;
}

/* Like the real driver, waits for all of the device's streams first. */
static int memory_free(enum region_kind kind, const void *address)
{
    if (!region_at(kind, address))
        return API_INVALID_VALUE;
    int error = device_wait_to_unmap(region_at(kind, address)->device);
    region_destroy(region_at(kind, address));
    return error;
}

int cuMemAlloc_v2(api_address *address, size_t bytes)
{
    ENTER(NEEDS_CONTEXT | NEEDS_NO_CAPTURE);
    mapping_wait();
    return memory_alloc(REGION_DEVICE, bytes, address);
}

int cuMemAllocManaged(api_address *address, size_t bytes, unsigned flags)
{
    ENTER(NEEDS_CONTEXT | NEEDS_NO_CAPTURE);
    return flags ? memory_alloc(REGION_MANAGED, bytes, address) : API_INVALID_VALUE;
}

int cuMemFree_v2(api_address address)
{
    ENTER(NEEDS_CONTEXT | NEEDS_NO_CAPTURE);
    const struct region *region = region_find(address);
    bool other = region && (region->kind == REGION_MANAGED || region->kind == REGION_POOLED);
    return memory_free(other ? region->kind : REGION_DEVICE, address);
}

int cuMemAllocHost_v2(void **pointer, size_t bytes)
{
    ENTER(NEEDS_CONTEXT | NEEDS_NO_CAPTURE);
    return memory_alloc(REGION_PINNED, bytes, pointer);
}

int cuMemFreeHost(void *pointer)
{
    ENTER(NEEDS_CONTEXT | NEEDS_NO_CAPTURE);
    return memory_free(REGION_PINNED, pointer);
}

static int pool_stream(api_stream handle, struct stream **stream)
{
    int error = stream_resolve(handle, stream);
    return !error && (*stream)->capture ? API_NOT_SUPPORTED : error;
}

int cuMemAllocAsync(api_address *address, size_t bytes, api_stream handle)
{
    ENTER(NEEDS_CONTEXT);
    struct stream *stream = NULL;
    int error = pool_stream(handle, &stream);
    return error ? error : memory_alloc(REGION_POOLED, bytes, address);
}

static void pool_return(void *address)
{
    pthread_mutex_lock(&simulator_lock);
    region_destroy(region_at(REGION_POOLED, address));
    pthread_mutex_unlock(&simulator_lock);
}

int cuMemFreeAsync(api_address address, api_stream handle)
{
    ENTER(NEEDS_CONTEXT);
    struct stream *stream = NULL;
    int error =
        region_at(REGION_POOLED, address) ? pool_stream(handle, &stream) : API_INVALID_VALUE;
    struct work work = {.kind = WORK_CALL, .function = pool_return, .to = address};
    return error ? error : stream_submit(stream, &work);
}

static bool pages_touch(void *pointer, size_t bytes)
{
    size_t skew = (uintptr_t)pointer % (size_t)getpagesize();
    return !madvise((void *)((uintptr_t)pointer - skew), bytes + skew, MADV_POPULATE_WRITE);
}

/* The latest registrations that have ended. */
static struct {
    const void *pointer;
    size_t offset;
} unregistered[64];
static size_t unregistered_count;

static size_t former_offset(const void *pointer)
{
    for (size_t back = 1; back <= min_u64(unregistered_count, ARRAY_SIZE(unregistered)); back++)
        if (unregistered[(unregistered_count - back) % ARRAY_SIZE(unregistered)].pointer == pointer)
            return unregistered[(unregistered_count - back) % ARRAY_SIZE(unregistered)].offset;
    return 0;
}

/*
 * The GPU's address differs from the host's, as it may on real hardware. But a range that is
 * registered again gets the same one if that is still free, as it does where the two are equal.
 */
int cuMemHostRegister_v2(void *pointer, size_t bytes, UNUSED unsigned flags)
{
    ENTER(NEEDS_CONTEXT | NEEDS_NO_CAPTURE);
    mapping_wait();
    bool can_tell = pages_touch(&bytes, 1); /* whether pages are writable; from Linux 5.14 */
    if (!bytes || arena_contains(pointer) || (can_tell && !pages_touch(pointer, bytes)))
        return API_INVALID_VALUE;
    char *start = pointer;
    list_for_each(struct region, other, &regions, node)
        if (other->backing < start + bytes && start < other->backing + other->bytes)
            return API_ALREADY_REGISTERED;
    size_t skew = (uintptr_t)pointer % (size_t)getpagesize();
    struct region *region =
        region_create_from(former_offset(pointer), REGION_REGISTERED, bytes + skew, 0);
    if (!region)
        return API_OUT_OF_MEMORY;
    region->address += skew;
    region->bytes = bytes;
    region->backing = pointer;
    return 0;
}

int cuMemHostGetDevicePointer_v2(api_address *address, void *pointer, unsigned flags)
{
    ENTER(NEEDS_CONTEXT);
    const struct region *region = region_find_any(pointer);
    size_t offset = region ? (uintptr_t)pointer - (uintptr_t)region->backing : 0;
    if (flags || !region || offset >= region->bytes)
        return API_INVALID_VALUE;
    *address = region->address + offset;
    return 0;
}

int cuMemHostUnregister(void *pointer)
{
    ENTER(NEEDS_CONTEXT | NEEDS_NO_CAPTURE);
    const struct region *region = region_find_any(pointer);
    if (!region || region->kind != REGION_REGISTERED || region->backing != pointer)
        return CUDA_NOT_REGISTERED;
    unregistered[unregistered_count % ARRAY_SIZE(unregistered)].pointer = pointer;
    unregistered[unregistered_count++ % ARRAY_SIZE(unregistered)].offset = region->offset;
    return memory_free(REGION_REGISTERED, region->address);
}

int cuMemGetAddressRange_v2(api_address *base, size_t *bytes, api_address address)
{
    ENTER(NEEDS_CONTEXT);
    const struct region *region = region_find(address);
    if (!region)
        return CUDA_NOT_FOUND;
    *base = region->address;
    *bytes = region->bytes;
    return 0;
}

static int attribute_read(const struct region *region, int attribute, void *value)
{
    const struct region *range = region->reservation ? region->reservation : region;
    bool host = region->kind == REGION_PINNED || region->kind == REGION_REGISTERED;
    if (attribute == CUDA_POINTER_MEMORY_TYPE)
        *(unsigned *)value = !region->id ? 0 : host ? CUDA_MEMORY_HOST : CUDA_MEMORY_DEVICE;
    else if (attribute == CUDA_POINTER_BUFFER_ID)
        *(uint64_t *)value = region->id;
    else if (attribute == CUDA_POINTER_IS_MANAGED)
        *(unsigned *)value = region->kind == REGION_MANAGED;
    else if (attribute == CUDA_POINTER_DEVICE)
        *(int *)value = region->device;
    else if (attribute == CUDA_POINTER_IS_EXPORTABLE)
        *(unsigned *)value = region->kind == REGION_DEVICE;
    else if (attribute == CUDA_POINTER_RANGE_START)
        *(char **)value = range->address;
    else if (attribute == CUDA_POINTER_RANGE_SIZE)
        *(size_t *)value = range->bytes;
    else if (attribute == CUDA_POINTER_HANDLE_TYPES)
        *(uint64_t *)value = region->kind == REGION_MAPPED && region->fd >= 0 ? CUDA_HANDLE_FD : 0;
    else if (attribute == CUDA_POINTER_MAPPING_SIZE)
        *(size_t *)value = region->bytes;
    else
        return API_INVALID_VALUE;
    return 0;
}

int cuPointerGetAttributes(unsigned count, int *attributes, void **values, api_address address)
{
    ENTER(NEEDS_INIT);
    static const struct region nothing = {.kind = REGION_RESERVED, .device = -2};
    const struct region *region = region_find_any(address);
    int error = 0;
    for (unsigned i = 0; !error && i < count; i++)
        error = attribute_read(region ? region : &nothing, attributes[i], values[i]);
    return error;
}

int cuPointerSetAttribute(UNUSED const void *value, int attribute, api_address address)
{
    int type = 0;
    int error =
        cuPointerGetAttributes(1, &(int){CUDA_POINTER_MEMORY_TYPE}, &(void *){&type}, address);
    bool valid = attribute == CUDA_POINTER_SYNC_MEMOPS && type == CUDA_MEMORY_DEVICE;
    return error || valid ? error : API_INVALID_VALUE;
}

int cuFlushGPUDirectRDMAWrites(int target, int scope)
{
    if (target != CUDA_FLUSH_CURRENT_CONTEXT || scope != CUDA_FLUSH_TO_OWNER)
        return API_INVALID_VALUE;
    return cuCtxGetDevice(&(int){0});
}
