/*
 * A collective, send or receive in libcollclient's terms, as a value that a group can keep until it
 * ends.
 */
#pragma once

#include "libclient/nccl/comm/factor.h"

enum operation_kind {
    KIND_ALLREDUCE,
    KIND_REDUCE,
    KIND_REDUCE_SCATTER, /* the last that has an op */
    KIND_BROADCAST,
    KIND_ALLGATHER,
    KIND_ALLTOALL,
    KIND_ALLTOALLV,
    KIND_GATHER,
    KIND_SCATTER,
    KIND_SEND,
    KIND_RECV,
};

enum { SEND_COUNTS, SEND_OFFSETS, RECV_COUNTS, RECV_OFFSETS, ARRAY_COUNT };

struct nccl_operation {
    enum operation_kind kind;
    const void *send;
    void *recv;
    size_t count;
    ncclComm_t comm;
    cudaStream_t stream;
    int root; /* or peer */
    const size_t *arrays[ARRAY_COUNT];

    coll_dtype dtype;
    coll_op op;
    struct scalar factor;
    bool refused; /* it only takes its place in the order of calls */
};

ncclResult_t operation_start(const struct nccl_operation *operation);

static inline bool operation_is_with_self(const struct nccl_operation *operation,
                                          enum operation_kind kind)
{
    return operation->kind == kind && !operation->refused &&
           operation->root == coll_comm_rank(operation->comm->joined);
}
