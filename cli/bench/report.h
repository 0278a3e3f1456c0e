/*
 * The results, as a table that gains a row after each size, or as one JSON object at the end. All
 * ranks call these functions, and only rank 0 prints.
 */
#pragma once

#include "cli/bench/peak_bandwidth.h"

struct report {
    const struct bench_options *options;
    const struct rank *rank;
    struct peak_bandwidth peak;
    struct json_t *results;
    uint64_t wrong;
};

bool report_begin(struct report *report);
bool report_add(struct report *report, const struct bench_operation *operation,
                const struct measurement *measurement);
bool report_add_experts(struct report *report, const char *call, size_t tokens,
                        const struct measurement *measurement);
bool report_end(struct report *report);
void report_release(struct report *report);
