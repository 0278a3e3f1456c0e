/*
 * Turns the records of a member's kernel log into spans for a trace. Their times are by the GPU's
 * clock. No record can be read before it was written, so the least of all differences between the
 * host's clock and a record's time estimates the offset. The trace owns the reader, and uses it on
 * the control loop.
 */
#pragma once

#include "proto/stats.h"

struct kernel_spans {
    uint64_t first;                 /* the oldest record that is not yet taken */
    uint64_t taken[KERNEL_RECORDS]; /* the number that each entry had when it was last taken */
    uint64_t offset;                /* to add to the spans' times, once all are taken */
    bool has_offset;
};

/* Leaves out the calls that have started by now. */
void kernel_spans_init(struct kernel_spans *spans, const struct shm *shm, uint32_t member);

/* Takes the calls that have ended, and returns how many. Adds overwritten ones to *missed. */
size_t kernel_spans_take(struct kernel_spans *spans, const struct shm *shm, uint32_t member,
                         struct span taken[KERNEL_RECORDS], uint64_t *missed);
