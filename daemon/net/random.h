/* Unguessable numbers from the kernel, for any thread. */
#pragma once

#include "base/util.h"

#include <sys/random.h>

/* Once this has succeeded in a process, it cannot fail there. At most 256 bytes. */
static inline bool random_fill(void *data, size_t bytes)
{
    return getrandom(data, bytes, 0) == (ssize_t)bytes;
}

/* A number of the given width, at most 8 bytes. */
static inline uint64_t random_number(size_t bytes)
{
    uint64_t value = 0;
    random_fill(&value, min_u64(bytes, sizeof(value)));
    return value;
}
