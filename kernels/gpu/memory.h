/* How a GPU thread loads and stores packs. A GPU faults on a misaligned access of any width. */
#pragma once

#include "kernels/arithmetic/fold.h"

/* Naming the address space saves the hardware a look-up on every access. */
#if (defined(__NVPTX__) || defined(__AMDGCN__)) && !defined(GENERIC_ADDRESSES)
#define GLOBAL __attribute__((address_space(1), may_alias))
#else
#define GLOBAL __attribute__((may_alias))
#endif

typedef GLOBAL u8 global_u8;
typedef GLOBAL u16 global_u16;
typedef GLOBAL u32 global_u32;
typedef GLOBAL vector global_vector;

INLINE _Bool is_aligned(const char *address, unsigned alignment)
{
    return ((u32)(u64)address & (alignment - 1)) == 0;
}

INLINE vector aligned_load(const char *address)
{
    return *(const global_vector *)address;
}

INLINE void aligned_store(char *address, vector pack)
{
    *(global_vector *)address = pack;
}

/* Not inlined, to keep the module quick to load. */
static __attribute__((noinline)) vector ragged_load(const char *address, unsigned bytes)
{
    vector pack = {0};
    if (bytes == VECTOR_BYTES && is_aligned(address, 4)) {
        UNROLLED
        for (unsigned i = 0; i < 4; i++)
            pack[i] = ((const global_u32 *)address)[i];
    } else if (bytes == VECTOR_BYTES && is_aligned(address, 2)) {
        UNROLLED
        for (unsigned i = 0; i < 8; i++)
            pack[i / 2] |= (u32)((const global_u16 *)address)[i] << i % 2 * 16;
    } else {
        UNROLLED
        for (unsigned i = 0; i < 16; i++)
            if (i < bytes)
                pack[i / 4] |= (u32)((const global_u8 *)address)[i] << i % 4 * 8;
    }
    return pack;
}

static __attribute__((noinline)) void ragged_store(char *address, unsigned bytes, vector pack)
{
    if (bytes == VECTOR_BYTES && is_aligned(address, 4)) {
        UNROLLED
        for (unsigned i = 0; i < 4; i++)
            ((global_u32 *)address)[i] = pack[i];
    } else if (bytes == VECTOR_BYTES && is_aligned(address, 2)) {
        UNROLLED
        for (unsigned i = 0; i < 8; i++)
            ((global_u16 *)address)[i] = (u16)(pack[i / 2] >> i % 2 * 16);
    } else {
        UNROLLED
        for (unsigned i = 0; i < 16; i++)
            if (i < bytes)
                ((global_u8 *)address)[i] = (u8)(pack[i / 4] >> i % 4 * 8);
    }
}

INLINE vector pack_load(const char *address, unsigned bytes)
{
    if (bytes == VECTOR_BYTES && is_aligned(address, VECTOR_BYTES))
        return aligned_load(address);
    return ragged_load(address, bytes);
}

INLINE void pack_store(char *address, unsigned bytes, vector pack, _Bool streaming)
{
    (void)streaming;
    if (bytes == VECTOR_BYTES && is_aligned(address, VECTOR_BYTES))
        aligned_store(address, pack);
    else
        ragged_store(address, bytes, pack);
}
