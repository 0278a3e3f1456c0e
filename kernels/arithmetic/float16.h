/*
 * The processor's own float16 conversions, where the build asks for them with NATIVE_FLOAT16. They
 * give the same bits as those in convert.h. The two halves of a pack are its two parts.
 */
#pragma once

#include "kernels/arithmetic/vector.h"

#ifndef NATIVE_FLOAT16
#define NATIVE_FLOAT16 0
#endif

/*
 * CPUs convert the 8-bit formats by way of float16, with two more functions. halves_min() limits
 * signed 16-bit lanes. float16_shorten() is for values that need no rounding: it truncates where
 * FLOAT16_TRUNCATES says so, which keeps a finite value finite.
 */
#if NATIVE_FLOAT16 && !defined(__NVPTX__)
#define FLOAT8_THROUGH_FLOAT16 1
#else
#define FLOAT8_THROUGH_FLOAT16 0
#endif

#ifdef __x86_64__
#define FLOAT16_TRUNCATES 1
#else
#define FLOAT16_TRUNCATES 0
#endif

#if NATIVE_FLOAT16 && defined(__x86_64__) && VECTOR_BYTES == 64
#include <immintrin.h>

INLINE void float16_widen(vector pack, vector *low, vector *high)
{
    *low = (vector)_mm512_cvtph_ps(_mm512_castsi512_si256((__m512i)pack));
    *high = (vector)_mm512_cvtph_ps(_mm512_extracti64x4_epi64((__m512i)pack, 1));
}

INLINE vector float16_load_half(const char *address)
{
    return (vector)_mm512_cvtph_ps(_mm256_loadu_si256((const void *)address));
}

#define FLOAT16_CONVERT(low, high, rounding)                                                       \
    (vector) _mm512_inserti64x4(_mm512_castsi256_si512(_mm512_cvtps_ph((__m512)(low), rounding)),  \
                                _mm512_cvtps_ph((__m512)(high), rounding), 1)

INLINE i16s halves_min(i16s halves, short limit)
{
    return (i16s)_mm512_min_epi16((__m512i)halves, _mm512_set1_epi16(limit));
}

#elif NATIVE_FLOAT16 && defined(__x86_64__)
#include <immintrin.h>

INLINE void float16_widen(vector pack, vector *low, vector *high)
{
    *low = (vector)_mm256_cvtph_ps(_mm256_castsi256_si128((__m256i)pack));
    *high = (vector)_mm256_cvtph_ps(_mm256_extracti128_si256((__m256i)pack, 1));
}

INLINE vector float16_load_half(const char *address)
{
    return (vector)_mm256_cvtph_ps(_mm_loadu_si128((const void *)address));
}

#define FLOAT16_CONVERT(low, high, rounding)                                                       \
    (vector) _mm256_set_m128i(_mm256_cvtps_ph((__m256)(high), rounding),                           \
                              _mm256_cvtps_ph((__m256)(low), rounding))

INLINE i16s halves_min(i16s halves, short limit)
{
    return (i16s)_mm256_min_epi16((__m256i)halves, _mm256_set1_epi16(limit));
}

#elif NATIVE_FLOAT16 && defined(__aarch64__)
#include <arm_neon.h>

INLINE void float16_widen(vector pack, vector *low, vector *high)
{
    *low = (vector)vcvt_f32_f16(vget_low_f16((float16x8_t)pack));
    *high = (vector)vcvt_high_f32_f16((float16x8_t)pack);
}

INLINE vector float16_narrow(vector low, vector high)
{
    return (vector)vcvt_high_f16_f32(vcvt_f16_f32((float32x4_t)low), (float32x4_t)high);
}

INLINE vector float16_shorten(vector low, vector high)
{
    return float16_narrow(low, high);
}

INLINE i16s halves_min(i16s halves, short limit)
{
    return (i16s)vminq_s16((int16x8_t)halves, vdupq_n_s16(limit));
}

#elif NATIVE_FLOAT16 && defined(__NVPTX__)

typedef VECTOR_OF(_Float16) f16s;

INLINE void float16_widen(vector pack, vector *low, vector *high)
{
    f16s halves = (f16s)pack;
    *low = (vector)(f32s){halves[0], halves[1], halves[2], halves[3]};
    *high = (vector)(f32s){halves[4], halves[5], halves[6], halves[7]};
}

INLINE vector float16_narrow(vector low, vector high)
{
    return (vector) __builtin_convertvector(
        __builtin_shufflevector((f32s)low, (f32s)high, 0, 1, 2, 3, 4, 5, 6, 7), f16s);
}

#endif

#ifdef FLOAT16_CONVERT
INLINE vector float16_narrow(vector low, vector high)
{
    return FLOAT16_CONVERT(low, high, _MM_FROUND_TO_NEAREST_INT);
}

INLINE vector float16_shorten(vector low, vector high)
{
    return FLOAT16_CONVERT(low, high, _MM_FROUND_TO_ZERO);
}
#endif
