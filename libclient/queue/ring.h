/*
 * A staging ring: shared memory through which a rank copies, round by round, the buffers that its
 * peers or the daemon cannot reach. It has RING_SLOTS slots for the input, and as many for the
 * output. An op queue owns one ring of each kind.
 */
#pragma once

#include "libclient/comm/comm.h"
#include "libclient/memory/allocation.h"

struct ring {
    struct allocation memory;
    uint64_t slot_bytes; /* over all of a buffer's blocks */
    uint64_t cursor;     /* for the direct lane */
    struct client_device *pinned_for;
    char *mapped;        /* for kernels, if it is pinned */
    struct ring *larger; /* see ring_widen(); it is renewed with this one */
};

/* A rank may have thousands of peers, so its small sends and receives have tiny rings. */
enum ring_kind {
    RING_HOST,
    RING_HOST_TINY,
    RING_GPU_TINY,
    RING_GPU_SMALL,
    RING_GPU_LARGE,
    RING_PINNED, /* these two for a stream's buffers in host memory */
    RING_PINNED_TINY,
    RING_KIND_COUNT
};

#define TINY_SLOT_BYTES (4 * KIB)

/*
 * If the daemon cannot use the GPU, the ring lies in pinned host memory. It must be cleared after
 * a failure too.
 */
coll_status ring_create(struct coll_comm *comm, uint32_t op_queue, enum ring_kind kind,
                        struct client_device *device, struct ring *ring, struct error *err);
/* The same, for a ring whose slot_bytes are set. */
coll_status ring_allocate(struct coll_client *client, struct client_device *device, bool pinned,
                          struct ring *ring, struct error *err);
/*
 * Returns a ring like this one whose slots are at least so long, or its largest if there is no
 * memory for that. All stay, since streams and graphs may be using them.
 */
struct ring *ring_widen(struct coll_client *client, struct ring *ring, uint64_t slot_bytes);
/* After a repair. One that a graph may use keeps its address, and any other is cleared. */
coll_status ring_renew(struct coll_client *client, struct ring *ring, struct error *err);
void ring_clear(struct coll_client *client, struct ring *ring);
void ring_clear_larger(struct coll_client *client, struct ring *ring);

static inline uint64_t ring_offset(const struct ring *ring, enum side side)
{
    return side * RING_SLOTS * ring->slot_bytes;
}
