/*
 * Prints the ABI's numbers. It is built with our types and with NVIDIA's, and the two must print
 * the same. With NVIDIA's, it does not compile unless our prototypes are the same as theirs.
 */
#ifdef WITH_NVIDIA_HEADER
#define NCCL_OS_LINUX
#include <nccl.h>
#define HEADER_MINOR NCCL_MINOR
#define CONFIG_MAGIC (((ncclConfig_t)NCCL_CONFIG_INITIALIZER).magic)
#define SIM_INFO_MAGIC (((ncclSimInfo_t)NCCL_SIM_INFO_INITIALIZER).magic)
#endif

#include "libclient/nccl/functions.h"

#include <stddef.h>
#include <stdio.h>

#define SHOW(...) show(#__VA_ARGS__, (const double[]){__VA_ARGS__}, sizeof((double[]){__VA_ARGS__}))

static void show(const char *names, const double *values, size_t bytes)
{
    printf("%s:", names);
    for (size_t i = 0; i < bytes / sizeof *values; i++)
        printf(" %.0f", values[i]);
    printf("\n");
}

int main(void)
{
    SHOW(NCCL_UNIQUE_ID_BYTES, NCCL_CONFIG_UNDEF_INT, NCCL_UNDEF_FLOAT, NCCL_SPLIT_NOCOLOR,
         NCCL_SHRINK_ABORT, CONFIG_MAGIC, SIM_INFO_MAGIC);
    SHOW(ncclSuccess, ncclUnhandledCudaError, ncclSystemError, ncclInternalError,
         ncclInvalidArgument, ncclInvalidUsage, ncclRemoteError, ncclInProgress);
    SHOW(ncclSum, ncclProd, ncclMax, ncclMin, ncclAvg, ncclNumOps, ncclMaxRedOp);
    SHOW(ncclInt8, ncclUint8, ncclInt32, ncclUint32, ncclInt64, ncclUint64, ncclFloat16,
         ncclFloat32, ncclFloat64, ncclBfloat16, ncclFloat8e4m3, ncclFloat8e5m2, ncclNumTypes);
    SHOW(ncclScalarDevice, ncclScalarHostImmediate);
    SHOW(sizeof(ncclUniqueId), _Alignof(ncclUniqueId), sizeof(ncclResult_t), sizeof(ncclRedOp_t),
         sizeof(ncclDataType_t), sizeof(ncclScalarResidence_t), sizeof(ncclSimInfo_t));
    SHOW(offsetof(ncclConfig_t, size), offsetof(ncclConfig_t, magic),
         offsetof(ncclConfig_t, blocking), offsetof(ncclSimInfo_t, magic),
         offsetof(ncclSimInfo_t, estimatedTime));
    SHOW(offsetof(ncclConfig_t, cgaClusterSize), offsetof(ncclConfig_t, maxCTAs),
         offsetof(ncclConfig_t, commName));
#if HEADER_MINOR >= 30
    SHOW(ncclTimeout, ncclNumResults, NCCL_SUSPEND_MEM, ncclStatGpuMemSuspend,
         ncclStatGpuMemSuspended, ncclStatGpuMemPersist, ncclStatGpuMemTotal);
#endif
    return 0;
}
