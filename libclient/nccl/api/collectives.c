/*
 * The entry points of NCCL's collectives, sends and receives. Each translates its type and op, and
 * hands the operation to the calling thread's group, which starts it at once if none is open.
 */
#include "libclient/nccl/api/group.h"

/* NCCL moves bytes, so ranks may name different types. A count that overflows stays too large. */
static void operation_count_bytes(struct nccl_operation *operation)
{
    if (__builtin_mul_overflow(operation->count, coll_dtype_size(operation->dtype),
                               &operation->count))
        operation->count = SIZE_MAX;
    operation->dtype = COLL_UINT8;
}

/* NCCL drops such a collective, so the other ranks need not make it. */
static bool operation_is_empty(const struct nccl_operation *operation)
{
    return !operation->count && operation->kind < KIND_SEND && operation->kind != KIND_ALLTOALLV &&
           (unsigned)operation->root < (unsigned)coll_comm_size(operation->comm->joined);
}

static ncclResult_t operation_translate(struct nccl_operation *operation, ncclDataType_t type,
                                        ncclRedOp_t op, const char *function)
{
    static const coll_op ops[ncclNumOps] = {[ncclSum] = COLL_SUM,
                                            [ncclProd] = COLL_PROD,
                                            [ncclMax] = COLL_MAX,
                                            [ncclMin] = COLL_MIN,
                                            [ncclAvg] = COLL_AVG};
    ncclResult_t result = type_translate(type, &operation->dtype, function);
    if (!result && operation->kind > KIND_REDUCE_SCATTER && operation->kind != KIND_ALLTOALLV)
        operation_count_bytes(operation);
    if (result || operation->kind > KIND_REDUCE_SCATTER)
        return result;
    if (operation->comm->fp8_is_fnuz && (type == ncclFloat8e4m3 || type == ncclFloat8e5m2))
        return result_set(ncclInvalidArgument,
                          "%s: on this GPU RCCL's fp8 types are the FNUZ formats, which colld "
                          "cannot reduce; convert the data to float16 or bfloat16",
                          function);
    if ((unsigned)op < ncclNumOps) {
        operation->op = ops[op];
        return ncclSuccess;
    }
    operation->op = COLL_PREMUL_SUM;
    return factor_read(operation->comm, op, operation->dtype, &operation->factor, function);
}

static ncclResult_t operation_add(struct nccl_operation *operation, ncclDataType_t type,
                                  ncclRedOp_t op, const char *function)
{
    ncclResult_t result = communicator_check_ready(operation->comm, function);
    if (result || (result = communicator_check_active(operation->comm, function)))
        return result;
    ncclResult_t refusal = operation_translate(operation, type, op, function);
    if (!refusal && operation_is_empty(operation))
        return ncclSuccess;
    operation->refused = refusal;
    result = group_add_operation(operation);
    return refusal ? refusal : result;
}

static ncclResult_t operation_submit(struct nccl_operation *operation, ncclDataType_t type,
                                     ncclRedOp_t op, const char *function)
{
    CLEANUP(communicator_drop) ncclComm_t comm = communicator_get(operation->comm, function);
    if (!comm)
        return ncclInvalidArgument;
    comm->calls++;
    ncclResult_t result = operation_add(operation, type, op, function);
    comm->calls--;
    return result;
}

#define SUBMIT(which, op, ...)                                                                     \
    group_note(operation_submit(                                                                   \
        &(struct nccl_operation){                                                                  \
            .kind = KIND_##which, .comm = comm, .stream = stream, __VA_ARGS__},                    \
        type, op, __func__))
#define BUFFERS .send = send, .recv = recv, .count = count

ncclResult_t ncclAllReduce(const void *send, void *recv, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream)
{
    return SUBMIT(ALLREDUCE, op, BUFFERS);
}
WITH_PROFILING_NAME(ncclAllReduce);

ncclResult_t ncclReduce(const void *send, void *recv, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream)
{
    return SUBMIT(REDUCE, op, BUFFERS, .root = root);
}
WITH_PROFILING_NAME(ncclReduce);

ncclResult_t ncclReduceScatter(const void *send, void *recv, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream)
{
    return SUBMIT(REDUCE_SCATTER, op, BUFFERS);
}
WITH_PROFILING_NAME(ncclReduceScatter);

ncclResult_t ncclBroadcast(const void *send, void *recv, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream)
{
    return SUBMIT(BROADCAST, ncclSum, BUFFERS, .root = root);
}
WITH_PROFILING_NAME(ncclBroadcast);

ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream)
{
    return SUBMIT(BROADCAST, ncclSum, .send = buffer, .recv = buffer, .count = count, .root = root);
}
WITH_PROFILING_NAME(ncclBcast);

ncclResult_t ncclAllGather(const void *send, void *recv, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream)
{
    return SUBMIT(ALLGATHER, ncclSum, BUFFERS);
}
WITH_PROFILING_NAME(ncclAllGather);

ncclResult_t ncclAlltoAll(const void *send, void *recv, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream)
{
    return SUBMIT(ALLTOALL, ncclSum, BUFFERS);
}
WITH_PROFILING_NAME(ncclAlltoAll);
extern __typeof__(ncclAlltoAll) ncclAllToAll __attribute__((alias("ncclAlltoAll")));
WITH_PROFILING_NAME(ncclAllToAll);

ncclResult_t ncclAlltoAllv(const void *send, const size_t *send_counts, const size_t *send_offsets,
                           void *recv, const size_t *recv_counts, const size_t *recv_offsets,
                           ncclDataType_t type, ncclComm_t comm, cudaStream_t stream)
{
    return SUBMIT(ALLTOALLV, ncclSum, .send = send, .recv = recv,
                  .arrays = {send_counts, send_offsets, recv_counts, recv_offsets});
}
WITH_PROFILING_NAME(ncclAlltoAllv);
extern __typeof__(ncclAlltoAllv) ncclAllToAllv __attribute__((alias("ncclAlltoAllv")));
WITH_PROFILING_NAME(ncclAllToAllv);

ncclResult_t ncclGather(const void *send, void *recv, size_t count, ncclDataType_t type, int root,
                        ncclComm_t comm, cudaStream_t stream)
{
    return SUBMIT(GATHER, ncclSum, BUFFERS, .root = root);
}
WITH_PROFILING_NAME(ncclGather);

ncclResult_t ncclScatter(const void *send, void *recv, size_t count, ncclDataType_t type, int root,
                         ncclComm_t comm, cudaStream_t stream)
{
    return SUBMIT(SCATTER, ncclSum, BUFFERS, .root = root);
}
WITH_PROFILING_NAME(ncclScatter);

ncclResult_t ncclSend(const void *send, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream)
{
    return SUBMIT(SEND, ncclSum, .send = send, .count = count, .root = peer);
}
WITH_PROFILING_NAME(ncclSend);

ncclResult_t ncclRecv(void *recv, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream)
{
    return SUBMIT(RECV, ncclSum, .recv = recv, .count = count, .root = peer);
}
WITH_PROFILING_NAME(ncclRecv);
