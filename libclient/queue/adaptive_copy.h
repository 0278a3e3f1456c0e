/*
 * Copies to memory that another core will read, with ordinary or with non-temporal (streaming)
 * stores. Between cores that share a cache, ordinary stores are fastest. Between others they must
 * win each line back from the reader, which can be ten times slower than streaming past the caches.
 * Threads move, and a VM hides where they are, so the writer times both kinds as it goes. Each op
 * queue has its own measurements.
 */
#pragma once

#include "base/util.h"

/* Zero it to begin. */
struct adaptive_copy {
    uint64_t costs[2]; /* picoseconds a byte, by whether it streams; 0 until known */
    uint32_t copies;
};

void adaptive_copy_run(struct adaptive_copy *copier, void *to, const void *from, size_t bytes);

/* The rest is how it decides. */
bool adaptive_copy_streams(const struct adaptive_copy *copier);

/* Records a copy that was made as adaptive_copy_streams() said. */
void adaptive_copy_learn(struct adaptive_copy *copier, uint64_t bytes, uint64_t nanoseconds);
