/*
 * What differs between GPUs: how a block's threads meet, and how they order their accesses to
 * memory that other ranks use. To compile for the host, define BLOCK_SHARED, BLOCK_BARRIER,
 * BLOCK_PAUSE and CLOCK_READ first.
 */
#pragma once

/* The arithmetic's operands may lie in a block's shared memory too. */
#define GENERIC_ADDRESSES
#include "kernels/direct/layout.h"
#include "kernels/gpu/kernel.h"
#include "kernels/gpu/memory.h"

#define OUT_OF_LINE static __attribute__((noinline))

struct line {
    u64 words[2];
};

#if defined(__NVPTX__) || defined(__AMDGCN__)
/* Gives the address of the block's own object of that type. */
#define BLOCK_SHARED(type)                                                                         \
    ({                                                                                             \
        static __attribute__((address_space(3), loader_uninitialized)) type object;                \
        (type *)&object;                                                                           \
    })
/* So many threads in a row access memory in a row. */
#define WARP 32
#else
#define WARP 1
#endif

#if defined(__NVPTX__)
#define BLOCK_BARRIER() __nvvm_bar_sync(0)
#define BLOCK_PAUSE() __asm__ volatile("nanosleep.u32 100;")

/* clang 19 has no ordered atomics for PTX, but there a volatile access is a relaxed atomic one. */
#define RELAXED_LOAD(word) (*(const volatile __typeof__(*(word)) *)(word))
#define RELAXED_STORE(word, value) (*(volatile __typeof__(*(word)) *)(word) = (value))

INLINE void fence(_Bool one_gpu)
{
    if (one_gpu)
        __asm__ volatile("fence.acq_rel.gpu;" ::: "memory");
    else
        __asm__ volatile("fence.acq_rel.sys;" ::: "memory");
}

INLINE u64 load_acquire(const u64 *word, _Bool one_gpu)
{
    u64 value;
    if (one_gpu)
        __asm__ volatile("ld.acquire.gpu.global.u64 %0, [%1];"
                         : "=l"(value)
                         : "l"(word)
                         : "memory");
    else
        __asm__ volatile("ld.acquire.sys.global.u64 %0, [%1];"
                         : "=l"(value)
                         : "l"(word)
                         : "memory");
    return value;
}

INLINE struct line line_load(const char *address)
{
    struct line line;
    __asm__ volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];"
                     : "=l"(line.words[0]), "=l"(line.words[1])
                     : "l"(address));
    return line;
}

INLINE void line_store(char *address, struct line line)
{
    __asm__ volatile("st.volatile.global.v2.u64 [%0], {%1, %2};" ::"l"(address), "l"(line.words[0]),
                     "l"(line.words[1]));
}

/* Bulk data is read once, and only an inbox is worth keeping in the cache. */
INLINE vector bulk_load(const char *address)
{
    u32 a, b, c, d;
    __asm__ volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
                     : "l"(address));
    return (vector){a, b, c, d};
}

INLINE vector inbox_load(const char *address)
{
    u32 a, b, c, d;
    __asm__ volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
                     : "l"(address));
    return (vector){a, b, c, d};
}

INLINE void bulk_store(char *address, vector pack)
{
    __asm__ volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(pack[0]),
                     "r"(pack[1]), "r"(pack[2]), "r"(pack[3]));
}

INLINE void inbox_store(char *address, vector pack)
{
    __asm__ volatile("st.global.cg.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(pack[0]),
                     "r"(pack[1]), "r"(pack[2]), "r"(pack[3]));
}

INLINE u64 clock_read(void)
{
    u64 nanoseconds;
    __asm__ volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}
#else
#define RELAXED_LOAD(word) __atomic_load_n(word, __ATOMIC_RELAXED)
#define RELAXED_STORE(word, value) __atomic_store_n(word, value, __ATOMIC_RELAXED)

INLINE void fence(_Bool one_gpu)
{
    (void)one_gpu;
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
#ifdef __GFX9__
    __builtin_amdgcn_s_waitcnt(0); /* clang 19 drops the wait for the cache's write-back */
#endif
}

INLINE u64 load_acquire(const u64 *word, _Bool one_gpu)
{
    (void)one_gpu;
    return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

INLINE struct line line_load(const char *address)
{
    const u64 *words = (const u64 *)address;
    return (struct line){{RELAXED_LOAD(&words[0]), RELAXED_LOAD(&words[1])}};
}

#ifndef INBOX_WRITTEN /* A simulator may count the bytes. */
#define INBOX_WRITTEN(address, bytes) ((void)0)
#endif

INLINE void line_store(char *address, struct line line)
{
    INBOX_WRITTEN(address, LINE_BYTES);
    RELAXED_STORE((u64 *)address, line.words[0]);
    RELAXED_STORE((u64 *)address + 1, line.words[1]);
}

#define bulk_load aligned_load
#define inbox_load aligned_load
#define bulk_store aligned_store

INLINE void inbox_store(char *address, vector pack)
{
    INBOX_WRITTEN(address, VECTOR_BYTES);
    aligned_store(address, pack);
}
#endif

#if defined(__AMDGCN__)
/*
 * s_barrier does not wait for a wave's stores, and a fence only covers its own wave's. Data that
 * another wave then signals must have left, so every wave waits for its own first.
 */
#define BLOCK_BARRIER()                                                                            \
    (__builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup"), WAIT_FOR_STORES(),                     \
     __builtin_amdgcn_s_barrier(), __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup"))
#ifdef __GFX9__
#define WAIT_FOR_STORES() __builtin_amdgcn_s_waitcnt(0)
#else
#define WAIT_FOR_STORES() __builtin_amdgcn_fence(__ATOMIC_RELEASE, "agent")
#endif
#define BLOCK_PAUSE() __builtin_amdgcn_s_sleep(2)

/* The counter runs at 100 MHz. */
INLINE u64 clock_read(void)
{
    return __builtin_readsteadycounter() * 10;
}
#elif !defined(__NVPTX__)
INLINE u64 clock_read(void)
{
    return CLOCK_READ();
}
#endif

#define RELAXED_ADD(word, amount) __atomic_fetch_add(word, amount, __ATOMIC_RELAXED)

INLINE u32 min32(u32 a, u32 b)
{
    return a < b ? a : b;
}

/* The part of [at, at + most) that lies below `bytes`. */
INLINE u32 bytes_within(u64 bytes, u64 at, u32 most)
{
    return at >= bytes ? 0 : bytes - at < most ? (u32)(bytes - at) : most;
}
