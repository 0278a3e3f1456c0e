/* The GPU module. clang compiles it to PTX and to amdgcn, with no header of any SDK or host. */
#include "kernels/gpu/flag.h"
#include "kernels/gpu/kernel.h"
#include "kernels/gpu/poison.h"
#include "kernels/gpu/reduce.h"

#define DEFINE_KERNEL(name, function, format)                                                      \
    KERNEL void name(struct gpu_job job)                                                           \
    {                                                                                              \
        u64 thread = (u64)BLOCK_INDEX * GPU_BLOCK_THREADS + THREAD_INDEX;                          \
        function(format, &job, thread, job.grid_threads);                                          \
    }
FOR_EACH_KERNEL(DEFINE_KERNEL)
