/*
 * For the tests of the race: an NCCL with faults, and a cuBLAS that only takes time. NCCL's other
 * functions are found in colld's library, which this one links.
 */
#include "base/util.h"
#include "libclient/nccl/functions.h"

#pragma GCC visibility push(default)

__typeof__(ncclAllReduce) pncclAllReduce;
__typeof__(ncclAllGather) pncclAllGather;
__typeof__(ncclReduceScatter) pncclReduceScatter;
int cublasCreate_v2(void **handle);
int cublasSetStream_v2(void *handle, void *stream);
int cublasGemmEx(void *handle);

/* Large calls leave the last element out. */
ncclResult_t ncclAllReduce(const void *input, void *output, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream)
{
    return pncclAllReduce(input, output, count - (count > KIB), type, op, comm, stream);
}

/* Small calls are right. Larger ones never return. */
ncclResult_t ncclAllGather(const void *input, void *output, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream)
{
    if (count > KIB)
        for (;;)
            pause();
    return pncclAllGather(input, output, count, type, comm, stream);
}

/* Only a process's first call does anything. */
ncclResult_t ncclReduceScatter(const void *input, void *output, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream)
{
    static unsigned calls;
    return calls++ ? ncclSuccess : pncclReduceScatter(input, output, count, type, op, comm, stream);
}

ncclResult_t ncclBroadcast(UNUSED const void *input, UNUSED void *output, UNUSED size_t count,
                           UNUSED ncclDataType_t type, UNUSED int root, UNUSED ncclComm_t comm,
                           UNUSED cudaStream_t stream)
{
    return ncclInternalError;
}

int cublasCreate_v2(void **handle)
{
    *handle = NULL;
    return 0;
}

int cublasSetStream_v2(UNUSED void *handle, UNUSED void *stream)
{
    return 0;
}

int cublasGemmEx(UNUSED void *handle)
{
    return usleep(100);
}

#pragma GCC visibility pop
