#include "libclient/queue/op_queue.h"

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
        bsearch(&rank, comm->local_ranks, comm->shm.members, sizeof rank, compare_ranks);
    return found ? (uint32_t)(found - comm->local_ranks) : UINT32_MAX;
}

static bool op_queue_find_peers(struct coll_comm *comm, struct op_queue *op_queue)
{
    bool pair = op_queue->number != COLLECTIVE_OP_QUEUE;
    uint32_t other = pair ? comm_member_of(comm, op_queue_peer(op_queue->number)) : 0;
    if (pair ? other == UINT32_MAX : comm->shm.members != comm->size)
        return true;
    if (!(op_queue->peers = calloc(op_queue->size, sizeof *op_queue->peers)))
        return false;
    for (uint32_t i = 0; i < op_queue->size; i++) {
        uint32_t member = i, local = COLLECTIVE_OP_QUEUE;
        if (pair) {
            member = i == op_queue->self ? comm->member : other;
            local = op_queue_with(i == op_queue->self ? other : comm->member, i);
        }
        op_queue->peers[i].member = member;
        op_queue->peers[i].envelopes = shm_envelopes(&comm->shm, member, local);
    }
    return true;
}

static void envelopes_init(struct envelope envelopes[2])
{
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    for (int parity = 0; parity < 2; parity++)
        pthread_mutex_init(&envelopes[parity].access, &attributes);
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
        DEVICE_GUARD(guard, ring->pinned_for);
        if (!guard.error)
            guard.driver->host_unregister(ring->memory.base);
    }
    allocation_destroy(client, &ring->memory);
    *ring = (struct ring){0};
}

static void op_queue_free(struct coll_comm *comm, struct op_queue *op_queue)
{
    for (int kind = 0; kind < RING_KIND_COUNT; kind++)
        ring_clear(comm->client, &op_queue->rings[kind]);
    replay_order_clear(&op_queue->replay_order);
    runner_clear(&op_queue->on_host);
    runner_clear(&op_queue->on_stream);
    free(op_queue->peers);
    free(op_queue);
}

struct op_queue *op_queue_create(struct coll_comm *comm, uint32_t number)
{
    struct op_queue *op_queue = calloc(1, sizeof *op_queue);
    if (!op_queue)
        return NULL;
    bool pair = number != COLLECTIVE_OP_QUEUE;
    op_queue->number = number;
    op_queue->size = pair ? 2 : comm->size;
    op_queue->self = pair ? op_queue_receives(number) : comm->rank;
    op_queue->head = shm_queue_head(&comm->shm, comm->member, number);
    op_queue->tickets = op_queue->head->retired;
    list_init(&op_queue->queue);
    list_init(&op_queue->in_active);
    if (!op_queue_find_peers(comm, op_queue) ||
        !runner_init(&op_queue->on_host, op_queue->peers ? op_queue->size : 1) ||
        !runner_init(&op_queue->on_stream, op_queue->peers ? op_queue->size : 1)) {
        op_queue_free(comm, op_queue);
        return NULL;
    }
    if (op_queue->peers && comm->direct)
        envelopes_init(op_queue->peers[op_queue->self].envelopes);
    list_append(&comm->all_op_queues, &op_queue->in_comm);
    return comm->op_queues[number] = op_queue;
}

void op_queues_clear(struct coll_comm *comm)
{
    list_for_each(struct op_queue, op_queue, &comm->all_op_queues, in_comm)
        op_queue_free(comm, op_queue);
    free(comm->op_queues);
}

void comm_count_refusal(struct coll_comm *comm)
{
    atomic_store(&shm_queue_head(&comm->shm, comm->member, COLLECTIVE_OP_QUEUE)->refused,
                 ++comm->refused);
}

void op_queue_count_refusal(struct coll_comm *comm, uint32_t number)
{
    if (number == COLLECTIVE_OP_QUEUE)
        comm_count_refusal(comm);
    else
        atomic_fetch_add(&shm_queue_head(&comm->shm, comm->member, number)->refused, 1);
}

void op_queue_run_work(struct op_queue *op_queue, const struct work *work)
{
    if (work->step->kind == STEP_COPY &&
        step_outputs(&op_queue->on_host.plan, work->step)->buffer == BUFFER_SHOWN_INPUT)
        adaptive_copy_run(&op_queue->adaptive_copy, work->job.outputs[0], work->job.inputs[0],
                          work->bytes);
    else
        work_run_on_cpu(work);
}

static uint64_t ring_slot_bytes(const struct coll_comm *comm, const struct op_queue *op_queue,
                                enum ring_kind kind, const struct client_device *device)
{
    uint64_t bytes = kind == RING_GPU_SMALL ? SMALL_SLOT_BYTES : 0;
    if (kind == RING_GPU_LARGE && op_queue->number != COLLECTIVE_OP_QUEUE)
        bytes = TRANSFER_SLOT_BYTES;
    else if (kind == RING_GPU_LARGE)
        bytes = device && device->closed ? LARGE_PINNED_SLOT_BYTES : LARGE_SLOT_BYTES;
    return max_u64(bytes, comm->round_bytes);
}

static coll_status ring_pin(struct ring *ring, struct client_device *device, struct error *err)
{
    void *mapped;
    DEVICE_GUARD(guard, device);
    int error = guard.error;
    if (!error)
        error = guard.driver->host_register(ring->memory.base, ring->memory.bytes, &mapped);
    ring->pinned_for = error ? NULL : device;
    return device_check(device, error, "pin staging memory", err);
}

/* If the daemon cannot use the GPU, the ring lies in pinned host memory. */
static coll_status ring_create(struct coll_comm *comm, const struct op_queue *op_queue,
                               enum ring_kind kind, struct client_device *device, struct ring *ring,
                               struct error *err)
{
    if (device && memory_probe(comm->client, device, err))
        return err->status;
    ring->slot_bytes = ring_slot_bytes(comm, op_queue, kind, device);
    struct client_device *place = device && !device->closed ? device : NULL;
    if (allocation_create(comm->client, place, ring_offset(ring, SIDE_COUNT), &ring->memory, err))
        return err->status;
    if (!ring->memory.region) /* The fault says why, if colld did. */
        return err->status ? err->status
                           : error_set(err, COLL_ERR_DEVICE, "cannot share memory of the GPU");
    return device && !place ? ring_pin(ring, device, err) : COLL_OK;
}

coll_status op_queue_ring(struct coll_comm *comm, struct op_queue *op_queue, enum ring_kind kind,
                          struct client_device *device, struct ring **ring, struct error *err)
{
    *ring = &op_queue->rings[kind];
    if ((*ring)->slot_bytes || !ring_create(comm, op_queue, kind, device, *ring, err))
        return COLL_OK;
    ring_clear(comm->client, *ring);
    return err->status;
}
