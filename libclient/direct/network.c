#include "libclient/direct/network.h"

#include "libclient/comm/failure.h"
#include "libclient/comm/mapping.h"
#include "plan/node/call.h"
#include "proto/net_queue.h"

/* With more ranks, fewer rounds of each keep the network busy, and their scratch in the cache. */
#define FEW_MEMBERS 2
/* Beyond this much scratch in use, a further send or receive has one chunk in flight. */
#define GENEROUS_BYTES (32 * MIB)

/* In one turn, so that an arrival is still noticed soon. */
#define RECLAIMED_BYTES (2 * KIB)

static struct envelope *envelope_of(const struct call *call, uint32_t peer)
{
    return op_queue_envelope(call->op_queue, peer, call->host.seq);
}

/* Looks only when it must, since that takes a cache line from the daemon. */
static bool queue_has_room(struct coll_comm *comm, const struct net_queue *queue)
{
    if (comm->net_commands - comm->net_accepted >= NET_QUEUE_COMMANDS)
        comm->net_accepted = shm_read(&queue->accepted);
    return comm->net_commands - comm->net_accepted < NET_QUEUE_COMMANDS;
}

static bool command_post(struct call *call, const struct work *work)
{
    struct coll_comm *comm = call->comm;
    struct op_queue *op_queue = call->op_queue;
    const struct host_pool *pool = op_queue->scratch.pool;
    struct net_queue *queue = shm_net_queue(&comm->shm, comm->member, NET_QUEUE_HOST);
    if (!queue_has_room(comm, queue))
        return call->host.will_be_woken = false;
    bool sends = work->step->kind == STEP_SEND, pair = op_queue->number != COLLECTIVE_OP_QUEUE;
    const char *data = sends ? work->job.inputs[0] : work->job.outputs[0];
    struct signature signature = work_signature(work, call->spec.signature);
    struct net_command *command = &queue->commands[comm->net_commands++ % NET_QUEUE_COMMANDS];
    /* The daemon's addition brings it back to 0. It polls the entry, so nothing may stall there. */
    __atomic_fetch_sub(work->pending, 1, __ATOMIC_RELAXED);
    prefetch_for_writing(&queue->commands[comm->net_commands % NET_QUEUE_COMMANDS]);
    memcpy(command->signature, &signature, sizeof signature);
    command->seq = call->host.all_lanes_seq;
    command->round = (uint32_t)work->round;
    command->tag = work->step->tag;
    command->offset = (uint32_t)(data - pool->memory.base);
    command->bytes = (uint32_t)work->bytes;
    command->counter = (uint32_t)((char *)work->pending - pool->memory.base);
    command->pool = command->counter_pool = pool->index;
    command->peer = (uint16_t)(pair ? op_queue_peer(op_queue->number) : work->step->peer);
    command->flags = (sends ? 0 : NET_RECEIVE) | (pair ? NET_TRANSFER : 0) |
                     (op_queue->on_host.executor.rounds > 1 ? NET_IN_SERIES : 0) |
                     (work->round < call->host.eager_rounds ? NET_MAY_BE_EAGER : 0);
    __atomic_store_n(&command->number, comm->net_commands, __ATOMIC_RELEASE);
    comm_wake_network(comm, queue);
    if (sends && work->round < call->host.eager_rounds && !backoff_core_is_shared())
        op_queue->sent.of[op_queue->sent.count++ % EXECUTOR_MAX_DEPTH] =
            (struct sent_chunk){data, data + work->bytes, work->pending};
    return true;
}

/*
 * A chunk's cache lines have gone to the daemon, and fetching them takes most of the time of the
 * next copy to that place. So a rank that only waits fetches them now. Returns whether it did.
 */
static bool sent_chunks_reclaim(struct sent_chunks *sent)
{
    for (uint32_t i = 0; i < min_u64(sent->count, EXECUTOR_MAX_DEPTH); i++) {
        struct sent_chunk *chunk = &sent->of[i];
        if (chunk->start >= chunk->end || __atomic_load_n(chunk->pending, __ATOMIC_RELAXED))
            continue;
        for (uint32_t at = 0; at < RECLAIMED_BYTES && chunk->start < chunk->end; at += CACHE_LINE) {
            prefetch_for_writing(chunk->start);
            chunk->start += CACHE_LINE;
        }
        return true;
    }
    return false;
}

/* The peers have said where their scratch is by their first signal. */
static bool peers_bind(struct call *call)
{
    struct op_queue *op_queue = call->op_queue;
    struct error err;
    for (uint32_t peer = 0; peer < op_queue->locals; peer++) {
        const struct placed_buffer *shown = &envelope_of(call, peer)->buffers[SIDE_INPUT];
        struct mapping **mapping = &op_queue->peers[peer].mappings[SIDE_INPUT];
        if (peer == op_queue->local_self)
            continue;
        if (mapping_hold(call->comm, peer, shown->region, mapping, &err)) {
            comm_fail(call->comm, &err);
            return false;
        }
        op_queue->on_host.views[peer].of[BUFFER_SCRATCH].base =
            (*mapping)->memory.base + shown->offset;
    }
    return true;
}

static bool peers_have_signalled(struct call *call, const struct work *work)
{
    for (uint32_t peer = 0; peer < call->op_queue->locals; peer++)
        if (atomic_load_explicit(&envelope_of(call, peer)->counters.of[work->step->tag].flag.value,
                                 memory_order_acquire) <= work->round)
            return false;
    return work->round || work->step->stage || (!shm_halted(&call->comm->shm) && peers_bind(call));
}

static bool network_step(void *context, const struct work *work)
{
    struct call *call = context;
    switch (work->step->kind) {
    case STEP_SEND:
    case STEP_RECEIVE:
        return command_post(call, work);
    case STEP_WAIT:
        return peers_have_signalled(call, work);
    case STEP_SIGNAL:
        atomic_store_explicit(
            &envelope_of(call, call->op_queue->local_self)->counters.of[work->step->tag].flag.value,
            (uint32_t)work->round + 1, memory_order_release);
        return call->comm->calls.owes_wake = true;
    default:
        work_run_on_cpu(work);
        return true;
    }
}

static enum call_progress phase_run(struct call *call)
{
    struct op_queue *op_queue = call->op_queue;
    struct executor *executor = &op_queue->on_host.executor;
    call->host.will_be_woken = true;
    bool moved = executor_advance(executor);
    /* A first round ends only when all nodes have come. */
    if (executor->oldest && call->host.timing.started && !call->host.timing.met)
        call->host.timing.met = clock_now();
    if (!executor_done(executor)) {
        comm_ask_about_leaves(call->comm, &call->host.leaves_seen);
        return (enum call_progress)(moved || sent_chunks_reclaim(&op_queue->sent));
    }
    /* After a collective, the peers may read it until they come to the next. */
    if (op_queue->locals == 1) {
        /* The next call will probably begin by writing these, which the daemon now shares. */
        prefetch_for_writing(scratch_base(&op_queue->scratch));
        prefetch_for_writing(op_queue->on_host.views[op_queue->local_self].of[BUFFER_SCRATCH].base);
        scratch_return(call->comm, &op_queue->scratch);
    }
    return PROGRESS_DONE;
}

/* Scratch starts with the counters of the rounds in flight. */
static coll_status scratch_bind(struct call *call, struct error *err)
{
    struct op_queue *op_queue = call->op_queue;
    struct executor *executor = &op_queue->on_host.executor;
    size_t counters = round_up(executor_counters(executor) * sizeof(uint32_t), 128);
    scratch_return(call->comm, &op_queue->scratch);
    if (scratch_take(call->comm, counters + executor_bytes(executor, BUFFER_SCRATCH),
                     &op_queue->scratch, err))
        return err->status;
    char *base = memset(scratch_base(&op_queue->scratch), 0, counters);
    executor->execution.pending = (uint32_t *)base;
    op_queue->on_host.views[op_queue->local_self].of[BUFFER_SCRATCH].base = base + counters;
    if (op_queue->locals > 1) {
        struct placed_buffer *shown = &envelope_of(call, op_queue->local_self)->buffers[SIDE_INPUT];
        shown->region = op_queue->scratch.pool->memory.region;
        shown->offset = op_queue->scratch.offset + counters;
    }
    return COLL_OK;
}

static uint32_t call_depth(const struct call *call)
{
    if (call->op_queue->number != COLLECTIVE_OP_QUEUE)
        return call->comm->scratch_pools.taken < GENEROUS_BYTES ? EXECUTOR_MAX_DEPTH : 1;
    return call->op_queue->locals > FEW_MEMBERS ? EXECUTOR_MAX_DEPTH / 2 : EXECUTOR_MAX_DEPTH;
}

static coll_status network_prepare(struct call *call, uint64_t longest, struct error *err)
{
    struct op_queue *op_queue = call->op_queue;
    struct runner *runner = &op_queue->on_host;
    const struct signature *signature = &call->spec.signature;
    struct node_call node = op_queue_node_call(call->comm, op_queue, signature, NODE_HOST_RANK);
    const struct cached_plan *cached = plan_cache_get(&call->comm->plans, &node.shape);
    if (!cached)
        return error_set(err, COLL_ERR_NO_MEMORY, "out of memory");
    for (int side = 0; side < SIDE_COUNT; side++)
        runner->views[op_queue->local_self].of[BUFFER_SHOWN_INPUT + side] =
            call_own_view(call, side);
    for (uint32_t peer = 0; signature->op == COLL_PREMUL_SUM && peer < op_queue->locals; peer++)
        runner->factors[peer] = envelope_of(call, peer)->factor;
    node.arithmetic.factors = runner->factors;
    struct call_size size = {signature->collective, op_queue->size, call->comm->nodes,
                             longest * dtype_size(signature->dtype)};
    runner->executor.execution = (struct execution){
        .plan = &cached->plan,
        .views = runner->views,
        .arithmetic = node.arithmetic,
        .count = longest,
        .chunk_bytes = node.method.chunk_bytes,
        .streaming = tuning_switches(&call->comm->tuning, SWITCH_LARGE_OUTPUT, &size),
        .depth = call_depth(call),
        .backend = network_step,
        .context = call};
    executor_start(&runner->executor);
    call->host.eager_rounds = node_eager_rounds(&node.method, signature, &cached->plan);
    return scratch_bind(call, err);
}

enum call_progress network_begin(struct call *call, uint64_t longest)
{
    struct error err;
    call->host.direct = true;
    call->host.leaves_seen = 0;
    call->op_queue->sent.count = 0;
    if (!network_prepare(call, longest, &err))
        return call_enter(call, phase_run);
    comm_fail(call->comm, &err);
    return call_enter(call, phase_failed);
}
