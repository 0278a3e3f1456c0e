/*
 * How fast the GPU copies its own memory. When all ranks share one GPU, this bounds an allreduce,
 * so the report compares the two.
 */
#pragma once

#include "cli/bench/rank.h"

struct peak_bandwidth {
    double copy_rate; /* GB/s read plus written; 0 except on rank 0 with a GPU */
    bool one_gpu;     /* there are several ranks, and all use the same GPU */
};

/* All ranks call this. Rank 0 measures while the others wait. */
bool peak_bandwidth_measure(struct peak_bandwidth *peak, const struct rank *rank);
