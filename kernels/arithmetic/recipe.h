/*
 * What the arithmetic core is told about a job. The core, this folder, includes no system header
 * for GPUs, since their compilers get none.
 */
#pragma once

/* Formats are passed as constants, so inlining makes a specialized copy for each. */
#define INLINE static inline __attribute__((always_inline))

typedef __UINT8_TYPE__ u8;
typedef __UINT16_TYPE__ u16;
typedef __UINT32_TYPE__ u32;
typedef __UINT64_TYPE__ u64;

/* An element type. Signed and unsigned integers share one, as they share most of their code. */
#define FOR_EACH_FORMAT(X)                                                                         \
    X(int8, FORMAT_INT8)                                                                           \
    X(int16, FORMAT_INT16)                                                                         \
    X(int32, FORMAT_INT32)                                                                         \
    X(int64, FORMAT_INT64)                                                                         \
    X(float64, FORMAT_FLOAT64)                                                                     \
    X(float32, FORMAT_FLOAT32)                                                                     \
    X(float16, FORMAT_FLOAT16)                                                                     \
    X(bfloat16, FORMAT_BFLOAT16)                                                                   \
    X(e4m3, FORMAT_E4M3)                                                                           \
    X(e5m2, FORMAT_E5M2)

#define FORMAT_ENUMERATOR(name, format) format,
enum format { FOR_EACH_FORMAT(FORMAT_ENUMERATOR) FORMAT_COUNT };

/* Numbered as coll_op is. */
enum recipe_operation {
    OPERATION_SUM = 0,
    OPERATION_PRODUCT = 1,
    OPERATION_MIN = 2,
    OPERATION_MAX = 3,
    OPERATION_AND = 5,
    OPERATION_OR = 6,
    OPERATION_XOR = 7,
};

/* The fields of struct reduce_job, less the addresses. */
struct recipe {
    u32 input_count, output_count;
    u32 divisor;
    u8 operation;
    _Bool is_signed, has_factors, wide_inputs, wide_outputs, saturate, streaming, prefetching;
};

INLINE _Bool format_is_integer(enum format format)
{
    return format <= FORMAT_INT64;
}

INLINE _Bool format_is_narrow(enum format format)
{
    return format >= FORMAT_FLOAT16;
}

/* The formats of most traffic, whose sums have loops of their own. */
INLINE _Bool format_has_long_sums(enum format format)
{
    return format == FORMAT_FLOAT32 || format == FORMAT_FLOAT16 || format == FORMAT_BFLOAT16;
}

INLINE unsigned format_size(enum format format)
{
    switch (format) {
    case FORMAT_INT64:
    case FORMAT_FLOAT64:
        return 8;
    case FORMAT_INT32:
    case FORMAT_FLOAT32:
        return 4;
    case FORMAT_INT16:
    case FORMAT_FLOAT16:
    case FORMAT_BFLOAT16:
        return 2;
    default:
        return 1;
    }
}

/* Whether the job only adds and perhaps divides, which is what has loops of its own. */
INLINE _Bool recipe_is_plain_sum(const struct recipe *recipe)
{
    return recipe->operation == OPERATION_SUM && !recipe->has_factors && !recipe->wide_inputs &&
           !recipe->wide_outputs;
}

/* For a recipe that is a plain sum. Saying so lets the compiler drop the code for all others. */
INLINE void recipe_assume_plain_sum(struct recipe *recipe)
{
    recipe->operation = OPERATION_SUM;
    recipe->has_factors = recipe->wide_inputs = recipe->wide_outputs = 0;
}
