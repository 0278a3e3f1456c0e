/*
 * Seeded random inputs whose reductions are exact in any order, and the reference that checks
 * results. It shares no code with the kernels and needs nothing of the library but its enums, so
 * benchmarks of other libraries use it too.
 */
#pragma once

#include "base/util.h"
#include <collclient.h>

/* Every span repeats after so many elements. */
#define PATTERN_PERIOD 8191

/* In place of a rank: the reduction of all ranks' inputs. */
#define PATTERN_REDUCED (-1)

struct pattern {
    coll_dtype dtype;
    coll_op op;
    int ranks;
    uint64_t seed;
    /* Sums of narrow floats are exact only in float32, so rounding before the end shows. */
    bool rounds_once;
};

/* Elements [first, first + count) of a rank's input, or of the reduction. */
struct pattern_span {
    int rank;
    size_t first, count;
};

/* Returns NULL, or why no exact inputs exist for this type, op and number of ranks. */
const char *pattern_refusal(const struct pattern *pattern);

void pattern_fill(const struct pattern *pattern, struct pattern_span span, void *buffer);

/* Writes what differs from the span in every bit, so that no unwritten element passes. */
void pattern_poison(const struct pattern *pattern, struct pattern_span span, void *buffer);

/* How many elements of buffer differ from the span. */
uint64_t pattern_count_wrong(const struct pattern *pattern, struct pattern_span span,
                             const void *buffer);

/* Writes the rank's factor for COLL_PREMUL_SUM: one element. */
void pattern_factor(const struct pattern *pattern, int rank, void *factor);
