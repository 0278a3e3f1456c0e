/* How fast the GPU moves memory at best, to hold a collective's rate against. */
#pragma once

#include "cli/bench/rank.h"

struct peak_bandwidth {
    double copy_rate; /* GB/s read plus written; 0 but on rank 0, and there without a GPU */
    bool one_gpu;     /* there are several ranks, and all use the same GPU */
};

/* All ranks call this. Rank 0 measures while the others wait. */
bool peak_bandwidth_measure(struct peak_bandwidth *peak, const struct rank *rank);
