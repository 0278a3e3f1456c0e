/* The part of AMD's HIP runtime that colld uses, from ROCm 5.2 to 7. */
#pragma once

#include "gpu/api.h"

/* A version is major * 10000000 + minor * 100000 + patch. */
#define HIP_RELEASE(major, minor) ((major) * 10000000 + (minor) * 100000)

enum {
    HIP_POINTER_MEMORY_TYPE = 2,
    HIP_POINTER_BUFFER_ID = 7,
    HIP_POINTER_IS_MANAGED = 8,
    HIP_POINTER_DEVICE = 9,
    HIP_POINTER_IS_EXPORTABLE = 10,
    HIP_DEVICE_PROCESSORS = 63,
    HIP_MEMORY_FINE_GRAINED = 1,
    HIP_COPY_ANY = 4,
    HIP_LAUNCH_END = 3,
};

/* What ROCm 6 changed. Of the device's properties, only the architecture's name is read. */
enum {
    HIP5_IPC_LAZY_PEER_ACCESS = 0,
    HIP5_MEMORY_DEVICE = 1,
    HIP5_PROPERTIES_BYTES = 792,
    HIP5_ARCHITECTURE_OFFSET = 396,
    HIP6_IPC_LAZY_PEER_ACCESS = 1,
    HIP6_MEMORY_DEVICE = 2,
    HIP6_MEMORY_UNCACHED = 3,
    HIP6_PROPERTIES_BYTES = 1472,
    HIP6_ARCHITECTURE_OFFSET = 1160,
};

#ifndef API_VENDOR_TYPES
typedef void api_properties;
#endif

struct hip_api {
    API_SHARED_MEMBERS
    const char *(*error_name)(api_result error);
    api_result (*error_clear)(void);
    api_result (*device_attribute)(int *value, api_device_attribute attribute, int device);
    api_result (*memory_alloc_with_flags)(void **pointer, size_t bytes, unsigned flags);
    api_result (*device_get)(int *device);
    api_result (*device_set)(int device);
    api_result (*device_enable_peer)(int peer, unsigned flags);
    api_result (*device_properties)(api_properties *properties, int device);
    api_result (*pointer_attributes)(unsigned count, api_pointer_attribute *attributes,
                                     void **values, api_address address);
    int (*stream_device)(api_stream);
    api_result (*stream_copy)(void *to, const void *from, size_t bytes, api_copy_kind, api_stream);
    api_result (*stream_wait64)(api_stream, void *address, uint64_t value, unsigned flags,
                                uint64_t mask);
};

/* X(member, symbol), for those that every release has. */
#define HIP_SYMBOLS(X)                                                                             \
    X(init, hipInit)                                                                               \
    X(version, hipRuntimeGetVersion)                                                               \
    X(error_name, hipGetErrorName)                                                                 \
    X(error_clear, hipGetLastError)                                                                \
    X(device_count, hipGetDeviceCount)                                                             \
    X(device_name, hipDeviceGetName)                                                               \
    X(device_uuid, hipDeviceGetUuid)                                                               \
    X(device_pci_address, hipDeviceGetPCIBusId)                                                    \
    X(device_memory, hipDeviceTotalMem)                                                            \
    X(device_reaches, hipDeviceCanAccessPeer)                                                      \
    X(device_get, hipGetDevice)                                                                    \
    X(device_set, hipSetDevice)                                                                    \
    X(device_enable_peer, hipDeviceEnablePeerAccess)                                               \
    X(device_properties, hipGetDeviceProperties) /* always with ROCm 5's layout */                 \
    X(pointer_attributes, hipDrvPointerGetAttributes)                                              \
    X(memory_alloc, hipMalloc)                                                                     \
    X(memory_alloc_with_flags, hipExtMallocWithFlags)                                              \
    X(device_attribute, hipDeviceGetAttribute)                                                     \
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
    X(stream_device, hipGetStreamDeviceId)                                                         \
    X(stream_copy, hipMemcpyAsync)                                                                 \
    X(stream_write32, hipStreamWriteValue32)                                                       \
    X(stream_wait64, hipStreamWaitValue64)                                                         \
    X(stream_wait_event, hipStreamWaitEvent)                                                       \
    X(stream_call, hipLaunchHostFunc)                                                              \
    X(event_create, hipEventCreateWithFlags)                                                       \
    X(event_destroy, hipEventDestroy)                                                              \
    X(event_record, hipEventRecord)                                                                \
    X(event_query, hipEventQuery)                                                                  \
    X(capture_mode_exchange, hipThreadExchangeStreamCaptureMode)                                   \
    X(capture_begin, hipStreamBeginCapture)                                                        \
    X(capture_end, hipStreamEndCapture)                                                            \
    X(capture_describe, hipStreamGetCaptureInfo_v2)                                                \
    X(capture_follow, hipStreamUpdateCaptureDependencies)                                          \
    X(graph_add_wait, hipGraphAddEventWaitNode)                                                    \
    X(graph_add_record, hipGraphAddEventRecordNode)                                                \
    X(graph_add_edges, hipGraphAddDependencies)                                                    \
    X(graph_remove_edges, hipGraphRemoveDependencies)                                              \
    X(graph_destroy, hipGraphDestroy)                                                              \
    X(graph_instantiate, hipGraphInstantiateWithFlags)                                             \
    X(executable_launch, hipGraphLaunch)                                                           \
    X(executable_destroy, hipGraphExecDestroy)                                                     \
    X(module_load, hipModuleLoadData)                                                              \
    X(module_unload, hipModuleUnload)                                                              \
    X(module_function, hipModuleGetFunction)                                                       \
    X(launch, hipModuleLaunchKernel)

#define HIP6_SYMBOLS(X)                                                                            \
    X(device_properties, hipGetDevicePropertiesR0600)                                              \
    X(graph_retain, hipGraphRetainUserObject)                                                      \
    X(object_create, hipUserObjectCreate)                                                          \
    X(object_release, hipUserObjectRelease)
