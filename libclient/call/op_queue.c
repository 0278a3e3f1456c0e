#include "libclient/call/op_queue.h"

/* A round of a shared GPU costs a turn of every process on it, so large calls get large slots. */
#define SMALL_SLOT_BYTES (1 * MIB)
#define LARGE_SLOT_BYTES (32 * MIB)
#define LARGE_PINNED_SLOT_BYTES (8 * MIB)
#define TRANSFER_SLOT_BYTES (4 * MIB)

static int compare_ranks(const void *left, const void *right)
{
    uint32_t a = *(const uint32_t *)left, b = *(const uint32_t *)right;
    return (a > b) - (a < b);
}

uint32_t comm_member_of(const struct coll_comm *comm, uint32_t rank)
{
    const uint32_t *found =
        bsearch(&rank, comm->local_ranks, comm->board.members, sizeof rank, compare_ranks);
    return found ? (uint32_t)(found - comm->local_ranks) : UINT32_MAX;
}

static bool track_find_peers(struct coll_comm *comm, struct track *track)
{
    bool pair = track->number != COLLECTIVE_TRACK;
    uint32_t other = pair ? comm_member_of(comm, track_peer(track->number)) : 0;
    if (pair ? other == UINT32_MAX : comm->board.members != comm->size)
        return true;
    if (!(track->peers = calloc(track->size, sizeof *track->peers)))
        return false;
    for (uint32_t i = 0; i < track->size; i++) {
        uint32_t member = i, local = COLLECTIVE_TRACK;
        if (pair) {
            member = i == track->self ? comm->member : other;
            local = track_with(i == track->self ? other : comm->member, i);
        }
        track->peers[i].member = member;
        track->peers[i].posts = board_posts(&comm->board, member, local);
    }
    return true;
}

static void posts_init(struct post posts[2])
{
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    for (int parity = 0; parity < 2; parity++)
        pthread_mutex_init(&posts[parity].access, &attributes);
    pthread_mutexattr_destroy(&attributes);
}

static bool runner_init(struct runner *runner, uint32_t peers)
{
    runner->views = calloc(peers, sizeof *runner->views);
    runner->factors = calloc(peers, sizeof *runner->factors);
    return runner->views && runner->factors;
}

static void runner_clear(struct runner *runner)
{
    plan_clear(&runner->plan);
    free(runner->views);
    free(runner->factors);
}

bool runner_plan(struct runner *runner, const struct direct_shape *shape)
{
    if (!memcmp(&runner->planned, shape, sizeof *shape))
        return true;
    bool planned = plan_direct(&runner->plan, shape);
    runner->planned = planned ? *shape : (struct direct_shape){0};
    return planned;
}

static void ring_clear(struct coll_client *client, struct ring *ring)
{
    if (ring->pinned_for) {
        VISIT(visit, ring->pinned_for);
        if (!visit.error)
            visit.driver->host_unregister(ring->memory.base);
    }
    allocation_destroy(client, &ring->memory);
    *ring = (struct ring){0};
}

static void track_free(struct coll_comm *comm, struct track *track)
{
    for (int kind = 0; kind < RING_KIND_COUNT; kind++)
        ring_clear(comm->client, &track->rings[kind]);
    replays_clear(&track->replays);
    runner_clear(&track->on_host);
    runner_clear(&track->on_stream);
    free(track->peers);
    free(track);
}

struct track *track_create(struct coll_comm *comm, uint32_t number)
{
    struct track *track = calloc(1, sizeof *track);
    if (!track)
        return NULL;
    bool pair = number != COLLECTIVE_TRACK;
    track->number = number;
    track->size = pair ? 2 : comm->size;
    track->self = pair ? track_receives(number) : comm->rank;
    track->seat = board_seat(&comm->board, comm->member, number);
    track->tickets = track->seat->retired;
    list_init(&track->queue);
    list_init(&track->in_active);
    if (!track_find_peers(comm, track) ||
        !runner_init(&track->on_host, track->peers ? track->size : 1) ||
        !runner_init(&track->on_stream, track->peers ? track->size : 1)) {
        track_free(comm, track);
        return NULL;
    }
    if (track->peers && comm->direct)
        posts_init(track->peers[track->self].posts);
    list_append(&comm->all_tracks, &track->in_comm);
    return comm->tracks[number] = track;
}

void tracks_clear(struct coll_comm *comm)
{
    list_for_each(struct track, track, &comm->all_tracks, in_comm)
        track_free(comm, track);
    free(comm->tracks);
}

void comm_count_refusal(struct coll_comm *comm)
{
    atomic_store(&board_seat(&comm->board, comm->member, COLLECTIVE_TRACK)->refused,
                 ++comm->refused);
}

void track_count_refusal(struct coll_comm *comm, uint32_t number)
{
    if (number == COLLECTIVE_TRACK)
        comm_count_refusal(comm);
    else
        atomic_fetch_add(&board_seat(&comm->board, comm->member, number)->refused, 1);
}

void track_run_work(struct track *track, const struct work *work)
{
    if (work->step->kind == STEP_COPY &&
        step_outputs(&track->on_host.plan, work->step)->buffer == BUFFER_SHOWN_INPUT)
        filler_copy(&track->filler, work->job.outputs[0], work->job.inputs[0], work->bytes);
    else
        work_run_on_cpu(work);
}

static uint64_t ring_slot_bytes(const struct coll_comm *comm, const struct track *track,
                                enum ring_kind kind, const struct device *device)
{
    uint64_t bytes = kind == RING_GPU_SMALL ? SMALL_SLOT_BYTES : 0;
    if (kind == RING_GPU_LARGE && track->number != COLLECTIVE_TRACK)
        bytes = TRANSFER_SLOT_BYTES;
    else if (kind == RING_GPU_LARGE)
        bytes = device && device->closed ? LARGE_PINNED_SLOT_BYTES : LARGE_SLOT_BYTES;
    return max_u64(bytes, comm->round_bytes);
}

static coll_status ring_pin(struct ring *ring, struct device *device, struct fault *fault)
{
    void *mapped;
    VISIT(visit, device);
    int error = visit.error;
    if (!error)
        error = visit.driver->host_register(ring->memory.base, ring->memory.bytes, &mapped);
    ring->pinned_for = error ? NULL : device;
    return device_check(device, error, "pin staging memory", fault);
}

/* If the daemon cannot use the GPU, the ring lies in pinned host memory. */
static coll_status ring_create(struct coll_comm *comm, const struct track *track,
                               enum ring_kind kind, struct device *device, struct ring *ring,
                               struct fault *fault)
{
    if (device && memory_probe(comm->client, device, fault))
        return fault->status;
    ring->slot_bytes = ring_slot_bytes(comm, track, kind, device);
    struct device *place = device && !device->closed ? device : NULL;
    if (allocation_create(comm->client, place, ring_offset(ring, SIDE_COUNT), &ring->memory, fault))
        return fault->status;
    if (!ring->memory.region) /* The fault says why, if colld did. */
        return fault->status ? fault->status
                             : fault_set(fault, COLL_ERR_DEVICE, "cannot share memory of the GPU");
    return device && !place ? ring_pin(ring, device, fault) : COLL_OK;
}

coll_status track_ring(struct coll_comm *comm, struct track *track, enum ring_kind kind,
                       struct device *device, struct ring **ring, struct fault *fault)
{
    *ring = &track->rings[kind];
    if ((*ring)->slot_bytes || !ring_create(comm, track, kind, device, *ring, fault))
        return COLL_OK;
    ring_clear(comm->client, *ring);
    return fault->status;
}
