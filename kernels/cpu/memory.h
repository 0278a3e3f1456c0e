/* How a CPU loads and stores packs. Sizes are powers of two, so that each is a plain move. */
#pragma once

#include "kernels/arithmetic/fold.h"
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && VECTOR_BYTES == 64
#include <immintrin.h>
#define WHOLE_STREAM(address, pack) _mm512_stream_si512(address, (__m512i)(pack))
#elif defined(__x86_64__) && VECTOR_BYTES == 32
#include <immintrin.h>
#define WHOLE_STREAM(address, pack) _mm256_stream_si256(address, (__m256i)(pack))
#elif defined(__x86_64__)
#include <emmintrin.h>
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
    if (bytes == VECTOR_BYTES) {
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
 * Stores whole packs past the cache, at a multiple of 16. ARM cores need no such help: they stop
 * allocating lines once they see a run of whole ones written.
 */
INLINE void packs_stream(char *address, const vector *packs, size_t count)
{
#ifdef WHOLE_STREAM
    if ((uintptr_t)address % VECTOR_BYTES == 0) {
        UNROLLED
        for (size_t p = 0; p < count; p++)
            WHOLE_STREAM((void *)(address + p * VECTOR_BYTES), packs[p]);
        return;
    }
#endif
    UNROLLED
    for (size_t p = 0; p < count; p++) {
#ifdef __x86_64__
        union {
            vector whole;
            __m128i pieces[VECTOR_BYTES / 16];
        } split = {packs[p]};
        UNROLLED
        for (size_t i = 0; i < VECTOR_BYTES / 16; i++)
            _mm_stream_si128((void *)(address + p * VECTOR_BYTES + 16 * i), split.pieces[i]);
#else
        memcpy(address + p * VECTOR_BYTES, &packs[p], VECTOR_BYTES);
#endif
    }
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
    if (bytes == VECTOR_BYTES) {
        if (__builtin_expect(streaming, 0) && (uintptr_t)address % 16 == 0)
            packs_stream(address, &pack, 1);
        else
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
