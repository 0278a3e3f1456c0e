/* How a kernel is marked, and how its threads find their place. */
#pragma once

#include "kernels/arithmetic/recipe.h"

#if defined(__NVPTX__)
#define KERNEL __attribute__((nvptx_kernel))
#define BLOCK_INDEX ((u32)__nvvm_read_ptx_sreg_ctaid_x())
#define THREAD_INDEX ((u32)__nvvm_read_ptx_sreg_tid_x())
#define WARP_BARRIER() __asm__ volatile("bar.warp.sync 0xffffffff;" ::: "memory")
#elif defined(__AMDGCN__)
#define KERNEL __attribute__((amdgpu_kernel, visibility("protected")))
#define BLOCK_INDEX __builtin_amdgcn_workgroup_id_x()
#define THREAD_INDEX __builtin_amdgcn_workitem_id_x()
#define WARP_BARRIER()                                                                             \
    (__builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront"), __builtin_amdgcn_wave_barrier(),       \
     __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront"))
#endif /* To compile for the host, define these first. */

#if defined(__NVPTX__) || defined(__AMDGCN__)
/* Gives the address of the block's own object of that type. */
#define BLOCK_SHARED(type)                                                                         \
    ({                                                                                             \
        static __attribute__((address_space(3), loader_uninitialized)) type object;                \
        (type *)&object;                                                                           \
    })
#endif
