/*
 * A rank's memory of any kind that --memory names, with a view through which the CPU fills and
 * checks it. Its owner releases it before the rank.
 */
#pragma once

#include "cli/bench/rank.h"

struct bench_buffer {
    const struct rank *rank;
    enum memory_kind kind;
    char *data; /* on a page boundary */
    char *view; /* where the CPU reads and writes it: data itself, or a copy */
};

bool bench_buffer_alloc(struct bench_buffer *buffer, const struct rank *rank, enum memory_kind kind,
                        size_t bytes);
void bench_buffer_release(struct bench_buffer *buffer);

/* These copy the first bytes from the view to the data, and from the data to the view. */
bool bench_buffer_publish(const struct bench_buffer *buffer, size_t bytes);
bool bench_buffer_fetch(const struct bench_buffer *buffer, size_t bytes);
