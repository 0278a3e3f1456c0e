/* Streams of the library's own, for work that must run beside that on the caller's stream. */
#pragma once

#include "libclient/device.h"

#define SIDE_STREAMS 2

/* Zero it to start. It serves the GPU that it is first used on. */
struct sides {
    struct device *device;
    void *streams[SIDE_STREAMS];
    void *event;
};

/*
 * Replaces *stream with a side stream that follows it, unless they are on different GPUs. These two
 * return the driver's error.
 */
int sides_fork(struct sides *sides, struct device *device, unsigned index, void **stream);
int sides_join(struct sides *sides, void *side, void *stream);

void sides_clear(struct sides *sides);
