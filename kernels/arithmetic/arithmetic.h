/*
 * The operations of the arithmetic contract, on accumulators: float32 for the narrow formats, and
 * the element's own type otherwise. Compile with -ffp-contract=off.
 */
#pragma once

#include "kernels/arithmetic/convert.h"

/* Applies an operator to the lanes that the format accumulates in. */
#define LANEWISE(format, a, sign, b, int8s, int16s, int32s, int64s)                                \
    ((format) == FORMAT_INT8      ? (vector)((int8s)(a)sign(int8s)(b))                             \
     : (format) == FORMAT_INT16   ? (vector)((int16s)(a)sign(int16s)(b))                           \
     : (format) == FORMAT_INT32   ? (vector)((int32s)(a)sign(int32s)(b))                           \
     : (format) == FORMAT_INT64   ? (vector)((int64s)(a)sign(int64s)(b))                           \
     : (format) == FORMAT_FLOAT64 ? (vector)((f64s)(a)sign(f64s)(b))                               \
                                  : (vector)((f32s)(a)sign(f32s)(b)))

INLINE vector lanes_add(enum format format, vector a, vector b)
{
    return LANEWISE(format, a, +, b, u8s, u16s, vector, u64s);
}

INLINE vector lanes_multiply(enum format format, vector a, vector b)
{
    return LANEWISE(format, a, *, b, u8s, u16s, vector, u64s);
}

/* Integers compare as signed. */
INLINE vector lanes_less(enum format format, vector a, vector b)
{
    return LANEWISE(format, a, <, b, i8s, i16s, i32s, i64s);
}

INLINE vector lanes_sign_bit(enum format format)
{
    unsigned size = format_is_narrow(format) ? 4 : format_size(format);
    return vector_repeat((u64)1 << (8 * size - 1), size);
}

/* Flipping the sign bits turns unsigned order into signed order; flipping all bits reverses it. */
INLINE vector integers_extreme(enum format format, vector a, vector b, _Bool is_signed, _Bool max)
{
    vector flip = (lanes_sign_bit(format) & (is_signed ? 0 : ~0U)) ^ (max ? ~0U : 0);
    return vector_select(lanes_less(format, a ^ flip, b ^ flip), a, b);
}

/*
 * The maximum is the minimum of the negated values, negated. Where neither value is less, their
 * bits are merged, which keeps a NaN a NaN and makes -0 of two different zeros.
 */
INLINE vector floats_extreme(enum format format, vector a, vector b, _Bool max)
{
    vector flip = lanes_sign_bit(format) & (max ? ~0U : 0);
    a ^= flip;
    b ^= flip;
    return ((a & ~lanes_less(format, b, a)) | (b & ~lanes_less(format, a, b))) ^ flip;
}

/* Divides each of the integers in word, toward zero. Rare, so there is one copy for all widths. */
static __attribute__((noinline, unused)) u64 integers_divide(u64 word, unsigned bits,
                                                             _Bool is_signed, u32 divisor)
{
    u64 mask = ~(u64)0 >> (64 - bits);
    u64 quotients = 0;
    NOT_UNROLLED
    for (unsigned shift = 0; shift < 64; shift += bits) {
        u64 value = word >> shift & mask;
        _Bool negative = is_signed && value > mask / 2;
        u64 magnitude = (negative ? -value & mask : value) / divisor;
        quotients |= (negative ? -magnitude & mask : magnitude) << shift;
    }
    return quotients;
}

INLINE struct parts parts_add(enum format format, struct parts a, struct parts b)
{
    UNROLLED
    for (unsigned k = 0; k < format_parts(format); k++)
        a.part[k] = lanes_add(format, a.part[k], b.part[k]);
    return a;
}

INLINE struct parts parts_scale(enum format format, struct parts parts, u64 element)
{
    vector factor = pack_widen(format, vector_repeat(element, format_size(format))).part[0];
    UNROLLED
    for (unsigned k = 0; k < format_parts(format); k++)
        parts.part[k] = lanes_multiply(format, parts.part[k], factor);
    return parts;
}

INLINE struct parts parts_combine(enum format format, const struct recipe *recipe, struct parts a,
                                  struct parts b)
{
    unsigned operation = recipe->operation;
    _Bool max = operation == OPERATION_MAX;
    if (operation == OPERATION_SUM)
        return parts_add(format, a, b);

    if (operation == OPERATION_PRODUCT) {
        UNROLLED
        for (unsigned k = 0; k < format_parts(format); k++)
            a.part[k] = lanes_multiply(format, a.part[k], b.part[k]);
    } else if (!format_is_integer(format)) {
        UNROLLED
        for (unsigned k = 0; k < format_parts(format); k++)
            a.part[k] = floats_extreme(format, a.part[k], b.part[k], max);
    } else if (operation == OPERATION_MIN || max) {
        a.part[0] = integers_extreme(format, a.part[0], b.part[0], recipe->is_signed, max);
    } else if (operation == OPERATION_AND) {
        a.part[0] &= b.part[0];
    } else if (operation == OPERATION_OR) {
        a.part[0] |= b.part[0];
    } else {
        a.part[0] ^= b.part[0];
    }
    return a;
}

/* The divisor is not 0. */
INLINE struct parts parts_divide(enum format format, const struct recipe *recipe, struct parts sum)
{
    u32 divisor = recipe->divisor;
    if (format_is_integer(format)) {
        u64s words = (u64s)sum.part[0];
        UNROLLED
        for (unsigned i = 0; i < VECTOR_BYTES / 8; i++)
            words[i] =
                integers_divide(words[i], 8 * format_size(format), recipe->is_signed, divisor);
        sum.part[0] = (vector)words;
    } else if (format == FORMAT_FLOAT64) {
        sum.part[0] = (vector)((f64s)sum.part[0] / (double)divisor);
    } else if ((divisor & (divisor - 1)) == 0) {
        /* The reciprocal is exact, so this is the same quotient, sooner. */
        vector reciprocal = float32_power_of_two(0, (unsigned)__builtin_ctz(divisor));
        UNROLLED
        for (unsigned k = 0; k < format_parts(format); k++)
            sum.part[k] = lanes_multiply(format, sum.part[k], reciprocal);
    } else {
        UNROLLED
        for (unsigned k = 0; k < format_parts(format); k++)
            sum.part[k] = (vector)((f32s)sum.part[k] / (float)divisor);
    }
    return sum;
}
