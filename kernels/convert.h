/*
 * Between the narrow floating-point formats and float32, a pack at a time.
 *
 * A pack is one vector of elements as they lie in memory. Narrow ones widen to two or four vectors
 * of float32, the parts. Part k takes the k-th element of each 32-bit lane, which needs shifts but
 * no shuffles. Only jobs with float32 operands have to put the parts in memory order.
 */
#pragma once

#include "kernels/float16.h"
#include "kernels/vector.h"

#define FLOAT32_SIGN 0x80000000U
#define FLOAT32_INFINITY 0x7f800000U
#define FLOAT32_NAN 0x7fc00000U
#define FLOAT32_FRACTION_BITS 23
#define FLOAT32_BIAS 127

struct parts {
    vector part[4];
};

INLINE unsigned format_parts(enum format format)
{
    return format_is_narrow(format) ? 4 / format_size(format) : 1;
}

/* A format with a smaller exponent than float32's. */
struct minifloat {
    unsigned bits, fraction_bits, bias;
    u32 largest;        /* the greatest finite magnitude, encoded */
    _Bool has_infinity; /* encoded as largest + 1; all above is NaN */
};

INLINE struct minifloat minifloat_of(enum format format)
{
    if (format == FORMAT_E4M3)
        return (struct minifloat){8, 3, 7, 0x7e, 0};
    if (format == FORMAT_E5M2)
        return (struct minifloat){8, 2, 15, 0x7b, 1};
    return (struct minifloat){16, 10, 15, 0x7bff, 1};
}

/* The float32 2^(exponent - bias). */
INLINE vector float32_power_of_two(unsigned exponent, unsigned bias)
{
    return vector_of((FLOAT32_BIAS + exponent - bias) << FLOAT32_FRACTION_BITS);
}

/* Compares as signed, which all vector units can; both sides are below 2^31. */
INLINE vector magnitude_above(vector magnitude, vector limit)
{
    return (vector)((i32s)magnitude > (i32s)limit);
}

/* Adds what makes cutting off the low bits round to nearest even. */
INLINE vector bits_round(vector bits, unsigned dropped)
{
    return bits + ((1U << (dropped - 1)) - 1) + (bits >> dropped & 1);
}

/* Right for normal numbers only. */
INLINE vector minifloat_rebias(struct minifloat type, vector magnitude)
{
    return (magnitude << (FLOAT32_FRACTION_BITS - type.fraction_bits)) +
           float32_power_of_two(0, type.bias);
}

/* Reads the low bits of each lane. */
INLINE vector minifloat_decode(struct minifloat type, vector bits)
{
    vector magnitude = bits & ((1U << (type.bits - 1)) - 1);
    f32s spacing = (f32s)float32_power_of_two(1, type.bias + type.fraction_bits);
    vector subnormal = (vector)(__builtin_convertvector((i32s)magnitude, f32s) * spacing);
    vector is_subnormal = magnitude_above(vector_of(1U << type.fraction_bits), magnitude);
    vector value = vector_select(is_subnormal, subnormal, minifloat_rebias(type, magnitude));

    /* The fraction carries over, and tells an infinity from a NaN. */
    value |= magnitude_above(magnitude, vector_of(type.largest)) & FLOAT32_INFINITY;
    return value | (bits << (32 - type.bits) & FLOAT32_SIGN);
}

/* Limits finite values to the largest, and infinities too where the format has none. */
INLINE vector minifloat_saturate(struct minifloat type, vector value)
{
    vector magnitude = value & ~FLOAT32_SIGN;
    vector largest = minifloat_rebias(type, vector_of(type.largest));
    vector first_kept = vector_of(type.has_infinity ? FLOAT32_INFINITY : FLOAT32_INFINITY + 1);
    vector too_large = magnitude_above(magnitude, largest) & magnitude_above(first_kept, magnitude);
    return vector_select(too_large, largest | (value & FLOAT32_SIGN), value);
}

/* Overflows to infinity; where there is none, the value must have been saturated. */
INLINE vector minifloat_encode(struct minifloat type, vector value)
{
    unsigned dropped = FLOAT32_FRACTION_BITS - type.fraction_bits;
    vector magnitude = value & ~FLOAT32_SIGN;
    vector normal = bits_round(magnitude - float32_power_of_two(0, type.bias), dropped) >> dropped;

    /* Floats from this one up are as far apart as our subnormals, so adding it rounds. */
    vector anchor = float32_power_of_two(dropped + 1, type.bias);
    vector subnormal = (vector)((f32s)magnitude + (f32s)anchor) - anchor;
    vector is_subnormal = magnitude_above(float32_power_of_two(1, type.bias), magnitude);
    vector bits = vector_select(is_subnormal, subnormal, normal);

    vector infinity = vector_of(type.largest + 1);
    bits = vector_select(magnitude_above(bits, infinity), infinity, bits);
    bits |= magnitude_above(magnitude, vector_of(FLOAT32_INFINITY)) >> (33 - type.bits);
    return bits | (value & FLOAT32_SIGN) >> (32 - type.bits);
}

/* Rounding would turn a NaN with a payload in its low half into an infinity or a zero. */
INLINE vector float32_plain_nan(vector value)
{
    vector is_nan = (vector)((f32s)value != (f32s)value); // NOLINT(misc-redundant-expression)
    return vector_select(is_nan, vector_of(FLOAT32_NAN), value);
}

/* The low half of any NaN is zero. */
INLINE vector bfloat16_narrow(vector even, vector odd)
{
    return bits_round(even, 16) >> 16 | (bits_round(odd, 16) & 0xffff0000U);
}

INLINE struct parts pack_widen(enum format format, vector pack)
{
    struct parts parts = {{pack}};
    if (format == FORMAT_BFLOAT16) {
        parts.part[0] = pack << 16;
        parts.part[1] = pack & 0xffff0000U;
#if NATIVE_FLOAT16
    } else if (format == FORMAT_FLOAT16) {
        float16_widen(pack, &parts.part[0], &parts.part[1]);
#endif
    } else if (format_is_narrow(format)) {
        struct minifloat type = minifloat_of(format);
        UNROLLED
        for (unsigned k = 0; k < format_parts(format); k++)
            parts.part[k] = minifloat_decode(type, pack >> k * type.bits);
    }
    return parts;
}

/* The 8-bit formats always saturate, float16 on request, and bfloat16 never. */
INLINE vector pack_narrow(enum format format, struct parts parts, _Bool saturate)
{
    if (!format_is_narrow(format))
        return parts.part[0];
    if (format == FORMAT_BFLOAT16)
        return bfloat16_narrow(float32_plain_nan(parts.part[0]), float32_plain_nan(parts.part[1]));

    struct minifloat type = minifloat_of(format);
    if (saturate || format != FORMAT_FLOAT16) {
        UNROLLED
        for (unsigned k = 0; k < format_parts(format); k++)
            parts.part[k] = minifloat_saturate(type, parts.part[k]);
    }
#if NATIVE_FLOAT16
    if (format == FORMAT_FLOAT16)
        return float16_narrow(parts.part[0], parts.part[1]);
#endif
    vector pack = {0};
    UNROLLED
    for (unsigned k = 0; k < format_parts(format); k++)
        pack |= minifloat_encode(type, parts.part[k]) << k * type.bits;
    return pack;
}

/* From consecutive vectors of float32 to the order that pack_widen() gives. */
INLINE struct parts parts_from_memory_order(enum format format, struct parts parts)
{
    if (format_parts(format) == 4) {
        vector_unzip(&parts.part[0], &parts.part[1]);
        vector_unzip(&parts.part[2], &parts.part[3]);
        vector_unzip(&parts.part[0], &parts.part[2]);
        vector_unzip(&parts.part[1], &parts.part[3]);
    } else if (!(NATIVE_FLOAT16 && format == FORMAT_FLOAT16)) {
        vector_unzip(&parts.part[0], &parts.part[1]);
    }
    return parts;
}

INLINE struct parts parts_to_memory_order(enum format format, struct parts parts)
{
    if (format_parts(format) == 4) {
        vector_zip(&parts.part[0], &parts.part[2]);
        vector_zip(&parts.part[1], &parts.part[3]);
        vector_zip(&parts.part[0], &parts.part[1]);
        vector_zip(&parts.part[2], &parts.part[3]);
    } else if (!(NATIVE_FLOAT16 && format == FORMAT_FLOAT16)) {
        vector_zip(&parts.part[0], &parts.part[1]);
    }
    return parts;
}
