/* The one computation in colld: n inputs combined element by element into m outputs. */
#pragma once

#include <collclient.h>
#include <stdbool.h>

#define DTYPE_COUNT 14
#define OP_COUNT 9
#define REDUCE_MAX_OPERANDS 256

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

/*
 * Inputs combine from left to right. Pointers need no alignment, not even the element's. An output
 * may be the very same range as an input of the same width; operands overlap in no other way.
 */
struct reduce_job {
    const void *const *inputs;
    void *const *outputs;
    uint32_t input_count, output_count; /* each 1 to REDUCE_MAX_OPERANDS */
    size_t count;                       /* elements */
    coll_dtype dtype;
    coll_op op; /* never COLL_AVG or COLL_PREMUL_SUM: those are COLL_SUM with the next two */
    /* COLL_SUM only, or NULL: what to multiply each input by, as an element in the low bytes. */
    const uint64_t *factors;
    uint32_t divisor;               /* COLL_SUM only, or 0: divides the sum before it is rounded */
    bool wide_inputs, wide_outputs; /* narrow types only: these operands hold float32 */
    bool saturate;  /* float16 only: a finite result rounds to 65504 at most, not to infinity */
    bool streaming; /* a hint: nobody reads the outputs soon, so bypass the cache */
    bool claiming;  /* a hint: ask for the outputs' lines well before writing them */
};

/* Runs the job in the calling thread, whatever its floating-point mode, which is preserved. */
void reduce_on_cpu(const struct reduce_job *job);

/* Copies input to each output, with the same meaning of streaming. */
void copy_on_cpu(void *const *outputs, uint32_t output_count, const void *input, size_t bytes,
                 bool streaming);

/* The instruction set that was chosen at run time: "avx512", "avx2", "neon" or "portable". */
const char *reduce_cpu_name(void);
