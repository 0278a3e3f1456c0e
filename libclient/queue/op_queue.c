#include "libclient/queue/op_queue.h"

static bool op_queue_find_peers(struct coll_comm *comm, struct op_queue *op_queue)
{
    bool pair = op_queue->number != COLLECTIVE_OP_QUEUE;
    uint32_t other = pair ? comm_member_of(comm, op_queue_peer(op_queue->number)) : 0;
    op_queue->locals = !pair ? comm->shm.members : other == UINT32_MAX ? 1 : 2;
    if (other == UINT32_MAX)
        return true;
    op_queue->local_self = pair ? op_queue->self : comm->member;
    if (!(op_queue->peers = calloc(op_queue->locals, sizeof *op_queue->peers)))
        return false;
    for (uint32_t i = 0; i < op_queue->locals; i++) {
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

static void envelopes_init(struct envelope_ring ring)
{
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    for (uint32_t i = 0; i < ring.count; i++)
        pthread_mutex_init(&ring.envelopes[i].access, &attributes);
    pthread_mutexattr_destroy(&attributes);
}

static void op_queue_begin(const struct coll_comm *comm, struct op_queue *op_queue)
{
    op_queue->tickets = op_queue->head->retired;
    op_queue->receives_seen = 0;
    if (op_queue->peers && comm->direct)
        envelopes_init(op_queue->peers[op_queue->local_self].envelopes);
}

static void op_queue_free(struct coll_comm *comm, struct op_queue *op_queue)
{
    for (int kind = 0; kind < RING_KIND_COUNT; kind++) {
        ring_clear(comm->client, &op_queue->rings[kind]);
        ring_clear_larger(comm->client, &op_queue->rings[kind]);
    }
    runner_clear(&op_queue->on_host);
    runner_clear(&op_queue->on_stream);
    free(op_queue->peers);
    free(op_queue->ways);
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
    list_init(&op_queue->calls);
    list_init(&op_queue->in_active);
    if (!op_queue_find_peers(comm, op_queue) ||
        !runner_init(&op_queue->on_host, op_queue->locals) ||
        !runner_init(&op_queue->on_stream, op_queue->locals)) {
        op_queue_free(comm, op_queue);
        return NULL;
    }
    op_queue_begin(comm, op_queue);
    list_append(&comm->op_queues.all, &op_queue->in_comm);
    return comm->op_queues.by_number[number] = op_queue;
}

void op_queue_restart(const struct coll_comm *comm, struct op_queue *op_queue)
{
    op_queue_begin(comm, op_queue);
    op_queue->has_follower = false;
    op_queue->scratch = (struct scratch){0};
    op_queue->kernels.serial = op_queue->kernels.host_events = 0;
    op_queue->kernels.watch = (struct kernel_watch){0};
    for (uint32_t peer = 0; op_queue->peers && peer < op_queue->locals; peer++)
        memset(op_queue->peers[peer].mappings, 0, sizeof op_queue->peers[peer].mappings);
}

coll_status op_queue_renew_rings(struct coll_comm *comm, struct op_queue *op_queue,
                                 struct error *err)
{
    for (int kind = 0; kind < RING_KIND_COUNT; kind++)
        if (ring_renew(comm->client, &op_queue->rings[kind], err))
            return err->status;
    return COLL_OK;
}

void op_queues_clear(struct coll_comm *comm)
{
    while (!list_empty(&comm->op_queues.deferring))
        list_remove(comm->op_queues.deferring.next);
    list_for_each(struct op_queue, op_queue, &comm->op_queues.all, in_comm) {
        comm->op_queues.by_number[op_queue->number] = NULL;
        op_queue_free(comm, op_queue);
    }
    list_init(&comm->op_queues.all);
}

struct node_call op_queue_node_call(const struct coll_comm *comm, const struct op_queue *op_queue,
                                    const struct signature *signature, enum node_actor actor)
{
    bool pair = op_queue->number != COLLECTIVE_OP_QUEUE;
    const struct placement *placement = pair ? placement_of_pair(false) : &comm->placement;
    struct node_call call = node_call_of(signature, placement, placement->node_of[op_queue->self],
                                         &comm->tuning, comm->params.options.flags);
    call.shape.actor = (uint8_t)actor;
    call.shape.member = op_queue->local_self;
    return call;
}

void op_queue_run_work(struct op_queue *op_queue, const struct work *work)
{
    if (work->step->kind == STEP_COPY &&
        step_outputs(&op_queue->on_host.plan, work->step)->buffer == BUFFER_SHOWN_INPUT)
        adaptive_copy_run(&op_queue->streaming, work->job.outputs[0], work->job.inputs[0],
                          work->bytes);
    else
        work_run_on_cpu(work);
}

coll_status op_queue_ring(struct coll_comm *comm, struct op_queue *op_queue, enum ring_kind kind,
                          struct client_device *device, struct ring **ring, struct error *err)
{
    *ring = &op_queue->rings[kind];
    if ((*ring)->slot_bytes && allocation_is_orphaned(comm->client, &(*ring)->memory) &&
        ring_renew(comm->client, *ring, err))
        return err->status;
    if ((*ring)->slot_bytes || !ring_create(comm, op_queue->number, kind, device, *ring, err))
        return COLL_OK;
    ring_clear(comm->client, *ring);
    return err->status;
}
