#include "benchmarks/race/calls.h"

#include "benchmarks/race/require.h"

#include <string.h>

#define ALIGNMENT 256 /* as allocators give */

static void allreduce(const struct race_call *call, const float *input, float *output)
{
    NCCL_CALL(AllReduce, input, output, call->operation.count, ncclFloat32, ncclSum, call->comm,
              call->rank->stream);
}

static void allgather(const struct race_call *call, const float *input, float *output)
{
    NCCL_CALL(AllGather, input, output, call->operation.count, ncclFloat32, call->comm,
              call->rank->stream);
}

static void reduce_scatter(const struct race_call *call, const float *input, float *output)
{
    NCCL_CALL(ReduceScatter, input, output, call->operation.count, ncclFloat32, ncclSum, call->comm,
              call->rank->stream);
}

static void broadcast(const struct race_call *call, const float *input, float *output)
{
    NCCL_CALL(Broadcast, input, output, call->operation.count, ncclFloat32, call->operation.root,
              call->comm, call->rank->stream);
}

static void exchange(const struct race_call *call, const float *input, int to, float *output,
                     int from)
{
    size_t count = call->operation.count;
    NCCL_CALL(Send, input, count, ncclFloat32, to, call->comm, call->rank->stream);
    NCCL_CALL(Recv, output, count, ncclFloat32, from, call->comm, call->rank->stream);
}

/* As PyTorch and most programs write it. */
static void alltoall(const struct race_call *call, const float *input, float *output)
{
    size_t count = call->operation.count;
    NCCL_CALL(GroupStart);
    for (int peer = 0; peer < call->rank->count; peer++)
        exchange(call, input + peer * count, peer, output + peer * count, peer);
    NCCL_CALL(GroupEnd);
}

static void sendrecv(const struct race_call *call, const float *input, float *output)
{
    int rank = call->rank->index, ranks = call->rank->count;
    NCCL_CALL(GroupStart);
    exchange(call, input, (rank + 1) % ranks, output, (rank + ranks - 1) % ranks);
    NCCL_CALL(GroupEnd);
}

static const struct {
    const char *name;
    void (*enqueue)(const struct race_call *call, const float *input, float *output);
} collectives[] = {
    {"allreduce", allreduce}, {"allgather", allgather}, {"reduce-scatter", reduce_scatter},
    {"broadcast", broadcast}, {"alltoall", alltoall},   {"sendrecv", sendrecv},
};

void race_call_prepare(struct race_call *call, const struct race_rank *rank, const char *collective,
                       size_t bytes, size_t members)
{
    *call = (struct race_call){
        .rank = rank,
        .operation = {.rank = rank->index, .ranks = rank->count, .dtype = COLL_FLOAT32},
        .members = members,
        .buffers = rank->plain,
        .comm = rank->comm,
    };
    struct bench_operation *operation = &call->operation;
    for (size_t i = 0; i < ARRAY_SIZE(collectives); i++)
        if (strcmp(collectives[i].name, collective) == 0)
            call->enqueue = collectives[i].enqueue;
    REQUIRE(call->enqueue, "there is no collective \"%s\"", collective);
    for (size_t i = 0; i < bench_collective_count; i++)
        if (strcmp(bench_collectives[i].name, collective) == 0)
            operation->collective = &bench_collectives[i];
    REQUIRE(bench_operation_resize(operation, bytes), "cannot prepare the call");
    call->stride = round_up(operation->total * sizeof(float), ALIGNMENT);
    REQUIRE(call->stride <= rank->capacity / members, "%zu times %zu bytes do not fit in %zu",
            members, bytes, rank->capacity);
}

void race_call_release(struct race_call *call)
{
    bench_operation_release(&call->operation);
}

void race_call_enqueue(const struct race_call *call)
{
    const float *input = call->buffers.input;
    float *output = call->buffers.output;
    size_t step = call->stride / sizeof(float);
    if (call->members > 1)
        NCCL_CALL(GroupStart);
    for (size_t member = 0; member < call->members; member++)
        call->enqueue(call, input + member * step, output + member * step);
    if (call->members > 1)
        NCCL_CALL(GroupEnd);
}
