/*
 * The arithmetic of --tune. A switch point is the size at which colld changes its algorithm or
 * lane. An experiment lists the sizes to time on both sides of one point, and concludes from their
 * times where the point belongs. It makes no calls itself.
 */
#pragma once

#include "base/util.h"

#define MOST_TIMED_SIZES 32

/* One size, and its times when it counts as below the switch point, and as above it. */
struct timed_size {
    uint64_t bytes;      /* of a rank's larger buffer */
    uint64_t measure;    /* what the switch point is compared with */
    double small, large; /* microseconds */
};

struct experiment {
    const char *point, *collective;
    uint64_t usual, never; /* values of the point */
    size_t count;
    struct timed_size sizes[MOST_TIMED_SIZES];
};

struct job_shape {
    uint32_t ranks, nodes;
    bool on_gpus;
    size_t element; /* bytes */
};

/* Returns false past the last. An experiment that does not concern the job has no sizes. */
bool experiment_design(struct experiment *experiment, size_t index, const struct job_shape *job);

/* The best value, or 0 for the usual one. Times are noisy, so a change must gain a tenth. */
uint64_t experiment_conclude(const struct experiment *experiment);
