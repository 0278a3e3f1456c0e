#include "benchmarks/race/rank.h"

#include "benchmarks/race/require.h"

#include <dlfcn.h>

void race_rank_require(const struct race_rank *rank, int error, const char *action)
{
    REQUIRE(!error, "rank %d: %s: %s", rank->index, action, rank->gpu->error_name(error));
}

void race_rank_open_gpu(struct race_rank *rank)
{
    struct error err;
    int device = rank->device;
    rank->gpu = gpu_driver_load(GPU_CUDA, &err);
    REQUIRE(rank->gpu, "%s", err.text);
    GPU_CALL(rank, device_describe, device, &rank->gpu_info);
    GPU_CALL(rank, enter, device, &(struct gpu_scope){0});
    /* Made one after the other, so that they get different hardware queues. */
    GPU_CALL(rank, stream_create, &rank->stream);
    GPU_CALL(rank, stream_create, &rank->second_stream);

    void *module;
    REQUIRE(!gpu_program_load(rank->gpu, device, &rank->program, &err), "%s", err.text);
    GPU_CALL(rank, module_load, spin_ptx, &module);
    GPU_CALL(rank, module_function, module, SPIN_NAME, &rank->spin);

    GPU_CALL(rank, memory_alloc, (MAX_SAMPLES + 2) * sizeof *rank->stamps, (void **)&rank->stamps);
    GPU_CALL(rank, memory_alloc, rank->capacity, &rank->plain.input);
    GPU_CALL(rank, memory_alloc, rank->capacity, &rank->plain.output);
    GPU_CALL(rank, memory_alloc, rank->capacity, &rank->expected);
}

ncclComm_t race_rank_join(struct race_rank *rank)
{
    ncclUniqueId id;
    ncclComm_t comm;
    if (rank->index == 0)
        NCCL_CALL(GetUniqueId, &id);
    meeting_broadcast(&rank->meeting, &id, sizeof id);
    NCCL_CALL(CommInitRank, &comm, rank->count, id, rank->index);
    return comm;
}

void race_rank_spin(const struct race_rank *rank, uint64_t nanoseconds, size_t stamp)
{
    struct spin_argument argument = {nanoseconds, &rank->stamps[stamp]};
    GPU_CALL(rank, launch, rank->spin, 1, 1, &argument, sizeof argument, rank->stream);
}

void race_rank_read(const struct race_rank *rank, void *to, const void *from, size_t bytes)
{
    /* A copy to pageable memory may hold a lock of the driver's while it waits for the stream. */
    GPU_CALL(rank, stream_synchronize, rank->stream);
    GPU_CALL(rank, stream_copy, rank->stream, to, from, bytes);
    GPU_CALL(rank, stream_synchronize, rank->stream);
}

size_t race_rank_free_memory(const struct race_rank *rank)
{
    size_t left;
    GPU_CALL(rank, memory_available, &left);
    return left;
}
