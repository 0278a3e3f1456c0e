/* How a kernel is marked, and how its threads find their place. */
#pragma once

#include "kernels/arithmetic/recipe.h"

#if defined(__NVPTX__)
#define KERNEL __attribute__((nvptx_kernel))
#define BLOCK_INDEX ((u32)__nvvm_read_ptx_sreg_ctaid_x())
#define THREAD_INDEX ((u32)__nvvm_read_ptx_sreg_tid_x())
#elif defined(__AMDGCN__)
#define KERNEL __attribute__((amdgpu_kernel, visibility("protected")))
#define BLOCK_INDEX __builtin_amdgcn_workgroup_id_x()
#define THREAD_INDEX __builtin_amdgcn_workitem_id_x()
#endif /* To compile for the host, define these three first. */
