/* How the threads of a block work together, and with the blocks of other ranks. */
#pragma once

#include "kernels/gpu/flag.h"

#if defined(__NVPTX__)
/* Gives the address of the block's own object of that type. */
#define BLOCK_SHARED(type)                                                                         \
    ({                                                                                             \
        static __attribute__((address_space(3), loader_uninitialized)) type object;                \
        (type *)&object;                                                                           \
    })
#define BLOCK_BARRIER() __nvvm_bar_sync(0)

/* clang 19 has no ordered atomics for PTX. Within one GPU they can have a cheaper scope. */
#define SCOPED(one_gpu, before, after, ...)                                                        \
    if (one_gpu)                                                                                   \
        __asm__ volatile(before ".gpu" after __VA_ARGS__ : "memory");                              \
    else                                                                                           \
        __asm__ volatile(before ".sys" after __VA_ARGS__ : "memory")

INLINE u64 load_acquire(const u64 *word, _Bool one_gpu)
{
    u64 value;
    SCOPED(one_gpu, "ld.acquire", ".global.u64 %0, [%1];", : "=l"(value) : "l"(word));
    return value;
}

INLINE void fence(_Bool one_gpu)
{
    SCOPED(one_gpu, "fence.acq_rel", ";", : :);
}
#else
INLINE u64 load_acquire(const u64 *word, _Bool one_gpu)
{
    (void)one_gpu;
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

INLINE void fence(_Bool one_gpu)
{
    (void)one_gpu;
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
}
#endif
