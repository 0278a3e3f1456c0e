#include "libclient/p2p/p2p_buffer.h"

#include "libclient/p2p/channels.h"

#define ZEROING_TIME (1 * SECOND)
/* Past this a reader has been stopped, and its import has to keep the p2p buffer alive. */
#define READING_TIME (5 * SECOND)

enum vote_stage { STAGE_IDENTITY, STAGE_DAEMON, STAGE_EXPORT, STAGE_IMPORT };
enum answer_bit {
    ANSWERED = 1,
    ANSWER_YES = 2,
    ANSWER_CONCURRENT = 4,
    ANSWER_ZEROED = ANSWER_CONCURRENT, /* at STAGE_EXPORT */
};

struct p2p_vote {
    const struct shm *shm;
    enum vote_stage stage;
    uint32_t all; /* the bits that every member has set */
};

static bool vote_is_complete(void *context)
{
    struct p2p_vote *vote = context;
    vote->all = UINT32_MAX;
    for (uint32_t member = 0; member < vote->shm->members; member++)
        vote->all &= vote->shm->rank_blocks[member].peer_info.answers[vote->stage];
    return vote->all & ANSWERED;
}

static coll_status p2p_vote(struct coll_comm *comm, enum vote_stage stage, bool yes, bool more,
                            uint32_t *all, struct error *err)
{
    struct p2p_vote vote = {&comm->shm, stage, 0};
    comm->rank_block->peer_info.answers[stage] =
        ANSWERED | (yes ? ANSWER_YES : 0) | (more ? ANSWER_CONCURRENT : 0);
    shm_wake(&comm->shm, EVERY_MEMBER);
    bool complete = comm_await(comm, vote_is_complete, &vote,
                               deadline_after(comm->params.options.join_timeout_ms), true);
    *all = vote.all;
    if (complete)
        return COLL_OK;
    if (shm_halted(&comm->shm))
        return comm_verdict(comm, err);
    uint32_t late = 0;
    while (late + 1 < comm->size && comm->shm.rank_blocks[late].peer_info.answers[stage])
        late++;
    return error_set(err, COLL_ERR_TIMEOUT, "join \"%s\": rank %u did not set up its GPU in time",
                     comm->name, late);
}

/* Streams of one process may share a hardware queue, so they must not wait for each other. */
static bool members_can_pair(const struct shm *shm, bool *share_gpus)
{
    *share_gpus = false;
    for (uint32_t i = 0; i < shm->members; i++) {
        for (uint32_t j = 0; j < i; j++) {
            const struct peer_info *a = &shm->rank_blocks[i].peer_info;
            const struct peer_info *b = &shm->rank_blocks[j].peer_info;
            bool same_gpu = members_share_gpu(a, b);
            if (a->vendor != b->vendor || (same_gpu && a->process == b->process))
                return false;
            *share_gpus |= same_gpu;
        }
    }
    return true;
}

/* Sets the terms of a p2p buffer. Leaves most_bytes 0 if p2p buffers do not pay. */
static coll_status p2p_buffer_decide(struct coll_comm *comm, struct p2p_buffer *terms,
                                     struct error *err)
{
    struct client_device *device = comm->device;
    struct peer_info *own = &comm->rank_block->peer_info;
    own->process = process_identity();
    own->vendor = (uint16_t)device->driver->vendor;
    own->ordinal = (uint16_t)device->ordinal;
    own->processors = (uint16_t)device->info.processors;
    own->queues = (uint16_t)device->info.queues;
    memcpy(own->uuid, device->info.uuid, sizeof own->uuid);
    uint32_t ranks, daemon;
    bool share_gpus;
    if (p2p_vote(comm, STAGE_IDENTITY, true, device->info.concurrent, &ranks, err))
        return err->status;
    if (!members_can_pair(&comm->shm, &share_gpus))
        return COLL_OK;
    terms->most_bytes = UINT64_MAX;
    if (comm->size <= DEVICE_PLAN_MAX_MEMBERS && (!share_gpus || ranks & ANSWER_CONCURRENT))
        channels_find(&comm->shm, terms);
    if (!share_gpus)
        return COLL_OK;
    if (memory_probe(comm->client, device, err) ||
        p2p_vote(comm, STAGE_DAEMON, !device->closed, device->daemon_concurrent, &daemon, err))
        return err->status;
    if (daemon & ANSWER_YES && !(ranks & ANSWER_CONCURRENT))
        terms->most_bytes = 0;
    else if (daemon & ANSWER_YES && daemon & ANSWER_CONCURRENT)
        terms->most_bytes = terms->channels ? comm->tuning.from[SWITCH_DAEMON_LANE_GPU] - 1 : 0;
    return COLL_OK;
}

/* Members in one process use each other's p2p buffers without a mapping that would keep them alive.
 */
struct p2p_buffer_memory {
    _Atomic uint32_t users;
    struct client_device device; /* a copy, since the owner's client may go first */
    void *base;
};

static bool member_shares_process(const struct coll_comm *comm, uint32_t member)
{
    return comm->shm.rank_blocks[member].peer_info.process == comm->rank_block->peer_info.process;
}

static struct p2p_buffer_memory *p2p_buffer_memory_new(const struct coll_comm *comm)
{
    struct p2p_buffer_memory *memory = calloc(1, sizeof *memory);
    if (!memory || comm->device->driver->memory_alloc(P2P_BUFFER_BYTES, &memory->base)) {
        free(memory);
        return NULL;
    }
    memory->device.driver = comm->device->driver;
    memory->device.ordinal = comm->device->ordinal;
    for (uint32_t member = 0; member < comm->size; member++)
        memory->users += member_shares_process(comm, member);
    return memory;
}

static void p2p_buffer_memory_drop(struct p2p_buffer_memory *memory)
{
    if (!memory || --memory->users)
        return;
    DEVICE_GUARD(guard, &memory->device);
    if (!guard.error)
        guard.driver->memory_free(memory->base);
    free(memory);
}

static void p2p_buffer_find_in_process(const struct coll_comm *comm)
{
    for (uint32_t member = 0; comm->p2p && member < comm->size; member++)
        if (member_shares_process(comm, member))
            comm->p2p->memories[member] =
                (void *)(uintptr_t)comm->shm.rank_blocks[member].peer_info.address;
}

static bool p2p_buffer_export(struct coll_comm *comm)
{
    struct p2p_buffer *p2p = comm->p2p;
    struct peer_info *own = &comm->rank_block->peer_info;
    struct error ignored;
    void *mapped = NULL;
    DEVICE_GUARD(guard, comm->device);
    if (guard.error || !p2p ||
        device_load_program(comm->client, comm->device, p2p->channels, &ignored) ||
        !(p2p->memories[comm->member] = p2p_buffer_memory_new(comm)))
        return false;
    void *base = p2p->bases[comm->member] = p2p->memories[comm->member]->base;
    own->address = (uintptr_t)p2p->memories[comm->member];
    size_t bytes = (size_t)((char *)comm->shm.sync_points - (char *)comm->shm.gpu_counters);
    if (guard.driver->host_register(comm->shm.gpu_counters, bytes, &mapped))
        return false;
    p2p->mapped_counters = mapped;
    p2p->mapped_intact = (struct flag *)&p2p->mapped_counters[comm->size] + comm->member;
    comm->shm.intact[comm->member].value = 1;
    return comm->size == 1 || !guard.driver->ipc_export(base, own->handle);
}

static bool own_stream_has_drained(void *context)
{
    const struct client_device *device = context;
    return device->driver->stream_query(device->stream) != GPU_NOT_READY;
}

/* The fill may share a hardware queue with a stream that waits for a rank which is joining this. */
static bool p2p_buffer_zero_counters(struct coll_comm *comm)
{
    struct client_device *device = comm->device;
    DEVICE_GUARD(guard, device);
    return comm->p2p->channels && !guard.error &&
           !guard.driver->memory_fill(p2p_buffer_counters(comm->p2p, comm->member), 0,
                                      P2P_BUFFER_COUNTERS_BYTES, device->stream) &&
           comm_await(comm, own_stream_has_drained, device, clock_now() + ZEROING_TIME, false) &&
           !guard.driver->stream_query(device->stream);
}

/* This fails where the GPUs have no peer access. */
static bool p2p_buffer_import(struct coll_comm *comm)
{
    struct p2p_buffer *p2p = comm->p2p;
    DEVICE_GUARD(guard, comm->device);
    int error = guard.error;
    for (uint32_t member = 0; !error && member < comm->size; member++) {
        const struct peer_info *other = &comm->shm.rank_blocks[member].peer_info;
        size_t bytes;
        if (member == comm->member)
            continue;
        if (p2p->memories[member]) {
            p2p->bases[member] = p2p->memories[member]->base;
            error = guard.driver->device_enable_peer((int)other->ordinal);
        } else if (!(error = guard.driver->ipc_open(other->handle, (void **)&p2p->bases[member],
                                                    &bytes))) {
            p2p->opened |= 1U << member;
        }
    }
    return !error;
}

coll_status p2p_buffer_set_up(struct coll_comm *comm, struct error *err)
{
    struct p2p_buffer terms = {0};
    uint32_t all;
    if (!comm->direct || comm->shm.members != comm->size || comm->size > KERNEL_MAX_OPERANDS)
        return COLL_OK;
    coll_status status = p2p_buffer_decide(comm, &terms, err);
    if (status || !terms.most_bytes)
        return status;
    if ((comm->p2p = malloc(sizeof terms)))
        *comm->p2p = terms;
    bool exported = p2p_buffer_export(comm);
    if (p2p_vote(comm, STAGE_EXPORT, exported, exported && p2p_buffer_zero_counters(comm), &all,
                 err))
        return err->status;
    if (comm->p2p && !(all & ANSWER_ZEROED))
        comm->p2p->channels = 0;
    p2p_buffer_find_in_process(comm);
    if (all & ANSWER_YES && p2p_vote(comm, STAGE_IMPORT, p2p_buffer_import(comm), false, &all, err))
        return err->status;
    if (!(all & ANSWER_YES) || !comm->p2p) {
        p2p_buffer_clear(comm);
        return COLL_OK;
    }
    comm->rank_block->gpu_placement =
        terms.most_bytes == UINT64_MAX ? GPU_PLACEMENT_RANKS : GPU_PLACEMENT_RANKS_SMALL;
    return COLL_OK;
}

static bool members_have_finished(void *context)
{
    const struct coll_comm *comm = context;
    const struct shm *shm = &comm->shm;
    uint64_t last = shm_queue_head(shm, comm->member, COLLECTIVE_OP_QUEUE)->seq;
    for (uint32_t member = 0; member < shm->members; member++) {
        const struct queue_head *head = shm_queue_head(shm, member, COLLECTIVE_OP_QUEUE);
        if (head->taken && head->seq == last && !shm->rank_blocks[member].left)
            return false;
    }
    return true;
}

void p2p_buffer_await_readers(struct coll_comm *comm)
{
    if (comm->p2p && comm->p2p->channels)
        comm_await(comm, members_have_finished, comm, clock_now() + READING_TIME, false);
}

void p2p_buffer_clear(struct coll_comm *comm)
{
    CLEANUP(free_pointer) struct p2p_buffer *p2p = comm->p2p;
    if (!p2p)
        return;
    comm->p2p = NULL;
    DEVICE_GUARD(guard, comm->device);
    if (guard.error)
        return;
    if (p2p->mapped_counters)
        guard.driver->host_unregister(comm->shm.gpu_counters);
    for (uint32_t member = 0; member < comm->size; member++)
        if (p2p->opened >> member & 1)
            guard.driver->ipc_close(p2p->bases[member]);
    for (uint32_t member = 0; member < comm->size; member++)
        p2p_buffer_memory_drop(p2p->memories[member]);
}

bool p2p_suits(const struct call *call)
{
    const struct p2p_buffer *p2p = call->comm->p2p;
    const struct signature *signature = &call->spec.signature;
    if (!p2p || call->op_queue->number != COLLECTIVE_OP_QUEUE || signature->op == COLL_PREMUL_SUM)
        return false;
    if (signature_traits(signature)->counts == COUNTS_PRIVATE)
        return p2p->most_bytes == UINT64_MAX;
    uint64_t blocks = signature_most_blocks(signature, call->op_queue->size);
    return signature->count &&
           blocks * signature->count * dtype_size(signature->dtype) <= p2p->most_bytes;
}

enum direct_algorithm p2p_algorithm(const struct call *call)
{
    const struct signature *signature = &call->spec.signature;
    return direct_choose(signature->collective, ACCESS_P2P,
                         signature->count * dtype_size(signature->dtype) * (call->comm->size - 1));
}

uint64_t p2p_chunk_bytes(const struct call *call)
{
    return plan_chunk_bytes(&call->spec.signature, call->comm->size, P2P_BUFFER_SLOT_BYTES);
}

bool p2p_plan(struct call *call, struct runner *runner)
{
    const struct coll_comm *comm = call->comm;
    const struct signature *signature = &call->spec.signature;
    struct execution *run = &runner->executor.execution;
    run->count = shapes_longest(call->spec.shapes);
    run->chunk_bytes = p2p_chunk_bytes(call);
    for (int side = 0; side < SIDE_COUNT; side++) {
        runner->views[comm->member].of[side] = call_own_view(call, side);
        for (uint32_t member = 0; member < comm->size; member++)
            runner->views[member].of[BUFFER_SHOWN_INPUT + side] =
                (struct view){.base = p2p_buffer_side(comm->p2p, member, side),
                              .ring_bytes = RING_SLOTS * run->chunk_bytes};
    }
    return runner_plan(runner, &(struct direct_shape){comm->size, comm->member, signature->root,
                                                      signature->collective,
                                                      (uint8_t)p2p_algorithm(call), ACCESS_P2P, 0});
}
