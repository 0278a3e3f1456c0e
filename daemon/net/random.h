/* Unguessable numbers from the kernel, fetched in batches. Each struct serves one thread. */
#pragma once

#include "base/util.h"

/* Zero it to start. */
struct random {
    uint64_t values[32]; /* getrandom() neither fails nor is cut short up to this size */
    size_t left;
};

/* Once this has succeeded in a process, it cannot fail there. */
bool random_refill(struct random *random);

/* A number of the given width, at most 8 bytes. */
uint64_t random_take(struct random *random, size_t bytes);
