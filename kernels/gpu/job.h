/* What the host and the GPU kernels agree on: the list of kernels and their one parameter. */
#pragma once

#include "kernels/arithmetic/recipe.h"

#define GPU_MAX_OPERANDS 32
#define GPU_BLOCK_THREADS 256
#define GPU_PACK_BYTES 16

/*
 * X(name, function, format), where the function is in reduce.h, flag.h or poison.h. The
 * build reads the names from here, and checks that every module has them all.
 */
#define FOR_EACH_KERNEL(X)                                                                         \
    X(colld_fold_int8, packs_fold, FORMAT_INT8)                                                    \
    X(colld_fold_int16, packs_fold, FORMAT_INT16)                                                  \
    X(colld_fold_int32, packs_fold, FORMAT_INT32)                                                  \
    X(colld_fold_int64, packs_fold, FORMAT_INT64)                                                  \
    X(colld_fold_float64, packs_fold, FORMAT_FLOAT64)                                              \
    X(colld_fold_float32, packs_fold, FORMAT_FLOAT32)                                              \
    X(colld_fold_float16, packs_fold, FORMAT_FLOAT16)                                              \
    X(colld_fold_bfloat16, packs_fold, FORMAT_BFLOAT16)                                            \
    X(colld_fold_e4m3, packs_fold, FORMAT_E4M3)                                                    \
    X(colld_fold_e5m2, packs_fold, FORMAT_E5M2)                                                    \
    X(colld_sum2_float32, packs_sum2, FORMAT_FLOAT32)                                              \
    X(colld_sum2_float16, packs_sum2, FORMAT_FLOAT16)                                              \
    X(colld_sum2_bfloat16, packs_sum2, FORMAT_BFLOAT16)                                            \
    X(colld_sum8_float32, packs_sum8, FORMAT_FLOAT32)                                              \
    X(colld_sum8_float16, packs_sum8, FORMAT_FLOAT16)                                              \
    X(colld_sum8_bfloat16, packs_sum8, FORMAT_BFLOAT16)                                            \
    X(colld_copy, packs_copy, FORMAT_INT8)                                                         \
    X(colld_flag_write32, flag_write32, FORMAT_INT32)                                              \
    X(colld_flag_wait64, flag_wait64, FORMAT_INT64)                                                \
    X(colld_poison, outputs_poison, FORMAT_INT32)

/*
 * A thread works on one pack at a time. Pack p of n elements starts at element p * n - skew, and
 * is cut to the job's range; the skew aligns the packs in the first output.
 */
struct gpu_job {
    struct recipe recipe;
    u32 skew;
    u64 count;
    u64 grid_threads; /* passed, because AMD GPUs would read it from slow host memory */
    const void *inputs[GPU_MAX_OPERANDS];
    void *outputs[GPU_MAX_OPERANDS];
    u64 factors[GPU_MAX_OPERANDS];
};

/* The host's compiler and each GPU's see these, so all lay the parameter out alike. */
#define GPU_JOB_AT(member, offset)                                                                 \
    _Static_assert(__builtin_offsetof(struct gpu_job, member) == (offset), #member)
GPU_JOB_AT(recipe.operation, 12);
GPU_JOB_AT(recipe.streaming, 18);
GPU_JOB_AT(skew, 20);
GPU_JOB_AT(count, 24);
GPU_JOB_AT(inputs, 40);
GPU_JOB_AT(outputs, 296);
GPU_JOB_AT(factors, 552);
_Static_assert(sizeof(struct gpu_job) == 808, "the parameter's size");
