#include "libclient/nccl/api/operation.h"

#include <collclient_private.h>

static coll_status operation_call(const struct nccl_operation *o, const coll_call *call)
{
    coll_comm *comm = o->comm->joined;
    switch (o->kind) {
    case KIND_ALLREDUCE:
        return coll_allreduce(comm, o->send, o->recv, o->count, o->dtype, o->op, call);
    case KIND_REDUCE:
        return coll_reduce(comm, o->send, o->recv, o->count, o->dtype, o->op, o->root, call);
    case KIND_REDUCE_SCATTER:
        return coll_reduce_scatter(comm, o->send, o->recv, o->count, o->dtype, o->op, call);
    case KIND_BROADCAST:
        return coll_broadcast(comm, o->send, o->recv, o->count, o->dtype, o->root, call);
    case KIND_ALLGATHER:
        return coll_allgather(comm, o->send, o->recv, o->count, o->dtype, call);
    case KIND_ALLTOALL:
        return coll_alltoall(comm, o->send, o->recv, o->count, o->dtype, call);
    case KIND_ALLTOALLV:
        return coll_alltoallv(comm, o->send, o->arrays[SEND_COUNTS], o->arrays[SEND_OFFSETS],
                              o->recv, o->arrays[RECV_COUNTS], o->arrays[RECV_OFFSETS], o->dtype,
                              call);
    case KIND_GATHER:
        return coll_gather(comm, o->send, o->recv, o->count, o->dtype, o->root, call);
    case KIND_SCATTER:
        return coll_scatter(comm, o->send, o->recv, o->count, o->dtype, o->root, call);
    case KIND_SEND:
        return coll_send(comm, o->send, o->count, o->dtype, o->root, call);
    default:
        return coll_recv(comm, o->recv, o->count, o->dtype, o->root, call);
    }
}

ncclResult_t operation_start(const struct nccl_operation *operation)
{
    /* libcollclient must refuse it too, or the peers' call would pair with this rank's next. */
    coll_call call = {.size = sizeof call,
                      .flags = COLL_ON_STREAM | (operation->kind == KIND_SEND ? CALL_MAY_SWAP : 0),
                      .reserved = operation->refused,
                      .stream = operation->stream,
                      .factor = scalar_address(&operation->factor)};
    coll_status status = operation_call(operation, &call);
    return operation->refused ? ncclSuccess : result_from(status);
}
