/* Translates a reduce_job into the format and the recipe that kernels/arithmetic works with. */
#pragma once

#include "kernels/arithmetic/recipe.h"
#include "kernels/reduce.h"

_Static_assert(OPERATION_SUM == (int)COLL_SUM && OPERATION_PRODUCT == (int)COLL_PROD &&
                   OPERATION_MIN == (int)COLL_MIN && OPERATION_MAX == (int)COLL_MAX &&
                   OPERATION_AND == (int)COLL_BAND && OPERATION_OR == (int)COLL_BOR &&
                   OPERATION_XOR == (int)COLL_BXOR,
               "enum recipe_operation follows coll_op");

static inline enum format job_format(const struct reduce_job *job)
{
    static const u8 formats[DTYPE_COUNT] = {
        [COLL_INT8] = FORMAT_INT8,        [COLL_UINT8] = FORMAT_INT8,
        [COLL_INT16] = FORMAT_INT16,      [COLL_UINT16] = FORMAT_INT16,
        [COLL_INT32] = FORMAT_INT32,      [COLL_UINT32] = FORMAT_INT32,
        [COLL_INT64] = FORMAT_INT64,      [COLL_UINT64] = FORMAT_INT64,
        [COLL_FLOAT16] = FORMAT_FLOAT16,  [COLL_BFLOAT16] = FORMAT_BFLOAT16,
        [COLL_FLOAT32] = FORMAT_FLOAT32,  [COLL_FLOAT64] = FORMAT_FLOAT64,
        [COLL_FLOAT8_E4M3] = FORMAT_E4M3, [COLL_FLOAT8_E5M2] = FORMAT_E5M2,
    };
    return (enum format)formats[job->dtype];
}

INLINE struct recipe job_recipe(const struct reduce_job *job)
{
    return (struct recipe){
        .input_count = job->input_count,
        .output_count = job->output_count,
        .divisor = job->divisor,
        .operation = (u8)job->op,
        .is_signed = job->dtype == COLL_INT8 || job->dtype == COLL_INT16 ||
                     job->dtype == COLL_INT32 || job->dtype == COLL_INT64,
        .has_factors = job->factors != NULL,
        .wide_inputs = job->wide_inputs,
        .wide_outputs = job->wide_outputs,
        .saturate = job->saturate,
        .streaming = job->streaming,
        .prefetching = job->prefetching,
    };
}
