/* One order of calls (see request.h), and what its calls reuse. */
#pragma once

#include "libclient/call/adaptive_copy.h"
#include "libclient/call/replay_order.h"
#include "libclient/client/memory.h"
#include "libclient/comm/comm.h"
#include "plan/direct.h"
#include "plan/executor.h"

/* Staging memory: RING_SLOTS slots for each of the two buffers. */
struct ring {
    struct allocation memory;
    uint64_t slot_bytes; /* over all of a buffer's blocks */
    uint64_t cursor;     /* for the direct lane */
    struct device *pinned_for;
};

enum ring_kind { RING_HOST, RING_GPU_SMALL, RING_GPU_LARGE, RING_KIND_COUNT };

/* A plan being executed. */
struct runner {
    struct plan plan;
    struct direct_shape planned; /* zero unless the plan is a direct one */
    struct executor executor;
    struct views *views; /* [peer] */
    uint64_t *factors;   /* [peer] */
};

/* One of the track's ranks, when all are on this node. */
struct peer {
    uint32_t member;
    struct post *posts;
    struct mapping *mappings[SIDE_COUNT];
};

struct track {
    uint32_t number;
    uint32_t size, self; /* in the track's own numbering, where a sender is 0 */
    struct seat *seat;
    uint64_t tickets;
    bool has_follower; /* a stream waits behind a call in the queue */
    void *follower;
    uint32_t waves; /* these two only while a group starts */
    struct call *open_run;
    struct list queue, in_active, in_comm;
    struct peer *peers; /* NULL if some are on other nodes */
    struct runner on_host, on_stream;
    struct ring rings[RING_KIND_COUNT];
    struct filler filler;
    struct replays replays;
};

/* UINT32_MAX for a rank on another node. */
uint32_t comm_member_of(const struct coll_comm *comm, uint32_t rank);

struct track *track_create(struct coll_comm *comm, uint32_t number);
void tracks_clear(struct coll_comm *comm);

/* NULL if memory runs out. */
static inline struct track *track_get(struct coll_comm *comm, uint32_t number)
{
    return comm->tracks[number] ? comm->tracks[number] : track_create(comm, number);
}

static inline struct post *track_post(const struct track *track, uint32_t peer, uint64_t turn)
{
    return &track->peers[peer].posts[turn % 2];
}

/* Like work_run_on_cpu(), for the host runner; the filler makes the copies that others will read.
 */
void track_run_work(struct track *track, const struct work *work);

/* A collective that was refused still counts, so that the next cannot pair with the wrong call. */
void comm_count_refusal(struct coll_comm *comm);
/* The same on any track, which need not exist yet. */
void track_count_refusal(struct coll_comm *comm, uint32_t number);

/* Allocates the ring on first use. device is NULL for RING_HOST. */
coll_status track_ring(struct coll_comm *comm, struct track *track, enum ring_kind kind,
                       struct device *device, struct ring **ring, struct fault *fault);

static inline uint64_t ring_offset(const struct ring *ring, enum side side)
{
    return side * RING_SLOTS * ring->slot_bytes;
}

/* Plans the shape unless that is the last one planned. Returns false if memory runs out. */
bool runner_plan(struct runner *runner, const struct direct_shape *shape);
