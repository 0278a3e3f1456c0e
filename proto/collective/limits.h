/* The limits on a collective's size. proto/limits.h has the others, and includes these. */
#pragma once

#include <stdint.h>

#define MAX_RANKS 16384
#define MAX_LOCAL_RANKS 256
#define MAX_BUFFER_BYTES ((uint64_t)1 << 42)
