/*
 * What differs between GPUs: how a block's threads meet, and how they order their accesses to
 * memory that other ranks use. To compile for the host, define BLOCK_SHARED, BLOCK_BARRIER,
 * BLOCK_PAUSE, BLOCK_THREADS, CLOCK_READ, MEMORY_TOUCHED, IMPORT_ADDRESS and HOST_ADDRESS first.
 */
#pragma once

/* The arithmetic's operands may lie in a block's shared memory too. */
#define GENERIC_ADDRESSES
#include "kernels/direct/work.h"
#include "kernels/gpu/kernel.h"
#include "kernels/gpu/memory.h"

#define SELDOM(condition) __builtin_expect(!!(condition), 0)
#define OUT_OF_LINE static __attribute__((noinline))

struct line {
    u64 words[2];
};

#if defined(__NVPTX__) || defined(__AMDGCN__)
/* So many threads in a row access memory in a row. */
#define WARP 32
#define WORKERS DIRECT_WORKERS
#define TEAM_PLACE(first) (THREAD_INDEX - (first))
#define TEAM_SIZE(first, size) (size)
#define IMPORT_ADDRESS(address) ((char *)(address))
#define HOST_ADDRESS(address) ((char *)(address))
#define MEMORY_TOUCHED(address, bytes, written) ((void)0)
#else
/* The last thread stands for all teams after the workers, and a lone one for those too. */
#define WARP 1
#define WARP_BARRIER() ((void)0)
#define WORKERS (BLOCK_THREADS - (BLOCK_THREADS > 1))
#define TEAM_PLACE(first) (THREAD_INDEX - ((first) < DIRECT_WORKERS ? 0 : BLOCK_THREADS - 1))
#define TEAM_SIZE(first, size) ((first) < DIRECT_WORKERS ? WORKERS : 1)
#endif

/*
 * Shares a loop among a team of threads. Instructions, not memory, set the time of a small call, so
 * its parts run side by side on different teams.
 */
// NOLINTBEGIN(bugprone-macro-parentheses): `index` is a name
#define FOR_EACH_IN(first, size, index, count)                                                     \
    if (TEAM_PLACE(first) < TEAM_SIZE(first, size))                                                \
    NOT_UNROLLED for (u32 index = TEAM_PLACE(first); index < (count);                              \
                      index += TEAM_SIZE(first, size))
// NOLINTEND(bugprone-macro-parentheses)
#define LOGGERS TEAM_SIZE(DIRECT_WORKERS, 32)
#define THREAD_IS_WORKER (THREAD_INDEX < WORKERS)
#define THREAD_IS_CONTROL (TEAM_PLACE(DIRECT_WORKERS) < DIRECT_THREADS - DIRECT_WORKERS)
#define THREAD_IS_SIGNALLER (TEAM_PLACE(DIRECT_WORKERS) < 32)
#define FOR_EACH_WORKER(index, count) FOR_EACH_IN(0, DIRECT_WORKERS, index, count)
#define FOR_EACH_SIGNALLER(index, count) FOR_EACH_IN(DIRECT_WORKERS, 32, index, count)
#define FOR_EACH_LOGGER(index, count) FOR_EACH_IN(DIRECT_WORKERS + 32, 32, index, count)

#if defined(__NVPTX__)
#define BLOCK_BARRIER() __nvvm_bar_sync(0)
#define BLOCK_BARRIER_ANY(condition) __nvvm_bar0_or(condition)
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

/* It also keeps a store ahead of a later load. */
INLINE void fence_in_total_order(_Bool one_gpu)
{
    if (one_gpu)
        __asm__ volatile("fence.sc.gpu;" ::: "memory");
    else
        __asm__ volatile("fence.sc.sys;" ::: "memory");
}

/* For a word that other GPUs read. */
INLINE void shared_add(u32 *word, u32 amount)
{
    __asm__ volatile("red.relaxed.sys.global.add.u32 [%0], %1;" ::"l"(word), "r"(amount)
                     : "memory");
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

/*
 * A buffer is touched once, and only an inbox is worth keeping in the cache. These do nothing
 * unless `wanted`. That takes no branch, which could hold the next load up.
 */
#define DEFINE_PACK_ACCESS(name, policy)                                                           \
    INLINE vector name##_load(const char *address, _Bool wanted)                                   \
    {                                                                                              \
        u32 a, b, c, d;                                                                            \
        __asm__ volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global." policy              \
                         ".v4.u32 {%0, %1, %2, %3}, [%4]; }"                                       \
                         : "=r"(a), "=r"(b), "=r"(c), "=r"(d)                                      \
                         : "l"(address), "r"((u32)wanted), "0"(0), "1"(0), "2"(0), "3"(0));        \
        return (vector){a, b, c, d};                                                               \
    }                                                                                              \
    INLINE void name##_store(char *address, vector pack, _Bool wanted)                             \
    {                                                                                              \
        __asm__ volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st.global." policy              \
                         ".v4.u32 [%0], {%1, %2, %3, %4}; }" ::"l"(address),                       \
                         "r"(pack[0]), "r"(pack[1]), "r"(pack[2]), "r"(pack[3]),                   \
                         "r"((u32)wanted));                                                        \
    }
DEFINE_PACK_ACCESS(buffer, "cs")
DEFINE_PACK_ACCESS(inbox, "cg")

/* A kernel may be launched early (see gpu/gpu.h), so this precedes all access to memory. */
INLINE void stream_await(void)
{
#ifdef LAUNCHED_EARLY
    __asm__ volatile("griddepcontrol.wait;" ::: "memory");
#endif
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

#define fence_in_total_order fence
#define shared_add RELAXED_ADD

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

INLINE void line_store(char *address, struct line line)
{
    MEMORY_TOUCHED(address, LINE_BYTES, 1);
    RELAXED_STORE((u64 *)address, line.words[0]);
    RELAXED_STORE((u64 *)address + 1, line.words[1]);
}

INLINE vector inbox_load(const char *address, _Bool wanted)
{
    if (!wanted)
        return (vector){0};
    MEMORY_TOUCHED(address, VECTOR_BYTES, 0);
    return aligned_load(address);
}

INLINE void inbox_store(char *address, vector pack, _Bool wanted)
{
    if (!wanted)
        return;
    MEMORY_TOUCHED(address, VECTOR_BYTES, 1);
    aligned_store(address, pack);
}

INLINE void stream_await(void)
{
}

#define buffer_load inbox_load
#define buffer_store inbox_store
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

/* Unless it knows the address space, an atomic operation is waited for even without a result. */
#if defined(__NVPTX__) || defined(__AMDGCN__)
#define MODULE_VARIABLE static __attribute__((address_space(1)))
#define SIBLING_PAUSE() ((void)0)
#define IN_GLOBAL_MEMORY(word) ((__attribute__((address_space(1))) __typeof__(*(word)) *)(word))
#else
#define MODULE_VARIABLE static
#define SIBLING_PAUSE() BLOCK_PAUSE() /* in a wait that takes a GPU no time */
#define IN_GLOBAL_MEMORY(word) (word)
#endif
#define GLOBAL_ADD(word, amount) RELAXED_ADD(IN_GLOBAL_MEMORY(word), amount)

INLINE u32 min32(u32 a, u32 b)
{
    return a < b ? a : b;
}

/* The part of [at, at + most) that lies below `bytes`. */
INLINE u32 bytes_within(u64 bytes, u64 at, u32 most)
{
    return at >= bytes ? 0 : bytes - at < most ? (u32)(bytes - at) : most;
}
