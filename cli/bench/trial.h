/* A collective on one rank's buffers, as something to measure. */
#pragma once

#include "cli/bench/rank.h"

/* Where a call's input or output lies, in bytes. */
struct region {
    const struct buffer *buffer;
    size_t offset, bytes;
};

struct trial {
    const struct bench_options *options;
    const struct rank *rank;
    struct operation operation;
    struct pattern pattern;
    coll_call call;
    uint64_t factor; /* holds one element */

    struct buffer input, output; /* large enough for every size; in place, input is unused */
    struct buffer original;      /* what --fresh copies from */
    struct buffer scratch;       /* what --kernel-between fills */
    struct region send, recv;
    size_t output_end; /* of what this size uses */
    void *graph;
};

/* The trial can be released even if this fails. */
bool trial_prepare(struct trial *trial, const struct bench_options *options,
                   const struct rank *rank);
void trial_release(struct trial *trial);

/* Measures the size that trial->operation was last given. */
bool trial_measure(struct trial *trial, struct measurement *measurement);
