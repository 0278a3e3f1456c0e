/*
 * A stand-in for AMD's HIP runtime, on a real or simulated CUDA driver. It has the symbols, the
 * constants and the quirks of the ROCm release that it is asked to be; ../README.md lists them.
 */
#include "base/text.h"
#include "gpu/gpu.h"
#include "kernels/launch/launch.h"
#include "tests/support/simulated_gpu/cuda_extra.h"
#include "tests/support/simulated_gpu/hip/platform.h"

#include <elf.h>
#include <stdio.h>
#include <string.h>

#pragma GCC visibility push(default)
#define X(member, symbol) __typeof__ (*((struct hip_api *)0)->member)(symbol);
HIP_SYMBOLS(X)
HIP6_SYMBOLS(X)
#undef X
int hsa_system_get_info(int attribute, void *value);
#pragma GCC visibility pop

#define HSA_NOT_INITIALIZED 0x100b
#define HIP_NO_BINARY_FOR_GPU 209

static struct cuda_api cuda;
static struct hip_api platform;
static int release;
static const char *architecture;
static _Atomic bool started;
static _Thread_local int current_device, last_error;

static int driver_copy(void *to, const void *from, size_t bytes, api_copy_kind kind,
                       api_stream stream)
{
    return kind == HIP_COPY_ANY ? cuda.stream_copy(to, (void *)from, bytes, stream)
                                : API_INVALID_VALUE;
}

__attribute__((constructor)) static void runtime_load(void)
{
    const char *version = getenv("SIMULATED_HIP_VERSION");
    uint64_t number = 603;
    struct cuda_extra unused;
    if ((version && !text_to_number(version, 9999, &number)) || !cuda_extra_load(&cuda, &unused)) {
        fputs("the HIP stand-in needs libcuda.so.1, and a SIMULATED_HIP_VERSION such as 603\n",
              stderr);
        abort();
    }
    release = HIP_RELEASE((int)number / 100, (int)number % 100);
    architecture = getenv("SIMULATED_HIP_ARCHITECTURE");
    architecture = architecture ? architecture : "gfx942";

    memcpy(&platform, &cuda, offsetof(struct hip_api, error_name)); /* API_SHARED_MEMBERS */
    platform.pointer_attributes = cuda.pointer_attributes;
    platform.stream_copy = driver_copy;
    if (nvidia_platform_adopt)
        nvidia_platform_adopt(&platform);
}

static bool is_rocm5(void)
{
    return release < HIP_RELEASE(6, 0);
}

/* Any call starts the runtime. */
static int runtime_start(void)
{
    int error = started ? 0 : platform.init(0);
    started = !error;
    return error == API_NO_DEVICE && is_rocm5() ? API_INVALID_DEVICE : error;
}

static int error_keep(int error)
{
    if (error)
        last_error = error;
    return error;
}

/* HIP has no contexts: a call acts on the thread's device, and leaves CUDA's context alone. */
static int device_enter(void)
{
    static _Atomic(api_context) primaries[API_MAX_DEVICES];
    api_context primary = primaries[current_device];
    int error = runtime_start();
    if (!error && !primary && !(error = cuda.context_retain(&primary, current_device)))
        primaries[current_device] = primary;
    return error ? error : cuda.context_push(primary);
}

static int device_leave(int error)
{
    api_context popped = NULL;
    cuda.context_pop(&popped);
    return error;
}

#define RETURN(call)                                                                               \
    int failure = runtime_start();                                                                 \
    return error_keep(failure ? failure : (call))
#define RETURN_ON_DEVICE(call)                                                                     \
    int failure = device_enter();                                                                  \
    return error_keep(failure ? failure : device_leave(call))

/* Calls that AMD's runtime and the platform beneath agree on. */
#define PLAIN(symbol, member, parameters, arguments)                                               \
    int symbol parameters                                                                          \
    {                                                                                              \
        RETURN(platform.member arguments);                                                         \
    }
#define ON_DEVICE(symbol, member, parameters, arguments)                                           \
    int symbol parameters                                                                          \
    {                                                                                              \
        RETURN_ON_DEVICE(platform.member arguments);                                               \
    }

// clang-format off
PLAIN(hipInit, init, (unsigned flags), (flags))
PLAIN(hipGetDeviceCount, device_count, (int *count), (count))
PLAIN(hipDeviceGetName, device_name, (char *name, int size, int device), (name, size, device))
PLAIN(hipDeviceGetPCIBusId, device_pci_address, (char *to, int size, int device), (to, size, device))
PLAIN(hipDeviceTotalMem, device_memory, (size_t *bytes, int device), (bytes, device))
PLAIN(hipDeviceCanAccessPeer, device_reaches, (int *can, int device, int peer), (can, device, peer))
PLAIN(hipThreadExchangeStreamCaptureMode, capture_mode_exchange, (int *mode), (mode))
ON_DEVICE(hipMalloc, memory_alloc, (void **address, size_t bytes), (address, bytes))
ON_DEVICE(hipFree, memory_free, (void *address), (address))
ON_DEVICE(hipMemsetD8Async, memory_fill, (void *to, unsigned char value, size_t bytes, void *stream),
          (to, value, bytes, stream))
ON_DEVICE(hipMemGetInfo, memory_info, (size_t *available, size_t *total), (available, total))
ON_DEVICE(hipMemGetAddressRange, memory_range, (void **base, size_t *bytes, void *address),
          (base, bytes, address))
ON_DEVICE(hipHostRegister, host_register, (void *at, size_t bytes, unsigned flags), (at, bytes, flags))
ON_DEVICE(hipHostGetDevicePointer, host_address, (void **to, void *at, unsigned flags), (to, at, flags))
ON_DEVICE(hipHostUnregister, host_unregister, (void *at), (at))
ON_DEVICE(hipIpcGetMemHandle, ipc_export, (api_ipc_handle *handle, void *base), (handle, base))
ON_DEVICE(hipIpcCloseMemHandle, ipc_close, (void *base), (base))
ON_DEVICE(hipStreamCreateWithFlags, stream_create, (void **stream, unsigned flags), (stream, flags))
ON_DEVICE(hipStreamDestroy, stream_destroy, (void *stream), (stream))
ON_DEVICE(hipStreamQuery, stream_query, (void *stream), (stream))
ON_DEVICE(hipStreamSynchronize, stream_synchronize, (void *stream), (stream))
ON_DEVICE(hipMemcpyAsync, stream_copy, (void *to, const void *from, size_t bytes, int kind, void *stream),
          (to, from, bytes, kind, stream))
ON_DEVICE(hipStreamWaitEvent, stream_wait_event, (void *stream, void *event, unsigned flags),
          (stream, event, flags))
ON_DEVICE(hipEventCreateWithFlags, event_create, (void **event, unsigned flags), (event, flags))
ON_DEVICE(hipEventDestroy, event_destroy, (void *event), (event))
ON_DEVICE(hipEventRecord, event_record, (void *event, void *stream), (event, stream))
ON_DEVICE(hipEventQuery, event_query, (void *event), (event))
ON_DEVICE(hipStreamBeginCapture, capture_begin, (void *stream, int mode), (stream, mode))
ON_DEVICE(hipStreamEndCapture, capture_end, (void *stream, void **graph), (stream, graph))
ON_DEVICE(hipStreamGetCaptureInfo_v2, capture_describe,
          (void *stream, int *status, uint64_t *id, void **graph, void *const **last, size_t *count),
          (stream, status, id, graph, last, count))
ON_DEVICE(hipLaunchHostFunc, stream_call, (void *stream, void (*function)(void *), void *argument),
          (stream, function, argument))
ON_DEVICE(hipStreamUpdateCaptureDependencies, capture_follow,
          (void *stream, void **nodes, size_t count, unsigned flags), (stream, nodes, count, flags))
ON_DEVICE(hipGraphAddEventWaitNode, graph_add_wait,
          (void **node, void *graph, void *const *after, size_t count, void *event),
          (node, graph, after, count, event))
ON_DEVICE(hipGraphAddEventRecordNode, graph_add_record,
          (void **node, void *graph, void *const *after, size_t count, void *event),
          (node, graph, after, count, event))
ON_DEVICE(hipGraphAddDependencies, graph_add_edges,
          (void *graph, void *const *from, void *const *to, size_t count), (graph, from, to, count))
ON_DEVICE(hipGraphRemoveDependencies, graph_remove_edges,
          (void *graph, void *const *from, void *const *to, size_t count), (graph, from, to, count))
ON_DEVICE(hipGraphDestroy, graph_destroy, (void *graph), (graph))
ON_DEVICE(hipGraphInstantiateWithFlags, graph_instantiate,
          (void **executable, void *graph, unsigned long long flags), (executable, graph, flags))
ON_DEVICE(hipGraphRetainUserObject, graph_retain,
          (void *graph, void *object, unsigned count, unsigned flags), (graph, object, count, flags))
ON_DEVICE(hipGraphLaunch, executable_launch, (void *executable, void *stream), (executable, stream))
ON_DEVICE(hipGraphExecDestroy, executable_destroy, (void *executable), (executable))
ON_DEVICE(hipUserObjectCreate, object_create,
          (void **object, void *argument, void (*destroy)(void *), unsigned count, unsigned flags),
          (object, argument, destroy, count, flags))
ON_DEVICE(hipUserObjectRelease, object_release, (void *object, unsigned count), (object, count))
ON_DEVICE(hipModuleUnload, module_unload, (void *module), (module))
ON_DEVICE(hipModuleGetFunction, module_function, (void **function, void *module, const char *name),
          (function, module, name))
// clang-format on

int hsa_system_get_info(UNUSED int attribute, UNUSED void *value)
{
    return started ? 0 : HSA_NOT_INITIALIZED;
}

int hipRuntimeGetVersion(int *version)
{
    runtime_start();
    *version = release;
    return 0;
}

int hipGetLastError(void)
{
    int error = last_error;
    last_error = 0;
    return error;
}

/* The vendors number their errors alike. */
const char *hipGetErrorName(int error)
{
    const char *name = NULL;
    return !cuda.error_name(error, &name) && name ? name : "hipErrorUnknown";
}

static int device_check(int device)
{
    int count = 0;
    int error = platform.device_count(&count);
    return error || (device >= 0 && device < count) ? error : API_INVALID_DEVICE;
}

static int device_set(int device)
{
    int error = device_check(device);
    current_device = error ? current_device : device;
    return error;
}

int hipSetDevice(int device)
{
    RETURN(device_set(device));
}

static int peer_enable(int peer, unsigned flags)
{
    api_context context = NULL;
    int error = cuda.context_retain(&context, peer);
    return error ? error : cuda.context_enable_peer(context, flags);
}

int hipDeviceEnablePeerAccess(int peer, unsigned flags)
{
    RETURN_ON_DEVICE(peer_enable(peer, flags));
}

int hipGetDevice(int *device)
{
    *device = current_device;
    RETURN(0);
}

/* A serial number as text. So one device is two different GPUs to a CUDA rank and a HIP rank. */
static int uuid_read(api_uuid *uuid, int device)
{
    int error = platform.device_uuid(uuid, device);
    for (size_t i = 0; !error && i < sizeof uuid->bytes; i++)
        uuid->bytes[i] = "0123456789abcdef"[uuid->bytes[i] & 15];
    return error;
}

int hipDeviceGetUuid(api_uuid *uuid, int device)
{
    RETURN(uuid_read(uuid, device));
}

static int properties_read(char *properties, size_t bytes, size_t offset, int device)
{
    memset(properties, '?', bytes);
    snprintf(properties + offset, 256, "%s:sramecc+:xnack-", architecture);
    return device_check(device);
}

int hipDeviceGetAttribute(int *value, api_device_attribute attribute, int device)
{
    RETURN(attribute == HIP_DEVICE_PROCESSORS
               ? cuda.device_attribute(value, CUDA_DEVICE_PROCESSORS, device)
               : API_INVALID_VALUE);
}

/* NVIDIA's memory is coherent as it is. */
int hipExtMallocWithFlags(void **address, size_t bytes, unsigned flags)
{
    if (flags == HIP_MEMORY_FINE_GRAINED || (flags == HIP6_MEMORY_UNCACHED && !is_rocm5()))
        return hipMalloc(address, bytes);
    RETURN(API_INVALID_VALUE);
}

int hipGetDeviceProperties(api_properties *properties, int device)
{
    RETURN(properties_read(properties, HIP5_PROPERTIES_BYTES, HIP5_ARCHITECTURE_OFFSET, device));
}

int hipGetDevicePropertiesR0600(api_properties *properties, int device)
{
    RETURN(is_rocm5() ? API_NOT_SUPPORTED
                      : properties_read(properties, HIP6_PROPERTIES_BYTES, HIP6_ARCHITECTURE_OFFSET,
                                        device));
}

/* Writes the width that AMD's runtime does, and like it skips what it does not know. */
static int attribute_read(int attribute, void *value, void *address)
{
    uint64_t answer = 0;
    int error = platform.pointer_attributes(1, &attribute, &(void *){&answer}, address);
    if (attribute == HIP_POINTER_MEMORY_TYPE)
        *(uint32_t *)value = (uint32_t)answer - (answer && is_rocm5());
    else if (attribute == HIP_POINTER_BUFFER_ID || attribute == HIP_POINTER_DEVICE)
        *(uint32_t *)value = (uint32_t)answer;
    else if (attribute == HIP_POINTER_IS_MANAGED)
        *(bool *)value = answer;
    return error;
}

int hipDrvPointerGetAttributes(unsigned count, int *attributes, void **values, void *address)
{
    int error = address ? runtime_start() : API_INVALID_VALUE;
    for (unsigned i = 0; !error && i < count; i++)
        error = attribute_read(attributes[i], values[i], address);
    return error_keep(error);
}

int hipIpcOpenMemHandle(void **base, api_ipc_handle handle, unsigned flags)
{
    if (flags != (is_rocm5() ? HIP5_IPC_LAZY_PEER_ACCESS : HIP6_IPC_LAZY_PEER_ACCESS))
        return error_keep(API_INVALID_VALUE);
    RETURN_ON_DEVICE(platform.ipc_open(base, handle, CUDA_IPC_LAZY_PEER_ACCESS));
}

int hipGetStreamDeviceId(void *stream)
{
    api_context context = NULL;
    int device = -1;
    if (!cuda.stream_context(stream, &context) && !cuda.context_push(context))
        device_leave(cuda.context_device(&device));
    return device;
}

/* AMD's runtime would run the flag at once, and say nothing. */
static int capture_refuse(void *stream)
{
    int status = API_CAPTURE_STATUS_NONE;
    uint64_t id = 0;
    void *graph = NULL;
    void *const *last = NULL;
    size_t count = 0;
    int error = cuda.capture_describe(stream, &status, &id, &graph, &last, &count);
    return status == API_CAPTURE_STATUS_NONE ? error : CUDA_CAPTURE_UNSUPPORTED;
}

static int flag_write(void *stream, void *flag, uint32_t value, unsigned flags)
{
    int error = capture_refuse(stream);
    return error ? error : cuda.stream_write32(stream, flag, value, flags);
}

static int flag_wait(void *stream, void *flag, uint64_t value, unsigned flags)
{
    int error = capture_refuse(stream);
    return error ? error : cuda.stream_wait64(stream, flag, value, flags);
}

int hipStreamWriteValue32(void *stream, void *flag, uint32_t value, unsigned flags)
{
    RETURN_ON_DEVICE(flag_write(stream, flag, value, flags));
}

int hipStreamWaitValue64(void *stream, void *flag, uint64_t value, unsigned flags, uint64_t mask)
{
    RETURN_ON_DEVICE(mask == UINT64_MAX ? flag_wait(stream, flag, value, flags)
                                        : API_NOT_SUPPORTED);
}

static bool image_suits(const void *image)
{
    const Elf64_Ehdr *header = image;
    if (strncmp(image, ELFMAG, SELFMAG) != 0 || header->e_machine != EM_AMDGPU)
        return false;
    char target[64];
    int length = snprintf(target, sizeof target, "amdgcn-amd-amdhsa--%s", architecture);
    return memmem(image, header->e_shoff, target, (size_t)length);
}

static bool image_has(const void *image, const char *kernel)
{
    return memmem(image, ((const Elf64_Ehdr *)image)->e_shoff, kernel, strlen(kernel));
}

/* Takes only this architecture's code object, and runs the PTX of the same source in its place. */
int hipModuleLoadData(void **module, const void *image)
{
    if (!image_suits(image) || !kernel_image("ptx"))
        return error_keep(HIP_NO_BINARY_FOR_GPU);
    const char *ptx = image_has(image, direct_kernel_name(0))    ? "direct_ptx"
                      : image_has(image, experts_kernel_name(0)) ? "experts_ptx"
                                                                 : "ptx";
    RETURN_ON_DEVICE(platform.module_load(module, kernel_image(ptx)));
}

int hipModuleLaunchKernel(void *function, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z,
                          unsigned threads_x, unsigned threads_y, unsigned threads_z,
                          unsigned shared_bytes, void *stream, void **parameters, void **extra)
{
    if (parameters || !extra || (uintptr_t)extra[0] != API_LAUNCH_BUFFER ||
        (uintptr_t)extra[2] != API_LAUNCH_BUFFER_SIZE || (uintptr_t)extra[4] != HIP_LAUNCH_END ||
        (uint64_t)blocks_x * threads_x > UINT32_MAX)
        return error_keep(API_INVALID_VALUE);
    void *for_cuda[] = {extra[0], extra[1], extra[2], extra[3], (void *)CUDA_LAUNCH_END};
    RETURN_ON_DEVICE(platform.launch(function, blocks_x, blocks_y, blocks_z, threads_x, threads_y,
                                     threads_z, shared_bytes, stream, NULL, for_cuda));
}
