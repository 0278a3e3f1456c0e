/* The part of the CUDA driver API that colld uses. */
#pragma once

#include "gpu/api.h"

enum {
    CUDA_DEVICE_PROCESSORS = 16,
    CUDA_DEVICE_MAJOR = 75,
    CUDA_DEVICE_MINOR = 76,
    CUDA_DEVICE_VIRTUAL_FOR_NICS = 110,
    CUDA_DEVICE_FLUSH_OPTIONS = 117,
    CUDA_DEVICE_WRITES_ORDERING = 118,
    CUDA_DEVICE_MPS_ENABLED = 133,
    CUDA_POINTER_MEMORY_TYPE = 2,
    CUDA_POINTER_SYNC_MEMOPS = 6,
    CUDA_POINTER_BUFFER_ID = 7,
    CUDA_POINTER_IS_MANAGED = 8,
    CUDA_POINTER_DEVICE = 9,
    CUDA_POINTER_IS_EXPORTABLE = 10,
    CUDA_POINTER_RANGE_START = 11,
    CUDA_POINTER_RANGE_SIZE = 12,
    CUDA_POINTER_HANDLE_TYPES = 14,
    CUDA_POINTER_MAPPING_SIZE = 18,
    CUDA_MEMORY_HOST = 1,
    CUDA_MEMORY_DEVICE = 2,
    CUDA_MEMORY_ANY = 4,
    CUDA_IPC_LAZY_PEER_ACCESS = 1,
    CUDA_PHYSICAL_PINNED = 1,
    CUDA_LOCATION_DEVICE = 1,
    CUDA_ACCESS_READ_WRITE = 3,
    CUDA_HANDLE_FD = 1,
    CUDA_FLUSH_BY_HOST = 1,
    CUDA_FLUSH_CURRENT_CONTEXT = 0,
    CUDA_FLUSH_TO_OWNER = 100,
    CUDA_ORDERED_FOR_OWNER = 100,
    CUDA_LAUNCH_END = 0,
    CUDA_LAUNCH_EARLY = 6,
};

/* A copy in two dimensions. */
struct cuda_rows {
    struct cuda_rows_end {
        size_t x, y;
        int type;
        const void *host, *address, *array;
        size_t pitch;
    } from, to;
    size_t width, height;
};

struct cuda_launch_attribute {
    int id;
    _Alignas(8) int value;
    char rest[60];
};

struct cuda_launch {
    unsigned blocks[3], threads[3], shared_bytes;
    void *stream;
    struct cuda_launch_attribute *attributes;
    unsigned attribute_count;
};

struct cuda_location {
    int type, device;
};

struct cuda_physical_properties {
    int type, handle_types;
    struct cuda_location location;
    void *windows_only;
    unsigned char compression, for_nics;
    unsigned short usage;
    unsigned char rest[4];
};

struct cuda_access {
    struct cuda_location location;
    int flags;
};

#ifndef API_VENDOR_TYPES
typedef struct cuda_physical_properties api_physical_properties;
typedef struct cuda_access api_access;
typedef int api_handle_type;
typedef struct cuda_launch api_launch;
typedef struct cuda_rows api_rows;
typedef int api_flush_target, api_flush_scope;
#endif

struct cuda_api {
    API_SHARED_MEMBERS
    api_result (*error_name)(api_result error, const char **name);
    api_result (*device_attribute)(int *value, api_device_attribute, int device);
    api_result (*context_retain)(api_context *primary, int device);
    api_result (*context_release)(int device);
    api_result (*context_get)(api_context *current);
    api_result (*context_set)(api_context);
    api_result (*context_push)(api_context);
    api_result (*context_pop)(api_context *popped);
    api_result (*context_device)(int *device);
    api_result (*context_enable_peer)(api_context peer, unsigned flags);
    api_result (*pointer_attributes)(unsigned count, api_pointer_attribute *attributes,
                                     void **values, api_address address);
    api_result (*pointer_set)(const void *value, api_pointer_attribute, api_address address);
    api_result (*flush_nic_writes)(api_flush_target, api_flush_scope);
    api_result (*physical_create)(unsigned long long *physical, size_t bytes,
                                  const api_physical_properties *, unsigned long long flags);
    api_result (*physical_release)(unsigned long long physical);
    api_result (*address_reserve)(api_address *address, size_t bytes, size_t alignment,
                                  api_address hint, unsigned long long flags);
    api_result (*address_free)(api_address address, size_t bytes);
    api_result (*address_map)(api_address address, size_t bytes, size_t offset,
                              unsigned long long physical, unsigned long long flags);
    api_result (*address_unmap)(api_address address, size_t bytes);
    api_result (*address_allow)(api_address address, size_t bytes, const api_access *,
                                size_t count);
    api_result (*physical_retain)(unsigned long long *physical, void *address);
    api_result (*physical_export)(void *fd, unsigned long long physical, api_handle_type,
                                  unsigned long long flags);
    api_result (*physical_import)(unsigned long long *physical, void *fd, api_handle_type);
    api_result (*physical_describe)(api_physical_properties *, unsigned long long physical);
    api_result (*stream_copy_peer)(api_address to, api_context, api_address from, api_context,
                                   size_t bytes, api_stream);
    api_result (*stream_context)(api_stream, api_context *context);
    api_result (*stream_copy)(api_address to, api_address from, size_t bytes, api_stream);
    api_result (*stream_copy_rows)(const api_rows *rows, api_stream);
    api_result (*stream_wait64)(api_stream, api_address address, uint64_t value, unsigned flags);
    api_result (*stream_identify)(api_stream, unsigned long long *id);
    api_result (*function_load)(api_function);
    api_result (*launch_with)(const api_launch *, api_function, void **parameters, void **extra);
};

/*
 * X(member, symbol). The driver keeps every old version of a function under its old symbol, so the
 * suffix matters. Without _ptsz, the NULL stream is the legacy default stream.
 */
#define CUDA_SYMBOLS(X)                                                                            \
    X(init, cuInit)                                                                                \
    X(version, cuDriverGetVersion)                                                                 \
    X(error_name, cuGetErrorName)                                                                  \
    X(device_count, cuDeviceGetCount)                                                              \
    X(device_name, cuDeviceGetName)                                                                \
    X(device_uuid, cuDeviceGetUuid_v2) /* tells MIG instances apart */                             \
    X(device_pci_address, cuDeviceGetPCIBusId)                                                     \
    X(device_memory, cuDeviceTotalMem_v2)                                                          \
    X(device_reaches, cuDeviceCanAccessPeer)                                                       \
    X(device_attribute, cuDeviceGetAttribute)                                                      \
    X(context_retain, cuDevicePrimaryCtxRetain)                                                    \
    X(context_release, cuDevicePrimaryCtxRelease_v2)                                               \
    X(context_get, cuCtxGetCurrent)                                                                \
    X(context_set, cuCtxSetCurrent)                                                                \
    X(context_push, cuCtxPushCurrent_v2)                                                           \
    X(context_pop, cuCtxPopCurrent_v2)                                                             \
    X(context_device, cuCtxGetDevice)                                                              \
    X(context_enable_peer, cuCtxEnablePeerAccess)                                                  \
    X(pointer_attributes, cuPointerGetAttributes)                                                  \
    X(pointer_set, cuPointerSetAttribute)                                                          \
    X(flush_nic_writes, cuFlushGPUDirectRDMAWrites)                                                \
    X(memory_alloc, cuMemAlloc_v2)                                                                 \
    X(memory_free, cuMemFree_v2)                                                                   \
    X(memory_fill, cuMemsetD8Async)                                                                \
    X(memory_info, cuMemGetInfo_v2)                                                                \
    X(memory_range, cuMemGetAddressRange_v2)                                                       \
    X(host_register, cuMemHostRegister_v2)                                                         \
    X(host_address, cuMemHostGetDevicePointer_v2)                                                  \
    X(host_unregister, cuMemHostUnregister)                                                        \
    X(ipc_export, cuIpcGetMemHandle)                                                               \
    X(ipc_open, cuIpcOpenMemHandle_v2)                                                             \
    X(ipc_close, cuIpcCloseMemHandle)                                                              \
    X(physical_create, cuMemCreate)                                                                \
    X(physical_release, cuMemRelease)                                                              \
    X(address_reserve, cuMemAddressReserve)                                                        \
    X(address_free, cuMemAddressFree)                                                              \
    X(address_map, cuMemMap)                                                                       \
    X(address_unmap, cuMemUnmap)                                                                   \
    X(address_allow, cuMemSetAccess)                                                               \
    X(physical_retain, cuMemRetainAllocationHandle)                                                \
    X(physical_export, cuMemExportToShareableHandle)                                               \
    X(physical_import, cuMemImportFromShareableHandle)                                             \
    X(physical_describe, cuMemGetAllocationPropertiesFromHandle)                                   \
    X(stream_copy_peer, cuMemcpyPeerAsync)                                                         \
    X(stream_create, cuStreamCreate)                                                               \
    X(stream_destroy, cuStreamDestroy_v2)                                                          \
    X(stream_query, cuStreamQuery)                                                                 \
    X(stream_synchronize, cuStreamSynchronize)                                                     \
    X(stream_context, cuStreamGetCtx)                                                              \
    X(stream_identify, cuStreamGetId) /* from CUDA 12.0 */                                         \
    X(stream_copy, cuMemcpyAsync)                                                                  \
    X(stream_copy_rows, cuMemcpy2DAsync_v2)                                                        \
    X(stream_write32, cuStreamWriteValue32_v2)                                                     \
    X(stream_wait64, cuStreamWaitValue64_v2)                                                       \
    X(stream_wait_event, cuStreamWaitEvent)                                                        \
    X(stream_call, cuLaunchHostFunc)                                                               \
    X(event_create, cuEventCreate)                                                                 \
    X(event_destroy, cuEventDestroy_v2)                                                            \
    X(event_record, cuEventRecord)                                                                 \
    X(event_query, cuEventQuery)                                                                   \
    X(capture_mode_exchange, cuThreadExchangeStreamCaptureMode)                                    \
    X(capture_begin, cuStreamBeginCapture_v2)                                                      \
    X(capture_end, cuStreamEndCapture)                                                             \
    X(capture_describe, cuStreamGetCaptureInfo_v2)                                                 \
    X(capture_follow, cuStreamUpdateCaptureDependencies)                                           \
    X(graph_add_wait, cuGraphAddEventWaitNode)                                                     \
    X(graph_add_record, cuGraphAddEventRecordNode)                                                 \
    X(graph_add_edges, cuGraphAddDependencies)                                                     \
    X(graph_remove_edges, cuGraphRemoveDependencies)                                               \
    X(graph_destroy, cuGraphDestroy)                                                               \
    X(graph_instantiate, cuGraphInstantiateWithFlags)                                              \
    X(graph_retain, cuGraphRetainUserObject)                                                       \
    X(executable_launch, cuGraphLaunch)                                                            \
    X(executable_destroy, cuGraphExecDestroy)                                                      \
    X(object_create, cuUserObjectCreate)                                                           \
    X(object_release, cuUserObjectRelease)                                                         \
    X(module_load, cuModuleLoadData)                                                               \
    X(module_unload, cuModuleUnload)                                                               \
    X(module_function, cuModuleGetFunction)                                                        \
    X(function_load, cuFuncLoad)     /* from CUDA 12.4 */                                          \
    X(launch_with, cuLaunchKernelEx) /* from CUDA 11.8 */                                          \
    X(launch, cuLaunchKernel)
