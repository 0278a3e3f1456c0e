/*
 * The processor's own float16 conversions, where the build asks for them with NATIVE_FLOAT16. They
 * give the same bits as those in convert.h. The two halves of a pack are its two parts.
 */
#pragma once

#include "kernels/vector.h"

#ifndef NATIVE_FLOAT16
#define NATIVE_FLOAT16 0
#endif

#if NATIVE_FLOAT16 && defined(__x86_64__) && VECTOR_BYTES == 64
#include <immintrin.h>

INLINE void float16_widen(vector pack, vector *low, vector *high)
{
    *low = (vector)_mm512_cvtph_ps(_mm512_castsi512_si256((__m512i)pack));
    *high = (vector)_mm512_cvtph_ps(_mm512_extracti64x4_epi64((__m512i)pack, 1));
}

INLINE vector float16_narrow(vector low, vector high)
{
    __m256i first = _mm512_cvtps_ph((__m512)low, _MM_FROUND_TO_NEAREST_INT);
    __m256i second = _mm512_cvtps_ph((__m512)high, _MM_FROUND_TO_NEAREST_INT);
    return (vector)_mm512_inserti64x4(_mm512_castsi256_si512(first), second, 1);
}

#elif NATIVE_FLOAT16 && defined(__x86_64__)
#include <immintrin.h>

INLINE void float16_widen(vector pack, vector *low, vector *high)
{
    *low = (vector)_mm256_cvtph_ps(_mm256_castsi256_si128((__m256i)pack));
    *high = (vector)_mm256_cvtph_ps(_mm256_extracti128_si256((__m256i)pack, 1));
}

INLINE vector float16_narrow(vector low, vector high)
{
    return (vector)_mm256_set_m128i(_mm256_cvtps_ph((__m256)high, _MM_FROUND_TO_NEAREST_INT),
                                    _mm256_cvtps_ph((__m256)low, _MM_FROUND_TO_NEAREST_INT));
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
