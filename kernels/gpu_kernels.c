/* The GPU module. clang compiles it to PTX and to amdgcn, with no header of any SDK or host. */
#include "kernels/gpu_flag.h"
#include "kernels/gpu_reduce.h"

#if defined(__NVPTX__)
#define KERNEL __attribute__((nvptx_kernel))
#define BLOCK_INDEX ((u32)__nvvm_read_ptx_sreg_ctaid_x())
#define THREAD_INDEX ((u32)__nvvm_read_ptx_sreg_tid_x())
#elif defined(__AMDGCN__)
#define KERNEL __attribute__((amdgpu_kernel, visibility("protected")))
#define BLOCK_INDEX __builtin_amdgcn_workgroup_id_x()
#define THREAD_INDEX __builtin_amdgcn_workitem_id_x()
#elif !defined(KERNEL)
#error "to compile for the host, define KERNEL, BLOCK_INDEX and THREAD_INDEX"
#endif

#define DEFINE_KERNEL(name, function, format)                                                      \
    KERNEL void name(struct gpu_job job)                                                           \
    {                                                                                              \
        u64 thread = (u64)BLOCK_INDEX * GPU_BLOCK_THREADS + THREAD_INDEX;                          \
        function(format, &job, thread, job.grid_threads);                                          \
    }
FOR_EACH_KERNEL(DEFINE_KERNEL)
