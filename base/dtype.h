/* What all layers need to know of the C API's element types and reduction operators. */
#pragma once

#include <collclient.h>
#include <stdbool.h>

#define DTYPE_COUNT 14
#define OP_COUNT 9

static inline size_t dtype_size(coll_dtype dtype)
{
    static const uint8_t sizes[DTYPE_COUNT] = {1, 1, 2, 2, 4, 4, 8, 8, 2, 2, 4, 8, 1, 1};
    return sizes[dtype];
}

static inline bool dtype_is_float(coll_dtype dtype)
{
    return dtype >= COLL_FLOAT16;
}

/* Floating-point types that accumulate in float32. */
static inline bool dtype_is_narrow(coll_dtype dtype)
{
    return dtype_is_float(dtype) && dtype_size(dtype) < sizeof(float);
}
