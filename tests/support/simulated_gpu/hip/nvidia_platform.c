/*
 * HIP's NVIDIA platform: the inline functions over CUDA in HIP's own headers. ROCm 5's are written
 * for CUDA 11, so what CUDA has since changed is first defined away. None of that is called here.
 */
#define __HIP_PLATFORM_NVIDIA__
#include <stdbool.h>

#include <cuda.h>
#include <cuda_runtime_api.h>

#pragma GCC diagnostic ignored "-Wimplicit-int" /* the header uses auto as C++ does */
#ifdef __clang__
#pragma clang diagnostic ignored "-Wmicrosoft-anon-tag"
#endif

#define cudaBindTexture(...) cudaErrorNotSupported
#define cudaBindTexture2D(...) cudaErrorNotSupported
#define cudaGetTextureAlignmentOffset(...) cudaErrorNotSupported
#if CUDA_VERSION >= 13000
#undef cuCtxCreate
#undef cudaGetDeviceProperties
#define cuCtxCreate(...) CUDA_ERROR_NOT_SUPPORTED
#define cudaChooseDevice(...) cudaErrorNotSupported
#define cudaGetDeviceProperties(...) cudaErrorNotSupported
#define cudaLaunchCooperativeKernelMultiDevice(...) cudaErrorNotSupported
#define cudaMemAdvise(...) cudaErrorNotSupported
#define cudaMemPrefetchAsync(...) cudaErrorNotSupported
#define cudaDevAttrCooperativeMultiDeviceLaunch cudaDevAttrCooperativeLaunch
#define cudaDeviceProp properties_of_cuda_11
struct properties_of_cuda_11 {
#undef cudaDeviceProp
    struct cudaDeviceProp; /* needs -fms-extensions */
#define cudaDeviceProp properties_of_cuda_11
    int clockRate, computeMode, memoryClockRate, cooperativeMultiDeviceLaunch;
    int kernelExecTimeoutEnabled, deviceOverlap, maxTexture1DLinear;
    int singleToDoublePrecisionPerfRatio;
};
#endif
#include <hip/hip_runtime_api.h>

#include "tests/support/simulated_gpu/hip/platform.h"

/* All that ROCm 5.2 offers a host compiler, less what runtime.c answers itself. */
#define NVIDIA_PLATFORM_SYMBOLS(X)                                                                 \
    X(init, hipInit)                                                                               \
    X(device_count, hipGetDeviceCount)                                                             \
    X(device_name, hipDeviceGetName)                                                               \
    X(device_uuid, hipDeviceGetUuid)                                                               \
    X(device_pci_address, hipDeviceGetPCIBusId)                                                    \
    X(device_memory, hipDeviceTotalMem)                                                            \
    X(device_reaches, hipDeviceCanAccessPeer)                                                      \
    X(pointer_attributes, hipDrvPointerGetAttributes)                                              \
    X(memory_alloc, hipMalloc)                                                                     \
    X(memory_free, hipFree)                                                                        \
    X(memory_fill, hipMemsetD8Async)                                                               \
    X(memory_info, hipMemGetInfo)                                                                  \
    X(memory_range, hipMemGetAddressRange)                                                         \
    X(host_register, hipHostRegister)                                                              \
    X(host_address, hipHostGetDevicePointer)                                                       \
    X(host_unregister, hipHostUnregister)                                                          \
    X(ipc_export, hipIpcGetMemHandle)                                                              \
    X(ipc_open, hipIpcOpenMemHandle)                                                               \
    X(ipc_close, hipIpcCloseMemHandle)                                                             \
    X(stream_create, hipStreamCreateWithFlags)                                                     \
    X(stream_destroy, hipStreamDestroy)                                                            \
    X(stream_query, hipStreamQuery)                                                                \
    X(stream_synchronize, hipStreamSynchronize)                                                    \
    X(stream_copy, hipMemcpyAsync)                                                                 \
    X(stream_wait_event, hipStreamWaitEvent)                                                       \
    X(event_create, hipEventCreateWithFlags)                                                       \
    X(event_destroy, hipEventDestroy)                                                              \
    X(event_record, hipEventRecord)                                                                \
    X(event_query, hipEventQuery)                                                                  \
    X(module_load, hipModuleLoadData)                                                              \
    X(module_unload, hipModuleUnload)                                                              \
    X(module_function, hipModuleGetFunction)                                                       \
    X(launch, hipModuleLaunchKernel)

void nvidia_platform_adopt(struct hip_api *table)
{
#define X(member, symbol) table->member = (__typeof__(table->member))(void (*)(void))(symbol);
    NVIDIA_PLATFORM_SYMBOLS(X)
}
