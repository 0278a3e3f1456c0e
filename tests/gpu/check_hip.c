/* Compiles only if our declarations agree with the installed HIP headers, of whichever release. */
#define __HIP_PLATFORM_AMD__
#include <stdbool.h>

#include <hip/hip_runtime_api.h>

#define API_VENDOR_TYPES
typedef hipError_t api_result;
typedef hipPointer_attribute api_pointer_attribute;
typedef hipDeviceAttribute_t api_device_attribute;
typedef hipStreamCaptureMode api_capture_mode;
typedef hipStreamCaptureStatus api_capture_status;
typedef hipMemcpyKind api_copy_kind;
typedef hipDeviceptr_t api_address;
typedef hipStream_t api_stream;
typedef hipEvent_t api_event;
typedef hipModule_t api_module;
typedef hipFunction_t api_function;
typedef hipGraph_t api_graph;
typedef hipGraphNode_t api_graph_node;
typedef hipGraphExec_t api_executable;
typedef unsigned long long api_capture_id;
typedef hipUUID api_uuid;
typedef hipIpcMemHandle_t api_ipc_handle;
typedef hipDeviceProp_t api_properties;
#if HIP_VERSION_MAJOR >= 6
typedef hipUserObject_t api_user_object;
#else
typedef void *api_user_object;
#endif

#include "gpu/hip_api.h"
#include "tests/gpu/check.h"

#define X(member, symbol) SAME_FUNCTION(hip_api, member, symbol)
HIP_SYMBOLS(X)

#if HIP_VERSION_MAJOR >= 6
HIP6_SYMBOLS(X)
SAME(HIP6_IPC_LAZY_PEER_ACCESS, hipIpcMemLazyEnablePeerAccess);
SAME(HIP6_MEMORY_DEVICE, hipMemoryTypeDevice);
SAME(HIP6_PROPERTIES_BYTES, sizeof(hipDeviceProp_t));
SAME(HIP6_MEMORY_UNCACHED, hipDeviceMallocUncached);
SAME(HIP6_ARCHITECTURE_OFFSET, offsetof(hipDeviceProp_t, gcnArchName));
SAME(API_USER_OBJECT_NO_SYNC, hipUserObjectNoDestructorSync);
SAME(API_USER_OBJECT_MOVE, hipGraphUserObjectMove);
#else
SAME(HIP5_MEMORY_DEVICE, hipMemoryTypeDevice);
SAME(HIP5_IPC_LAZY_PEER_ACCESS, hipIpcMemLazyEnablePeerAccess);
SAME(HIP5_PROPERTIES_BYTES, sizeof(hipDeviceProp_t));
SAME(HIP5_ARCHITECTURE_OFFSET, offsetof(hipDeviceProp_t, gcnArchName));
#endif

SAME(HIP_RELEASE(HIP_VERSION_MAJOR, HIP_VERSION_MINOR) + HIP_VERSION_PATCH, HIP_VERSION);
SAME(sizeof(hipPointer_attribute), sizeof(int));
SAME(sizeof(hipMemcpyKind), sizeof(int));
SAME(API_INVALID_VALUE, hipErrorInvalidValue);
SAME(API_OUT_OF_MEMORY, hipErrorOutOfMemory);
SAME(API_NO_DEVICE, hipErrorNoDevice);
SAME(API_INVALID_DEVICE, hipErrorInvalidDevice);
SAME(GPU_NOT_READY, hipErrorNotReady);
SAME(API_PEER_ALREADY_ENABLED, hipErrorPeerAccessAlreadyEnabled);
SAME(API_ALREADY_REGISTERED, hipErrorHostMemoryAlreadyRegistered);
SAME(API_NOT_SUPPORTED, hipErrorNotSupported);
SAME(API_CAPTURE_INVALIDATED, hipErrorStreamCaptureInvalidated);
SAME(API_REGISTER_PORTABLE, hipHostRegisterPortable);
SAME(API_REGISTER_MAPPED, hipHostRegisterMapped);
SAME(API_STREAM_NON_BLOCKING, hipStreamNonBlocking);
SAME(API_EVENT_NO_TIMING, hipEventDisableTiming);
SAME(API_WAIT_AT_LEAST, hipStreamWaitValueGte);
SAME(API_CAPTURE_MODE_GLOBAL, hipStreamCaptureModeGlobal);
SAME(API_CAPTURE_MODE_RELAXED, hipStreamCaptureModeRelaxed);
SAME(API_CAPTURE_STATUS_NONE, hipStreamCaptureStatusNone);
SAME(API_CAPTURE_STATUS_ACTIVE, hipStreamCaptureStatusActive);
SAME(API_CAPTURE_SET_DEPENDENCIES, hipStreamSetCaptureDependencies);
SAME(HIP_POINTER_MEMORY_TYPE, HIP_POINTER_ATTRIBUTE_MEMORY_TYPE);
SAME(HIP_POINTER_BUFFER_ID, HIP_POINTER_ATTRIBUTE_BUFFER_ID);
SAME(HIP_POINTER_IS_MANAGED, HIP_POINTER_ATTRIBUTE_IS_MANAGED);
SAME(HIP_POINTER_DEVICE, HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
SAME(HIP_POINTER_IS_EXPORTABLE, HIP_POINTER_ATTRIBUTE_IS_LEGACY_HIP_IPC_CAPABLE);
SAME(HIP_DEVICE_PROCESSORS, hipDeviceAttributeMultiprocessorCount);
SAME(HIP_MEMORY_FINE_GRAINED, hipDeviceMallocFinegrained);
SAME(HIP_COPY_ANY, hipMemcpyDefault);

/* Pointers are not constants to the compiler. */
int main(void)
{
    return (uintptr_t)HIP_LAUNCH_PARAM_BUFFER_POINTER != API_LAUNCH_BUFFER ||
           (uintptr_t)HIP_LAUNCH_PARAM_BUFFER_SIZE != API_LAUNCH_BUFFER_SIZE ||
           (uintptr_t)HIP_LAUNCH_PARAM_END != HIP_LAUNCH_END ||
           (uintptr_t)hipStreamPerThread != API_STREAM_PER_THREAD;
}
