/* The six collectives as applications write them with NCCL's API: float32 sums, out of place. */
#pragma once

#include "benchmarks/race/rank.h"
#include "cli/bench/method/collective.h"

/* A call, or a group of like calls whose buffers lie `stride` bytes apart. */
struct race_call {
    const struct race_rank *rank;
    struct bench_operation operation; /* only for its counts and spans */
    void (*enqueue)(const struct race_call *call, const float *input, float *output);
    size_t members, stride;
    struct buffers buffers;
    ncclComm_t comm;
};

/* Uses the rank's plain buffers and its communicator. `bytes` are those of the larger buffer. */
void race_call_prepare(struct race_call *call, const struct race_rank *rank, const char *collective,
                       size_t bytes, size_t members);
void race_call_release(struct race_call *call);

void race_call_enqueue(const struct race_call *call);
