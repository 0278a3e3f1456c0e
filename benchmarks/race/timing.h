/* The ways to time a call. All ranks run the same one together, on the main thread. */
#pragma once

#include "benchmarks/race/calls.h"

struct timing {
    struct race_rank *rank;
    struct race_call call;
    size_t calls, samples; /* in a sample; besides one that warms up */
    uint64_t pause;        /* nanoseconds */
    bool sleeps;           /* while it waits for a sample's end */

    /* This rank's results. */
    double microseconds, extra;
    bool wrong;
    char refusal[MEETING_MAX_BYTES]; /* why nothing was timed; the ranks can go on */
};

/* By the host's clock, with a small kernel before each call. */
void timing_stream(struct timing *timing);
void timing_asleep(struct timing *timing); /* on a stream; leaves the cores to the network */
void timing_graph(struct timing *timing);
void timing_registered(struct timing *timing); /* from a graph */

/* By the GPU's clock: the gap that one call makes between two kernels that last `pause` each. */
void timing_gap(struct timing *timing);

/* Rank 0 copies the call's input to its output. */
void timing_copy(struct timing *timing);

/* A new communicator and its first call. The extra is its GPU memory for each rank, in MiB. */
void timing_communicator(struct timing *timing);

/* Calls beside matrix products. The extra is a product's time over its time alone. */
void timing_product(struct timing *timing);
