/* Vectors of VECTOR_BYTES, in the compiler's own notation, and the few helpers that it lacks. */
#pragma once

#include "kernels/arithmetic/recipe.h"

#ifndef VECTOR_BYTES
#define VECTOR_BYTES 16
#endif

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the kernels assume little-endian lanes"
#endif

#define VECTOR_OF(type) type __attribute__((vector_size(VECTOR_BYTES)))

/* Values travel as raw bits, and are cast to the type of their lanes to be computed with. */
typedef VECTOR_OF(u32) vector;
typedef VECTOR_OF(u8) u8s;
typedef VECTOR_OF(u16) u16s;
typedef VECTOR_OF(u64) u64s;
typedef VECTOR_OF(__INT8_TYPE__) i8s;
typedef VECTOR_OF(__INT16_TYPE__) i16s;
typedef VECTOR_OF(__INT32_TYPE__) i32s;
typedef VECTOR_OF(__INT64_TYPE__) i64s;
typedef VECTOR_OF(float) f32s;
typedef VECTOR_OF(double) f64s;

#define LANES (VECTOR_BYTES / 4)

#ifdef __clang__
#define UNROLLED _Pragma("unroll")
#define NOT_UNROLLED _Pragma("nounroll")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#define NOT_UNROLLED _Pragma("GCC unroll 1")
#endif

/* mask is all ones or all zeros in each lane, as comparisons give. */
INLINE vector vector_select(vector mask, vector if_set, vector if_clear)
{
    return (if_set & mask) | (if_clear & ~mask);
}

INLINE vector vector_of(u32 word)
{
    return (vector){0} + word;
}

/* The low size bytes of element, over and over. */
INLINE vector vector_repeat(u64 element, unsigned size)
{
    if (size == 8)
        return (vector)((u64s){0} + element);
    if (size == 4)
        return vector_of((u32)element);
    return vector_of(size == 2 ? (u16)element * 0x10001U : (u8)element * 0x1010101U);
}

#define FOUR_LANES(pick, i) pick(i), pick((i) + 1), pick((i) + 2), pick((i) + 3)
#if LANES == 4
#define ALL_LANES(pick) FOUR_LANES(pick, 0)
#elif LANES == 8
#define ALL_LANES(pick) FOUR_LANES(pick, 0), FOUR_LANES(pick, 4)
#else
#define ALL_LANES(pick)                                                                            \
    FOUR_LANES(pick, 0), FOUR_LANES(pick, 4), FOUR_LANES(pick, 8), FOUR_LANES(pick, 12)
#endif

/* Lane i of the result is lane pick(i) of a and b laid end to end. */
#ifdef __clang__
#define SHUFFLE(a, b, pick) __builtin_shufflevector(a, b, ALL_LANES(pick))
#else
#define SHUFFLE(a, b, pick) __builtin_shuffle(a, b, (vector){ALL_LANES(pick)})
#endif

#define PICK_EVEN(i) (2 * (i))
#define PICK_ODD(i) (2 * (i) + 1)
#define PICK_LOW(i) ((i) / 2 + (i) % 2 * LANES)
#define PICK_HIGH(i) (PICK_LOW(i) + LANES / 2)

/* Moves the even lanes of both vectors to a, and the odd ones to b. */
INLINE void vector_unzip(vector *a, vector *b)
{
    vector even = SHUFFLE(*a, *b, PICK_EVEN);
    *b = SHUFFLE(*a, *b, PICK_ODD);
    *a = even;
}

/* Undoes vector_unzip(). */
INLINE void vector_zip(vector *a, vector *b)
{
    vector low = SHUFFLE(*a, *b, PICK_LOW);
    *b = SHUFFLE(*a, *b, PICK_HIGH);
    *a = low;
}
