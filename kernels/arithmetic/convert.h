/*
 * Between the narrow floating-point formats and float32, a pack at a time.
 *
 * A pack is one vector of elements as they lie in memory. Narrow ones widen to two or four vectors
 * of float32, the parts. Part k takes the k-th element of each 32-bit lane, which needs shifts but
 * no shuffles. Only jobs with float32 operands have to put the parts in memory order.
 */
#pragma once

#include "kernels/arithmetic/float16.h"
#include "kernels/arithmetic/vector.h"

#if defined(__AVX2__) && VECTOR_BYTES >= 32
#include <immintrin.h>
#endif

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
#if defined(__AVX512BW__) && VECTOR_BYTES == 64
    /* Gathers the high halves and the low halves, and rounds both parts at once. */
    __m512i swap = _mm512_set4_epi32(0x0d0c0f0e, 0x09080b0a, 0x05040706, 0x01000302);
    __m512i high = _mm512_mask_shuffle_epi8((__m512i)odd, 0x3333333333333333U, (__m512i)even, swap);
    __m512i low = _mm512_mask_shuffle_epi8((__m512i)even, 0xccccccccccccccccU, (__m512i)odd, swap);
    __m512i one = _mm512_set1_epi16(1);
    __mmask32 up = _mm512_cmpgt_epu16_mask(low | (high & one), _mm512_set1_epi16(-0x8000));
    return (vector)_mm512_mask_add_epi16(high, up, high, one);
#elif defined(__AVX2__) && VECTOR_BYTES == 32
    /* The same. A low half's top bit rounds up, once ties are lowered where the high is even. */
    u16s high = (u16s)_mm256_blend_epi16((__m256i)(even >> 16), (__m256i)odd, 0xaa);
    __m256i low = _mm256_blend_epi16((__m256i)even, (__m256i)(odd << 16), 0xaa);
    return (vector)(high + ((u16s)_mm256_subs_epu16(low, (__m256i)(~high & 1)) >> 15));
#else
    return bits_round(even, 16) >> 16 | (bits_round(odd, 16) & 0xffff0000U);
#endif
}

#if FLOAT8_THROUGH_FLOAT16
/*
 * e5m2 is the high byte of a float16, and e4m3 nearly that of one that is 256 times smaller. So the
 * processor converts, and the rest is done in 16-bit lanes. The even bytes of a pack are its parts
 * 0 and 2, and the odd ones 1 and 3.
 */
INLINE void float8_widen(enum format format, u16s high_bytes, vector *low, vector *high)
{
    u16s halves = high_bytes;
    if (format == FORMAT_E4M3) {
        halves = (u16s)((i16s)halves >> 1) & 0xbf80;
        halves |= ((halves & 0x3f80) + 0x80) & 0x4000; /* carries only for NaN */
    }
    float16_widen((vector)halves, low, high);
    if (format == FORMAT_E4M3) {
        *low = (vector)((f32s)*low * 256);
        *high = (vector)((f32s)*high * 256);
    }
}

/* Rounds to odd, at so few bits that float16 holds whatever does not end as zero. */
INLINE vector float8_prepare(enum format format, vector value)
{
    if (format == FORMAT_E4M3)
        value = (vector)((f32s)value * (1.0F / 256));
    else if (!FLOAT16_TRUNCATES)
        value = minifloat_saturate(minifloat_of(format), value);
    return (value | ((value & 0x1ffff) + 0x1ffff)) & ~0x1ffffU;
}

/* Gives the results in the high bytes. */
INLINE u16s float8_narrow(enum format format, vector low, vector high)
{
    u16s halves = (u16s)float16_shorten(float8_prepare(format, low), float8_prepare(format, high));
    i16s magnitude = (i16s)(halves & 0x7fff);
    u16s bits = (u16s)halves_min(magnitude, format == FORMAT_E4M3 ? 0x3f00 : 0x7b00);
    if (format == FORMAT_E4M3)
        bits += bits;
    else
        bits += (u16s)(magnitude > 0x7bff) & 0x100; /* an infinity stays one */
    bits += 0x7f + (bits >> 8 & 1);
    return bits | ((u16s)(magnitude > 0x7c00) & 0x7f00) | (halves & 0x8000);
}
#endif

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
#if FLOAT8_THROUGH_FLOAT16
    } else if (format_parts(format) == 4) {
        float8_widen(format, (u16s)pack << 8, &parts.part[0], &parts.part[2]);
        float8_widen(format, (u16s)pack & 0xff00, &parts.part[1], &parts.part[3]);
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
#if FLOAT8_THROUGH_FLOAT16
    if (format_parts(format) == 4)
        return (vector)(float8_narrow(format, parts.part[0], parts.part[2]) >> 8 |
                        (float8_narrow(format, parts.part[1], parts.part[3]) & 0xff00));
#endif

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
        if (!FLOAT8_THROUGH_FLOAT16) {
            vector_unzip(&parts.part[0], &parts.part[2]);
            vector_unzip(&parts.part[1], &parts.part[3]);
        }
    } else if (!(NATIVE_FLOAT16 && format == FORMAT_FLOAT16)) {
        vector_unzip(&parts.part[0], &parts.part[1]);
    }
    return parts;
}

INLINE struct parts parts_to_memory_order(enum format format, struct parts parts)
{
    if (format_parts(format) == 4) {
        if (!FLOAT8_THROUGH_FLOAT16) {
            vector_zip(&parts.part[0], &parts.part[2]);
            vector_zip(&parts.part[1], &parts.part[3]);
        }
        vector_zip(&parts.part[0], &parts.part[1]);
        vector_zip(&parts.part[2], &parts.part[3]);
    } else if (!(NATIVE_FLOAT16 && format == FORMAT_FLOAT16)) {
        vector_zip(&parts.part[0], &parts.part[1]);
    }
    return parts;
}
