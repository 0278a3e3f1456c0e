/* The CUDA driver calls that tests make and colld does not, declared as in gpu/cuda_api.h. */
#pragma once

#include "gpu/cuda_api.h"

#include <dlfcn.h>
#include <stdbool.h>

#ifndef API_VENDOR_TYPES
typedef int api_granularity_kind;
#endif

enum {
    CUDA_NOT_INITIALIZED = 3,
    CUDA_DEVICE_UNAVAILABLE = 46,
    CUDA_INVALID_IMAGE = 200,
    CUDA_INVALID_CONTEXT = 201,
    CUDA_ALREADY_MAPPED = 208,
    CUDA_PEER_ACCESS_UNSUPPORTED = 217,
    CUDA_INVALID_HANDLE = 400,
    CUDA_ILLEGAL_STATE = 401,
    CUDA_NOT_FOUND = 500,
    CUDA_ILLEGAL_ADDRESS = 700,
    CUDA_NOT_REGISTERED = 713,
    CUDA_CAPTURE_UNSUPPORTED = 900,
    CUDA_CAPTURE_MERGE = 902,
    CUDA_CAPTURE_UNMATCHED = 903,
    CUDA_CAPTURE_UNJOINED = 904,
    CUDA_CAPTURE_ISOLATION = 905,
    CUDA_CAPTURE_IMPLICIT = 906,
    CUDA_CAPTURED_EVENT = 907,
    CUDA_CAPTURE_WRONG_THREAD = 908,
};

enum {
    CUDA_STREAM_LEGACY = 1,
    CUDA_CAPTURE_STATUS_INVALIDATED = 2,
    CUDA_ATTACH_GLOBAL = 1,
};

struct cuda_extra {
    api_result (*device_get)(int *device, int ordinal);
    api_result (*context_create)(api_context *context, unsigned flags, int device);
    api_result (*context_destroy)(api_context);
    api_result (*context_synchronize)(void);
    api_result (*managed_alloc)(api_address *address, size_t bytes, unsigned flags);
    api_result (*pinned_alloc)(void **pointer, size_t bytes);
    api_result (*pinned_free)(void *pointer);
    api_result (*pool_alloc)(api_address *address, size_t bytes, api_stream);
    api_result (*pool_free)(api_address address, api_stream);
    api_result (*physical_granularity)(size_t *bytes, const api_physical_properties *,
                                       api_granularity_kind);
    api_result (*copy)(api_address to, api_address from, size_t bytes);
    api_result (*copy_to_device)(api_address to, const void *from, size_t bytes);
    api_result (*copy_to_host)(void *to, api_address from, size_t bytes);
    api_result (*fill)(api_address address, unsigned char value, size_t bytes);
    api_result (*event_synchronize)(api_event);
};

#define CUDA_EXTRA_SYMBOLS(X)                                                                      \
    X(device_get, cuDeviceGet)                                                                     \
    X(context_create, cuCtxCreate_v2)                                                              \
    X(context_destroy, cuCtxDestroy_v2)                                                            \
    X(context_synchronize, cuCtxSynchronize)                                                       \
    X(managed_alloc, cuMemAllocManaged)                                                            \
    X(pinned_alloc, cuMemAllocHost_v2)                                                             \
    X(pinned_free, cuMemFreeHost)                                                                  \
    X(pool_alloc, cuMemAllocAsync)                                                                 \
    X(pool_free, cuMemFreeAsync)                                                                   \
    X(physical_granularity, cuMemGetAllocationGranularity)                                         \
    X(copy, cuMemcpy)                                                                              \
    X(copy_to_device, cuMemcpyHtoD_v2)                                                             \
    X(copy_to_host, cuMemcpyDtoH_v2)                                                               \
    X(fill, cuMemsetD8_v2)                                                                         \
    X(event_synchronize, cuEventSynchronize)

/* Fills both tables from the driver, real or simulated. Returns false if there is none. */
static inline bool cuda_extra_load(struct cuda_api *api, struct cuda_extra *extra)
{
    void *library = dlopen("libcuda.so.1", RTLD_LAZY);
    if (!library)
        return false;
#define X(member, symbol) api->member = (__typeof__(api->member))dlsym(library, #symbol);
    CUDA_SYMBOLS(X)
#undef X
#define X(member, symbol) extra->member = (__typeof__(extra->member))dlsym(library, #symbol);
    CUDA_EXTRA_SYMBOLS(X)
#undef X
    return true;
}
