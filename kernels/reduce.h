/*
 * The one computation in colld: n inputs combined element by element into m outputs. kernels/cpu
 * runs such a job on the CPU, and kernels/launch prepares it for a GPU. Both compile the same
 * source, in kernels/arithmetic, so they give the same bits.
 */
#pragma once

#include "base/dtype.h"

/* The most inputs, and the most outputs, of a job on the CPU and of one in a GPU kernel. */
#define REDUCE_MAX_OPERANDS 256
#define KERNEL_MAX_OPERANDS 32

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
    bool saturate;     /* float16 only: a finite result rounds to 65504 at most, not to infinity */
    bool streaming;    /* a hint: nobody reads the outputs soon, so bypass the cache */
    bool prefetching;  /* a hint: ask for the outputs' lines well before writing them */
    bool interleaving; /* a hint, only for a copy of bytes: work at several places in turn */
};
