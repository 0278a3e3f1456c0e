/* How a CPU loads and stores packs. Sizes are powers of two, so that each is a plain move. */
#pragma once

#include "kernels/fold.h"
#include <stdint.h>
#include <string.h>

#ifdef __x86_64__
#if VECTOR_BYTES > 16
#include <immintrin.h>
#else
#include <emmintrin.h>
#endif
#endif

INLINE u64 word_load(const char *address, unsigned bytes)
{
    u64 word = 0;
    memcpy(&word, address, bytes);
    return word;
}

/* Short packs are built in registers: a wide load of narrower stores would stall. */
INLINE vector pack_load(const char *address, unsigned bytes)
{
    if (__builtin_expect(bytes == VECTOR_BYTES, 1)) {
        vector pack;
        memcpy(&pack, address, VECTOR_BYTES);
        return pack;
    }
    if (bytes <= 8)
        return (vector)(u64s){bytes == 8   ? word_load(address, 8)
                              : bytes == 4 ? word_load(address, 4)
                              : bytes == 2 ? word_load(address, 2)
                                           : word_load(address, 1)};
#if VECTOR_BYTES > 32
    if (bytes == 32)
        return (vector)_mm512_zextsi256_si512(_mm256_loadu_si256((const void *)address));
#endif
    return (vector)(u64s){word_load(address, 8), word_load(address + 8, 8)};
}

/*
 * Stores a whole pack past the cache, if its alignment allows. ARM cores need no such help: they
 * stop allocating lines once they see a run of whole ones written.
 */
INLINE _Bool pack_stream(char *address, vector pack)
{
#ifdef __x86_64__
    if ((uintptr_t)address % 16 != 0)
        return 0;
#if VECTOR_BYTES == 64
    if ((uintptr_t)address % 64 == 0) {
        _mm512_stream_si512((void *)address, (__m512i)pack);
        return 1;
    }
#elif VECTOR_BYTES == 32
    if ((uintptr_t)address % 32 == 0) {
        _mm256_stream_si256((void *)address, (__m256i)pack);
        return 1;
    }
#endif
    union {
        vector whole;
        __m128i pieces[VECTOR_BYTES / 16];
    } split = {pack};
    UNROLLED
    for (unsigned i = 0; i < VECTOR_BYTES / 16; i++)
        _mm_stream_si128((__m128i *)(void *)address + i, split.pieces[i]);
    return 1;
#else
    (void)address;
    (void)pack;
    return 0;
#endif
}

/* Orders streamed stores before later ones, such as the flag that announces them. */
INLINE void stream_fence(void)
{
#ifdef __x86_64__
    _mm_sfence();
#endif
}

INLINE void pack_store(char *address, unsigned bytes, vector pack, _Bool streaming)
{
    u64 word = ((u64s)pack)[0];
    if (__builtin_expect(bytes == VECTOR_BYTES, 1)) {
        if (!streaming || !pack_stream(address, pack))
            memcpy(address, &pack, VECTOR_BYTES);
    } else if (bytes == 8) {
        memcpy(address, &word, 8);
    } else if (bytes == 4) {
        memcpy(address, &word, 4);
    } else if (bytes == 2) {
        memcpy(address, &word, 2);
    } else if (bytes == 1) {
        memcpy(address, &word, 1);
#if VECTOR_BYTES > 32
    } else if (bytes == 32) {
        memcpy(address, &pack, 32);
#endif
    } else {
        memcpy(address, &pack, 16);
    }
}
