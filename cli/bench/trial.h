/* A collective on one rank's buffers, as something to measure. */
#pragma once

#include "cli/bench/rank.h"

/* Where a call's input or output lies, in bytes. */
struct buffer_range {
    const struct bench_buffer *buffer;
    size_t offset, bytes;
};

struct trial {
    const struct bench_options *options;
    const struct rank *rank;
    struct bench_operation operation;
    struct pattern pattern;
    coll_call call;
    uint64_t factor; /* holds one element */

    struct bench_buffer input, output; /* large enough for every size; in place, input is unused */
    struct bench_buffer original;      /* what --fresh copies from */
    struct bench_buffer scratch;       /* what --kernel-between fills */
    struct buffer_range send, recv;
    size_t output_end; /* of what this size uses */
    void *graph;
};

/* The trial can be released even if this fails. */
bool trial_prepare(struct trial *trial, const struct bench_options *options,
                   const struct rank *rank);
void trial_release(struct trial *trial);

/* Measures the size that trial->operation was last given. */
bool trial_measure(struct trial *trial, struct measurement *measurement);
