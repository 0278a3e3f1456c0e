/*
 * Stream flags as kernels, for graphs on a runtime that cannot capture its own. The flag is the
 * job's first output, and the value its first factor. The host may be at the other end.
 */
#pragma once

#include "kernels/gpu/job.h"
#include "kernels/gpu/memory.h"

/* clang 19 has no ordered atomics for PTX, but there a volatile access is a relaxed atomic one. */
#if defined(__NVPTX__)
#define SYSTEM_FENCE() __nvvm_membar_sys()
#define FLAG_PAUSE() __asm__ volatile("nanosleep.u32 200;")
#define FLAG_LOAD(flag) (*(volatile __typeof__(*(flag)) *)(flag))
#define FLAG_STORE(flag, value) (FLAG_LOAD(flag) = (value))
#else
#define SYSTEM_FENCE() __atomic_thread_fence(__ATOMIC_SEQ_CST)
#define FLAG_LOAD(flag) __atomic_load_n(flag, __ATOMIC_RELAXED)
#define FLAG_STORE(flag, value) __atomic_store_n(flag, value, __ATOMIC_RELAXED)
#endif

#if defined(__AMDGCN__)
#define FLAG_PAUSE() __builtin_amdgcn_s_sleep(4)
#elif !defined(FLAG_PAUSE)
#define FLAG_PAUSE() ((void)0)
#endif

typedef GLOBAL u64 global_u64;

INLINE void flag_write32(enum format format, const struct gpu_job *job, u64 thread, u64 threads)
{
    (void)format, (void)thread, (void)threads;
    SYSTEM_FENCE();
#ifdef __GFX9__
    __builtin_amdgcn_s_waitcnt(0); /* clang 19 drops the wait for the cache's write-back */
#endif
    FLAG_STORE((global_u32 *)job->outputs[0], (u32)job->factors[0]);
}

INLINE void flag_wait64(enum format format, const struct gpu_job *job, u64 thread, u64 threads)
{
    (void)format, (void)thread, (void)threads;
    while (FLAG_LOAD((global_u64 *)job->outputs[0]) < job->factors[0])
        FLAG_PAUSE();
    SYSTEM_FENCE();
}
