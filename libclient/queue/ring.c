#include "libclient/queue/ring.h"

#include "libclient/memory/import.h"
#include "libclient/memory/memory.h"

#include <sys/mman.h>

/* On a shared GPU a round costs a time slice of every process, so large calls get large slots. */
#define SMALL_SLOT_BYTES (1 * MIB)
#define LARGE_SLOT_BYTES (32 * MIB)
#define LARGE_PINNED_SLOT_BYTES (8 * MIB)
#define TRANSFER_SLOT_BYTES (4 * MIB)

static uint64_t ring_slot_bytes(const struct coll_comm *comm, uint32_t op_queue,
                                enum ring_kind kind, const struct client_device *device)
{
    if (kind == RING_HOST_TINY || kind == RING_GPU_TINY || kind == RING_PINNED_TINY)
        return TINY_SLOT_BYTES;
    if (op_queue != COLLECTIVE_OP_QUEUE)
        return kind == RING_GPU_LARGE ? TRANSFER_SLOT_BYTES
                                      : node_round_bytes(placement_of_pair(true));
    uint64_t bytes = kind == RING_GPU_SMALL ? SMALL_SLOT_BYTES : 0;
    if (kind == RING_GPU_LARGE || kind == RING_PINNED)
        bytes = kind == RING_PINNED || (device && device->closed) ? LARGE_PINNED_SLOT_BYTES
                                                                  : LARGE_SLOT_BYTES;
    return max_u64(bytes, comm->round_bytes);
}

static coll_status ring_pin(struct ring *ring, struct client_device *device, struct error *err)
{
    device_draw_near(device, ring->memory.base, ring->memory.bytes);
    DEVICE_GUARD(guard, device);
    int error = guard.error;
    if (!error)
        error = guard.driver->host_register(ring->memory.base, ring->memory.bytes,
                                            (void **)&ring->mapped);
    ring->pinned_for = error ? NULL : device;
    return device_check(device, error, "pin staging memory", err);
}

coll_status ring_create(struct coll_comm *comm, uint32_t op_queue, enum ring_kind kind,
                        struct client_device *device, struct ring *ring, struct error *err)
{
    if (device && memory_probe(comm->client, device, err))
        return err->status;
    ring->slot_bytes = ring_slot_bytes(comm, op_queue, kind, device);
    return ring_allocate(comm->client, device, kind >= RING_PINNED, ring, err);
}

coll_status ring_allocate(struct coll_client *client, struct client_device *device, bool pinned,
                          struct ring *ring, struct error *err)
{
    struct client_device *place = device && !pinned && !device->closed ? device : NULL;
    if (allocation_create(client, place, ring_offset(ring, SIDE_COUNT), &ring->memory, err))
        return err->status;
    if (!ring->memory.region) /* err says why, if colld did. */
        return err->status ? err->status
                           : error_set(err, COLL_ERR_DEVICE, "cannot share memory of the GPU");
    return device && !place ? ring_pin(ring, device, err) : COLL_OK;
}

/* If the daemon refuses GPU memory, it stays without slots: freeing would wait for the streams. */
static void ring_add_larger(struct coll_client *client, struct ring *ring, uint64_t slot_bytes)
{
    struct error ignored;
    struct ring *larger = calloc(1, sizeof *larger);
    if (!larger)
        return;
    larger->slot_bytes = slot_bytes;
    larger->memory = (struct allocation){.bytes = ring_offset(larger, SIDE_COUNT),
                                         .device = ring->memory.device,
                                         .owner = OWNER_LIBRARY};
    if (ring->pinned_for ? ring_allocate(client, ring->pinned_for, true, larger, &ignored)
                         : !device_has_room(ring->memory.device, larger->memory.bytes) ||
                               allocation_fill(client, &larger->memory, &ignored)) {
        ring_clear(client, larger);
        free(larger);
        return;
    }
    if (!ring->pinned_for)
        allocation_export(client, &larger->memory, &ignored);
    larger->slot_bytes = larger->memory.region ? slot_bytes : 0;
    ring->larger = larger;
}

struct ring *ring_widen(struct coll_client *client, struct ring *ring, uint64_t slot_bytes)
{
    for (; ring->slot_bytes < slot_bytes; ring = ring->larger) {
        if (!ring->larger)
            ring_add_larger(client, ring, slot_bytes);
        if (!ring->larger || !ring->larger->slot_bytes)
            break;
    }
    return ring;
}

static void ring_unpin(struct ring *ring)
{
    if (!ring->pinned_for)
        return;
    DEVICE_GUARD(guard, ring->pinned_for);
    if (!guard.error)
        guard.driver->host_unregister(ring->memory.base);
    ring->pinned_for = NULL;
}

/* Only a daemon makes host memory that it can share, so new pages take the place of the old. */
static coll_status ring_replace_pages(struct coll_client *client, struct ring *ring,
                                      struct error *err)
{
    struct client_device *device = ring->pinned_for;
    struct allocation fresh;
    if (allocation_create(client, NULL, ring->memory.bytes, &fresh, err))
        return err->status;
    ring_unpin(ring);
    if (mremap(fresh.base, fresh.bytes, fresh.bytes, MREMAP_MAYMOVE | MREMAP_FIXED,
               ring->memory.base) == MAP_FAILED) {
        allocation_destroy(client, &fresh);
        return error_set(err, COLL_ERR_NO_MEMORY, "out of memory");
    }
    fresh.base = ring->memory.base;
    ring->memory = fresh;
    return ring_pin(ring, device, err);
}

static coll_status ring_renew_one(struct coll_client *client, struct ring *ring, struct error *err)
{
    if (!ring->memory.device && !ring->pinned_for)
        ring_clear(client, ring);
    if (!ring->slot_bytes ||
        (ring->memory.region && !allocation_is_orphaned(client, &ring->memory)))
        return COLL_OK;
    if (ring->pinned_for)
        return ring_replace_pages(client, ring, err);
    ring->memory.region = 0;
    if (allocation_export(client, &ring->memory, err))
        return err->status;
    return ring->memory.region ? COLL_OK
                               : error_set(err, COLL_ERR_DEVICE, "colld can no longer use the GPU");
}

coll_status ring_renew(struct coll_client *client, struct ring *ring, struct error *err)
{
    for (; ring; ring = ring->larger)
        if (ring_renew_one(client, ring, err))
            return err->status;
    return COLL_OK;
}

void ring_clear(struct coll_client *client, struct ring *ring)
{
    ring_unpin(ring);
    allocation_destroy(client, &ring->memory);
    *ring = (struct ring){.larger = ring->larger};
}

void ring_clear_larger(struct coll_client *client, struct ring *ring)
{
    for (struct ring *larger; (larger = ring->larger); free(larger)) {
        ring_clear(client, larger);
        ring->larger = larger->larger;
    }
}
