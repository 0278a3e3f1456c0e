/*
 * Chooses how to fill memory that another core reads. Between cores that share a cache, ordinary
 * stores are fastest. Between others they must win each line back from the reader, which can be
 * ten times slower than streaming past the caches. Threads move, and a VM hides where they are, so
 * the writer times both ways as it goes.
 */
#pragma once

#include "base/util.h"

/* Zero it to begin. */
struct filler {
    uint64_t costs[2]; /* picoseconds a byte, by whether it streams; 0 until known */
    uint32_t fills;
};

void filler_copy(struct filler *filler, void *to, const void *from, size_t bytes);

/* The rest is how it decides. */
bool filler_streams(const struct filler *filler);

/* Records a fill that went the way that filler_streams() said. */
void filler_learn(struct filler *filler, uint64_t bytes, uint64_t nanoseconds);
