/*
 * The method by which one size is checked and timed. It knows no library, so that colld and its
 * peers are measured by the same code. All ranks call it together, with the same method.
 */
#pragma once

#include "base/util.h"
#include <collclient.h>

/* What is measured. A function that returns false has said why, and ends the measurement. */
struct workload {
    void *context;
    bool (*load)(void *context, uint64_t seed);    /* writes inputs, and poisons outputs */
    bool (*run)(void *context, uint64_t calls);    /* back to back, and waits for the last */
    bool (*check)(void *context, uint64_t *wrong); /* adds this rank's wrong elements */
    bool (*refresh)(void *context);                /* rewrites the inputs; only for .fresh */
    bool (*barrier)(void *context);
    bool (*combine)(void *context, double *values, size_t count, coll_op op); /* max or sum */
};

struct method {
    uint64_t seed;
    uint64_t duration;   /* to aim for, in nanoseconds */
    uint64_t iterations; /* at least this many timed calls; 0 to fill the duration */
    uint64_t warmup;     /* calls, besides those that find the batch size */
    bool fresh;          /* an untimed refresh and barrier precede each call */
    bool on_stream;      /* waiting costs much more than the clock, so batches are long */
    bool spoils_input;   /* a call overwrites it, so a separate call is checked */
};

#define METHOD_DEFAULTS ((struct method){.seed = 1, .duration = 200 * MILLISECOND, .warmup = 1})

/* A sample is a batch's time divided by its calls. Each statistic is the slowest rank's. */
struct measurement {
    double median, p99, mean; /* microseconds per call */
    uint64_t samples, batch;
    uint64_t wrong; /* elements, on all ranks, before and after the timed calls */
};

bool measure(const struct workload *workload, const struct method *method,
             struct measurement *measurement);

/* Sorts the samples, and sets the three statistics. */
void measurement_summarize(struct measurement *measurement, double *samples, size_t count);
