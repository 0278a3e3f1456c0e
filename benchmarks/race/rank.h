/*
 * One rank of the race, with its GPU, its buffers and its communicator. The main thread uses it,
 * and all that it holds lasts until the process ends. Its functions end the process on a failure.
 */
#pragma once

#include "benchmarks/race/library.h"
#include "benchmarks/race/meeting.h"
#include "benchmarks/race/spin.h"
#include "gpu/program.h"

#define MAX_SAMPLES 100

struct buffers {
    void *input, *output;
};

struct race_rank {
    int index, count, device;
    bool has_own_gpu; /* or else all ranks share the first */
    size_t capacity;  /* of each buffer, in bytes */
    const char *cublas_path;
    struct meeting meeting;

    const struct gpu_driver *gpu;
    struct gpu_info gpu_info;
    struct gpu_program *program; /* colld's plain kernels, which compare buffers */
    void *spin;
    void *stream, *second_stream;
    struct spin_stamps *stamps; /* MAX_SAMPLES + 2 of them, on the GPU */
    struct buffers plain, registered;
    void *expected;
    ncclComm_t comm;
};

void race_rank_require(const struct race_rank *rank, int error, const char *action);

#define GPU_CALL(rank, name, ...) race_rank_require(rank, (rank)->gpu->name(__VA_ARGS__), #name)

/* Needs the members above `gpu`. */
void race_rank_open_gpu(struct race_rank *rank);

/* All ranks call it together. */
ncclComm_t race_rank_join(struct race_rank *rank);

/* Enqueues the spinning kernel, which writes rank->stamps[stamp]. */
void race_rank_spin(const struct race_rank *rank, uint64_t nanoseconds, size_t stamp);

/* Waits for the stream, and then reads GPU memory. */
void race_rank_read(const struct race_rank *rank, void *to, const void *from, size_t bytes);

size_t race_rank_free_memory(const struct race_rank *rank);
