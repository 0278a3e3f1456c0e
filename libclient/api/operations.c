/*
 * The entry points of the collectives, sends and receives. Each tries the eager fast path first.
 * Otherwise it makes a struct call, and adds that to the open group or starts it: as a blocking
 * call, as a request, or on a stream. The caller's thread holds the communicator's lock meanwhile.
 */
#include "libclient/api/operations.h"

#include "libclient/api/admission.h"
#include "libclient/api/group.h"
#include "libclient/comm/failure.h"
#include "libclient/p2p/quiet.h"
#include "libclient/progress/phases.h"
#include "libclient/progress/progress.h"
#include "libclient/stream/enqueue.h"
#include "libclient/stream/start.h"

static coll_status refuse(struct coll_comm *comm, const struct arguments *arguments,
                          struct error *err)
{
    if (group_is_open())
        group_add(NULL, err);
    return operation_refuse(comm, arguments, err);
}

/* Only this thread could make the other half, so the call would wait for its whole time-out. */
static coll_status check_self_transfer(const struct call *call, struct error *err)
{
    const struct coll_comm *comm = call->comm;
    uint32_t number = call->op_queue->number;
    if (number == COLLECTIVE_OP_QUEUE || op_queue_peer(number) != comm->rank ||
        call->spec.mode != MODE_BLOCKING)
        return COLL_OK;
    const struct op_queue *other = comm->op_queues.by_number[op_queue_opposite(number, comm->rank)];
    if (other && other->tickets > call->op_queue->tickets)
        return COLL_OK;
    return error_set(err, COLL_ERR_INVALID,
                     "peer is this rank, so the call needs a group or a request");
}

static void await_room(struct op_queue *op_queue, struct coll_comm *comm)
{
    while (!list_empty(&op_queue->calls) &&
           op_queue->tickets - atomic_load(&op_queue->head->retired) >= MAX_QUEUED_REQUESTS) {
        comm_drive(comm, &list_first(&op_queue->calls, struct call, in_queue)->done);
    }
}

static void call_spin(struct call *call)
{
    struct backoff backoff = {0};
    while (!call->done && (comm_progress(call->comm) || backoff_pause(&backoff)))
        if (!call->host.timing.started)
            call->host.timing.started = backoff.since;
}

static coll_status start_alone(struct call *call)
{
    struct coll_comm *comm = call->comm;
    call->started = true;
    if (call->spec.mode == MODE_STREAM) {
        struct error err;
        quiet_respect(&comm, 1);
        call = stream_start(call, NULL);
        comm_unlock(comm);
        coll_status status = stream_enqueue(&call, 1, &err) ? last_error_publish(&err) : COLL_OK;
        comm_lock(comm);
        return status;
    }
    if (call->spec.mode == MODE_REQUEST) {
        await_room(call->op_queue, comm);
        call_start(call);
        comm_progress(comm);
        if (call->spec.spins)
            call_spin(call);
        return COLL_OK;
    }
    call_start(call);
    comm_drive(comm, &call->done);
    return call_collect(call);
}

static coll_status attempt_resume(struct coll_comm *comm, const struct attempt *attempt)
{
    struct error err;
    struct call *call = attempt_to_call(comm, attempt, &err);
    return call ? start_alone(call) : err.status;
}

static bool operation_outlasts_failure(struct coll_comm *comm, const struct arguments *arguments)
{
    return arguments->receives &&
           !(arguments->options && arguments->options->flags & COLL_ON_STREAM) &&
           eager_outlasts_failure(comm, (uint32_t)arguments->root);
}

static coll_status operate_locked(struct coll_comm *comm, const struct arguments *arguments)
{
    struct error err;
    if (shm_halted(&comm->shm) && !operation_outlasts_failure(comm, arguments)) {
        comm_verdict(comm, &err);
        if (group_is_open())
            group_add(NULL, &err);
        return last_error_publish(&err);
    }
    bool grouped = group_is_open();
    struct call *call = call_new(comm);
    if (!call)
        return refuse(comm, arguments, &(struct error){COLL_ERR_NO_MEMORY, "out of memory"});
    coll_request **request = NULL;
    if (arguments_read(arguments, call, grouped ? group_known_memory() : NULL, &request, &err) ||
        (call->spec.mode == MODE_STREAM && stream_check(call, group_last_call(), &err)) ||
        (grouped ? group_add(call, &err) : check_self_transfer(call, &err))) {
        call_free(call);
        return refuse(comm, arguments, &err);
    }
    if (request)
        *request = CONTAINER_OF(call, struct coll_request, call);
    return grouped ? COLL_OK : start_alone(call);
}

static coll_status operate(struct coll_comm *comm, const struct arguments *arguments)
{
    if (!comm || comm->client->inherited)
        return comm_check(comm, operation_name(arguments));
    enum deferral deferral = group_defer(comm, arguments);
    if (deferral == DEFERRAL_DONE)
        return COLL_OK;
    struct attempt attempt;
    bool attempted = deferral == DEFERRAL_NO_GROUP && attempt_prepare(&attempt, comm, arguments);
    if (attempted && attempts_run(comm, &attempt, 1))
        return COLL_OK;
    comm_lock(comm);
    coll_status status =
        attempted ? attempt_resume(comm, &attempt) : operate_locked(comm, arguments);
    comm_unlock(comm);
    return status;
}

#define OPERATE(name, ...)                                                                         \
    operate(comm, &(struct arguments){COLLECTIVE_##name, .options = call, __VA_ARGS__})

coll_status coll_barrier(coll_comm *comm, const coll_call *call)
{
    return OPERATE(BARRIER, .count = 0);
}

coll_status coll_allreduce(coll_comm *comm, const void *send, void *recv, size_t count,
                           coll_dtype dtype, coll_op op, const coll_call *call)
{
    return OPERATE(ALLREDUCE, .buffers = {send, recv}, .count = count, .dtype = dtype, .op = op);
}

coll_status coll_reduce(coll_comm *comm, const void *send, void *recv, size_t count,
                        coll_dtype dtype, coll_op op, int root, const coll_call *call)
{
    return OPERATE(REDUCE, .buffers = {send, recv}, .count = count, .dtype = dtype, .op = op,
                   .root = root);
}

coll_status coll_broadcast(coll_comm *comm, const void *send, void *recv, size_t count,
                           coll_dtype dtype, int root, const coll_call *call)
{
    return OPERATE(BROADCAST, .buffers = {send, recv}, .count = count, .dtype = dtype,
                   .root = root);
}

coll_status coll_reduce_scatter(coll_comm *comm, const void *send, void *recv,
                                size_t count_per_rank, coll_dtype dtype, coll_op op,
                                const coll_call *call)
{
    return OPERATE(REDUCE_SCATTER, .buffers = {send, recv}, .count = count_per_rank, .dtype = dtype,
                   .op = op);
}

coll_status coll_scatter(coll_comm *comm, const void *send, void *recv, size_t count_per_rank,
                         coll_dtype dtype, int root, const coll_call *call)
{
    return OPERATE(SCATTER, .buffers = {send, recv}, .count = count_per_rank, .dtype = dtype,
                   .root = root);
}

coll_status coll_allgather(coll_comm *comm, const void *send, void *recv, size_t count_per_rank,
                           coll_dtype dtype, const coll_call *call)
{
    return OPERATE(ALLGATHER, .buffers = {send, recv}, .count = count_per_rank, .dtype = dtype);
}

coll_status coll_gather(coll_comm *comm, const void *send, void *recv, size_t count_per_rank,
                        coll_dtype dtype, int root, const coll_call *call)
{
    return OPERATE(GATHER, .buffers = {send, recv}, .count = count_per_rank, .dtype = dtype,
                   .root = root);
}

coll_status coll_alltoall(coll_comm *comm, const void *send, void *recv, size_t count_per_rank,
                          coll_dtype dtype, const coll_call *call)
{
    return OPERATE(ALLTOALL, .buffers = {send, recv}, .count = count_per_rank, .dtype = dtype);
}

coll_status coll_allgatherv(coll_comm *comm, const void *send, void *recv, const size_t *counts,
                            const size_t *offsets, coll_dtype dtype, const coll_call *call)
{
    return OPERATE(ALLGATHERV, .buffers = {send, recv},
                   .blocks = &(struct block_counts){counts, offsets}, .dtype = dtype);
}

coll_status coll_reduce_scatterv(coll_comm *comm, const void *send, void *recv,
                                 const size_t *counts, const size_t *offsets, coll_dtype dtype,
                                 coll_op op, const coll_call *call)
{
    return OPERATE(REDUCE_SCATTERV, .buffers = {send, recv},
                   .blocks = &(struct block_counts){counts, offsets}, .dtype = dtype, .op = op);
}

coll_status coll_gatherv(coll_comm *comm, const void *send, size_t send_count, void *recv,
                         const size_t *recv_counts, const size_t *recv_offsets, coll_dtype dtype,
                         int root, const coll_call *call)
{
    return OPERATE(GATHERV, .buffers = {send, recv}, .count = send_count,
                   .blocks = &(struct block_counts){recv_counts, recv_offsets}, .dtype = dtype,
                   .root = root);
}

coll_status coll_scatterv(coll_comm *comm, const void *send, const size_t *send_counts,
                          const size_t *send_offsets, void *recv, size_t recv_count,
                          coll_dtype dtype, int root, const coll_call *call)
{
    return OPERATE(SCATTERV, .buffers = {send, recv}, .count = recv_count,
                   .blocks = &(struct block_counts){send_counts, send_offsets}, .dtype = dtype,
                   .root = root);
}

coll_status coll_alltoallv(coll_comm *comm, const void *send, const size_t *send_counts,
                           const size_t *send_offsets, void *recv, const size_t *recv_counts,
                           const size_t *recv_offsets, coll_dtype dtype, const coll_call *call)
{
    return OPERATE(
        ALLTOALLV, .buffers = {send, recv},
        .blocks = (struct block_counts[]){{send_counts, send_offsets}, {recv_counts, recv_offsets}},
        .dtype = dtype);
}

coll_status coll_send(coll_comm *comm, const void *buf, size_t count, coll_dtype dtype, int peer,
                      const coll_call *call)
{
    return OPERATE(TRANSFER, .buffers = {buf, NULL}, .count = count, .dtype = dtype, .root = peer);
}

coll_status coll_recv(coll_comm *comm, void *buf, size_t count, coll_dtype dtype, int peer,
                      const coll_call *call)
{
    return OPERATE(TRANSFER, .buffers = {NULL, buf}, .count = count, .dtype = dtype, .root = peer,
                   .receives = true);
}

coll_status transfer_measured(coll_comm *comm, void *buf, size_t capacity, const uint64_t *length,
                              uint32_t peer, bool receives, const coll_call *call)
{
    return OPERATE(TRANSFER, .buffers = {receives ? NULL : buf, receives ? buf : NULL},
                   .count = capacity, .dtype = COLL_UINT8, .root = (int)peer, .receives = receives,
                   .length = length);
}
