/*
 * The GPU's address space. Device addresses lie in an arena that the CPU cannot touch. The memory
 * itself is mapped at the same offset in a second arena, so neighbours there are neighbours too.
 */
#include "tests/support/simulated_gpu/simulator.h"

#include <sys/mman.h>

#define ARENA_BYTES ((size_t)1 << 37)
#define ARENA_ALIGNMENT (2 * MIB)
#define UNBACKED (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)

struct list regions = {&regions, &regions}; /* by offset */
static char *arena, *backing_arena;

bool arena_create(void)
{
    char *both = mmap(NULL, 2 * ARENA_BYTES + ARENA_ALIGNMENT, PROT_NONE, UNBACKED, -1, 0);
    if (both == MAP_FAILED)
        return false;
    arena = (char *)round_up((uintptr_t)both, ARENA_ALIGNMENT);
    backing_arena = arena + ARENA_BYTES;
    return true;
}

static bool within(const void *address, const void *start, size_t bytes)
{
    return (uintptr_t)address - (uintptr_t)start < bytes;
}

bool arena_contains(const void *address)
{
    return within(address, arena, 2 * ARENA_BYTES);
}

static struct region *region_insert(struct list *before, enum region_kind kind, size_t offset,
                                    size_t bytes)
{
    static uint64_t last_id;
    bool host = kind == REGION_MANAGED || kind == REGION_PINNED;
    int device = context_current() ? context_current()->device : 0;
    struct region *region = simulator_alloc(sizeof *region);
    *region = (struct region){
        .kind = kind,
        .offset = offset,
        .bytes = bytes,
        .address = (host ? backing_arena : arena) + offset,
        .backing = backing_arena + offset,
        .id = ++last_id,
        .device = device,
        .access = host || kind == REGION_REGISTERED ? UINT32_MAX : 1U << device,
        .fd = -1,
    };
    list_append(before, &region->node);
    return region;
}

struct region *region_create(enum region_kind kind, size_t bytes, size_t alignment)
{
    return region_create_from(0, kind, bytes, alignment);
}

struct region *region_create_from(size_t offset, enum region_kind kind, size_t bytes,
                                  size_t alignment)
{
    size_t gap = (size_t)getpagesize(); /* so that an overrun meets nothing */
    alignment = max_u64(alignment, gap);
    if (bytes > ARENA_BYTES)
        return NULL;
    list_for_each(struct region, region, &regions, node) {
        if (region->kind == REGION_MAPPED)
            continue;
        if (offset + bytes + gap <= region->offset)
            return region_insert(&region->node, kind, offset, bytes);
        offset = max_u64(offset, round_up(region->offset + region->bytes + gap, alignment));
    }
    bool fits = range_fits(offset, bytes, ARENA_BYTES);
    return fits ? region_insert(&regions, kind, offset, bytes) : NULL;
}

struct region *region_create_within(struct region *reservation, char *address, size_t bytes)
{
    struct region *region =
        region_insert(reservation->node.next, REGION_MAPPED, (size_t)(address - arena), bytes);
    region->reservation = reservation;
    region->access = 0;
    return region;
}

/* With fd -1, by anonymous memory. */
bool region_back(struct region *region, int fd)
{
    int flags = MAP_FIXED | (fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED);
    if (mmap(region->backing, region->bytes, PROT_READ | PROT_WRITE, flags, fd, 0) == MAP_FAILED)
        return false;
    return fd < 0 || !madvise(region->backing, region->bytes, MADV_DONTFORK);
}

void region_destroy(struct region *region)
{
    if (!region)
        return;
    char *backing = backing_arena + region->offset;
    if (mmap(backing, region->bytes, PROT_NONE, UNBACKED | MAP_FIXED, -1, 0) == MAP_FAILED)
        abort();
    close_fd(&region->fd);
    list_remove(&region->node);
    free(region);
}

struct region *region_find(const void *address)
{
    list_for_each(struct region, region, &regions, node)
        if (region->kind != REGION_RESERVED && within(address, region->address, region->bytes))
            return region;
    return NULL;
}

struct region *region_find_any(const void *address)
{
    list_for_each(struct region, region, &regions, node)
        if (region->kind == REGION_REGISTERED && within(address, region->backing, region->bytes))
            return region;
    return region_find(address);
}

struct region *region_at(enum region_kind kind, const void *address)
{
    list_for_each(struct region, region, &regions, node)
        if (region->kind == kind && region->address == address)
            return region;
    return NULL;
}

static bool region_admits(const struct region *region, int device)
{
    if (device == ANY_DEVICE)
        return region->access;
    return (region->access >> device & 1) ||
           (region->kind == REGION_DEVICE && (machine.enabled_peers[device] >> region->device & 1));
}

char *region_translate(const void *address, size_t bytes, int device)
{
    const struct region *first = region_find(address);
    for (const struct region *region = first; region && region_admits(region, device);) {
        const char *end = region->address + region->bytes;
        if (bytes <= (size_t)(end - (const char *)address))
            return first->backing + ((const char *)address - first->address);
        region = region_find(end);
    }
    return NULL;
}
