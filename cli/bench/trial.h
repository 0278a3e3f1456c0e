/*
 * A trial is one collective on this rank's buffers, as the workload that measure() times. It owns
 * the buffers, fills and checks them, and makes the calls in the way that the options ask for. One
 * trial serves all sizes.
 */
#pragma once

#include "cli/bench/buffer.h"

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
    size_t output_end; /* the end of the part of output that this size uses */
    void *graph;
};

/* The trial can be released even if this fails. */
bool trial_prepare(struct trial *trial, const struct bench_options *options,
                   const struct rank *rank);
void trial_release(struct trial *trial);

/* Measures the size that trial->operation was last given. */
bool trial_measure(struct trial *trial, struct measurement *measurement);
