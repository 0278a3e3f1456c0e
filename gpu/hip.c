/*
 * The driver table on AMD's HIP runtime. It follows HIP's headers and source, and has run only on
 * the stand-in in tests/support/simulated_gpu/hip, never on an AMD GPU.
 */
#include "gpu/backend.h"
#include "gpu/hip_api.h"
#include "gpu/program.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>

static struct hip_api api;
static struct gpu_driver driver;

/* HIP keeps each thread's last error, and the application would take ours for its own. */
static int error_take(int error)
{
    if (error && api.error_clear)
        api.error_clear();
    return error;
}

#define VENDOR_RESULT error_take
#define IS_ROCM5 (driver.version < HIP_RELEASE(6, 0))
#define VENDOR_LAUNCH_END HIP_LAUNCH_END
#define VENDOR_IPC_FLAGS (IS_ROCM5 ? HIP5_IPC_LAZY_PEER_ACCESS : HIP6_IPC_LAZY_PEER_ACCESS)
#include "gpu/shared.h"

static void *runtime;
static int (*hsa_system_info)(int attribute, void *value);

static const char *error_name(int error)
{
    return api.error_name ? api.error_name(error) : "an unknown HIP error";
}

static int device_describe(int device, struct gpu_info *info)
{
    _Alignas(8) char properties[HIP6_PROPERTIES_BYTES] = {0};
    int error = device_describe_shared(device, info);
    if (!error)
        error = CALL(device_properties, properties, device);
    int processors = 0;
    if (!error)
        error = CALL(device_attribute, &processors, HIP_DEVICE_PROCESSORS, device);
    info->processors = (uint32_t)processors;
    /* Such as "gfx90a:sramecc+:xnack-". The kernels are built for any setting of the features. */
    const char *name =
        properties + (IS_ROCM5 ? HIP5_ARCHITECTURE_OFFSET : HIP6_ARCHITECTURE_OFFSET);
    snprintf(info->architecture, sizeof info->architecture, "%.*s", (int)strcspn(name, ":"), name);

    /* A UUID is the GPU's serial number as text. GPUs that have none all say "XX". */
    if (memcmp(info->uuid, "XX", 3) == 0)
        memcpy(info->uuid, info->pci_address, GPU_UUID_BYTES);
    info->concurrent = true; /* The hardware schedules the queues of all processes together. */
    return error;
}

/* Plain memory is coherent with other GPUs only between kernels. */
static int memory_alloc_coherent(size_t bytes, void **pointer)
{
    return CALL(memory_alloc_with_flags, pointer, bytes,
                IS_ROCM5 ? HIP_MEMORY_FINE_GRAINED : HIP6_MEMORY_UNCACHED);
}

/* Every thread has one, which starts as device 0. */
static int device_current(void)
{
    int device = -1;
    return CALL(device_get, &device) ? -1 : device;
}

static int device_enable_peer(int peer)
{
    int error = peer >= 0 && peer == device_current() ? 0 : CALL(device_enable_peer, peer, 0);
    return error == API_PEER_ALREADY_ENABLED ? 0 : error;
}

/* In a scope, device is -1 if it was left as it was. */
static void device_restore(const struct gpu_scope *scope)
{
    if (scope->device >= 0)
        (void)CALL(device_set, scope->device);
}

static int enter(int device, struct gpu_scope *scope)
{
    int current = device_current();
    bool stays = device >= 0 && device == current;
    *scope = (struct gpu_scope){.device = stays ? -1 : current};
    int error = stays ? 0 : CALL(device_set, device);
    if (!error)
        error = capture_mode_relax(scope);
    if (error)
        device_restore(scope);
    return error;
}

static void leave(const struct gpu_scope *scope)
{
    capture_mode_restore(scope);
    device_restore(scope);
}

static void device_close(UNUSED int device)
{
}

/* The range is asked for apart, because its attribute cuts the size to 32 bits. */
static void allocation_describe(const void *pointer, struct gpu_pointer *found)
{
    static _Atomic uint64_t last_made_up = (uint64_t)1 << 63;
    void *base = NULL;
    if (CALL(memory_range, &base, &found->bytes, (void *)pointer)) {
        base = (void *)pointer;
        found->bytes = UINTPTR_MAX - (uintptr_t)pointer;
        found->exportable = false;
    }
    found->base = base;
    if (!found->id) { /* Without one, nobody could tell that an import is stale. */
        found->id = ++last_made_up;
        found->exportable = false;
    }
}

static void pointer_describe(const void *pointer, struct gpu_pointer *description)
{
    /* HIP writes values of several widths, and skips the attributes that it does not know. */
    uint64_t managed = 0;
    uint64_t exportable = 1;
    unsigned type = 0;
    struct gpu_pointer found = {.device = -1};
    api_pointer_attribute attributes[] = {HIP_POINTER_MEMORY_TYPE, HIP_POINTER_IS_MANAGED,
                                          HIP_POINTER_IS_EXPORTABLE, HIP_POINTER_DEVICE,
                                          HIP_POINTER_BUFFER_ID};
    void *values[] = {&type, &managed, &exportable, &found.device, &found.id};

    *description = (struct gpu_pointer){.memory = GPU_MEMORY_UNKNOWN, .device = -1};
    if (!pointer ||
        CALL(pointer_attributes, ARRAY_SIZE(attributes), attributes, values, (void *)pointer))
        return;
    if (managed || type == (IS_ROCM5 ? HIP5_MEMORY_DEVICE : HIP6_MEMORY_DEVICE)) {
        found.memory = managed ? GPU_MEMORY_MANAGED : GPU_MEMORY_DEVICE;
        found.exportable = exportable && !managed;
        allocation_describe(pointer, &found);
        *description = found;
    } else if (found.device >= 0) { /* ROCm 5 gives pinned and plain memory the same type. */
        description->memory = GPU_MEMORY_PINNED;
    }
}

static int stream_device(void *stream, int *device)
{
    if (stream_is_default(stream))
        return CALL(device_get, device);
    if (!api.stream_device)
        return API_NOT_SUPPORTED;
    *device = api.stream_device(stream);
    return error_take(*device < 0 ? API_INVALID_VALUE : 0);
}

static int stream_copy(void *stream, void *to, const void *from, size_t bytes)
{
    return CALL(stream_copy, to, from, bytes, HIP_COPY_ANY, stream);
}

/* Loaded at the first capture on a device, which is current, and kept: graphs refer to it. */
static struct gpu_program *flag_program(int device)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static struct gpu_program *programs[API_MAX_DEVICES];
    if (device >= API_MAX_DEVICES)
        return NULL;
    struct error ignored;
    pthread_mutex_lock(&lock);
    if (!programs[device])
        gpu_program_load(&driver, device, &programs[device], &ignored);
    struct gpu_program *program = programs[device];
    pthread_mutex_unlock(&lock);
    return program;
}

/* HIP would run its own stream flags at once and leave them out of the graph, so ours go in. */
static int flag_capture(void *stream, struct kernel_launch *kernel)
{
    int device = -1;
    struct gpu_scope scope;
    int error = stream_device(stream, &device);
    if (!error)
        error = enter(device, &scope);
    if (error)
        return error;
    struct gpu_program *program = flag_program(device);
    error = program ? gpu_program_launch(program, kernel, stream) : API_NOT_SUPPORTED;
    leave(&scope);
    return error;
}

static int stream_write32(void *stream, void *mapped, uint32_t value)
{
    uint64_t capture = 0;
    int error = stream ? capture_describe(stream, &capture, NULL) : 0;
    if (!capture)
        return error ? error : CALL(stream_write32, stream, mapped, value, 0);
    struct kernel_launch kernel;
    kernel_launch_prepare_write32(&kernel, mapped, value);
    return flag_capture(stream, &kernel);
}

static int stream_wait64(void *stream, void *mapped, uint64_t at_least)
{
    uint64_t capture = 0;
    int error = stream ? capture_describe(stream, &capture, NULL) : 0;
    if (!capture)
        return error ? error
                     : CALL(stream_wait64, stream, mapped, at_least, API_WAIT_AT_LEAST, UINT64_MAX);
    struct kernel_launch kernel;
    kernel_launch_prepare_wait64(&kernel, mapped, at_least);
    return flag_capture(stream, &kernel);
}

/* HIP loads all of a module's functions with it. */
static int module_function(void *module, const char *name, void **function)
{
    return CALL(module_function, function, module, name);
}

/* Not all supported runtimes can tell. */
static uint64_t stream_identify(UNUSED void *stream)
{
    return 0;
}

static struct gpu_driver driver = {
    .vendor = GPU_HIP,
    .name = "hip",
    .error_name = error_name,
    .device_describe = device_describe,
    .device_current = device_current,
    .device_enable_peer = device_enable_peer,
    .enter = enter,
    .leave = leave,
    .device_close = device_close,
    .pointer_describe = pointer_describe,
    .stream_device = stream_device,
    .memory_alloc_coherent = memory_alloc_coherent,
    .stream_copy = stream_copy,
    .stream_upload = stream_copy,
    .stream_write32 = stream_write32,
    .stream_wait64 = stream_wait64,
    .module_function = module_function,
    .stream_identify = stream_identify,
    SHARED_ENTRIES,
};

/* The runtime takes about 50 MB even where it finds no GPU. The second file is WSL's. */
static coll_status backend_probe(struct error *err)
{
    if (access("/dev/kfd", F_OK) && access("/dev/dxg", F_OK))
        return error_set(err, COLL_ERR_DEVICE, "there is no AMD GPU driver: /dev/kfd is missing");
    return COLL_OK;
}

static void backend_bind(void *library)
{
    HIP_SYMBOLS(BIND)
    runtime = library;
    hsa_system_info = (__typeof__(hsa_system_info))dlsym(library, "hsa_system_get_info");
}

/*
 * Any HIP call starts the runtime, so the question goes to the HSA library beneath it. Where there
 * is none, starting HIP needlessly is better than taking its memory for the host's.
 */
static bool backend_started(void)
{
    uint16_t hsa_major_version = 0;
    int count = 0;
    if (hsa_system_info && hsa_system_info(0, &hsa_major_version))
        return false;
    return !device_count(&count) && count > 0;
}

/* Asking for the version starts the runtime too, so this cannot be part of backend_bind(). */
static void release_adopt(void *library)
{
    if (driver.version || CALL(version, &driver.version) || IS_ROCM5)
        return;
    HIP6_SYMBOLS(BIND)
    /* Until then an executable graph does not hold its user objects, which would go too early. */
    if (driver.version < HIP_RELEASE(6, 2))
        api.object_create = NULL;
}

static coll_status backend_start(struct error *err)
{
    int error = CALL(init, 0);
    release_adopt(runtime);
    int count = 0;
    if (!error)
        error = device_count(&count);
    if (error == API_NO_DEVICE || error == API_INVALID_DEVICE || (!error && !count))
        return error_set(err, COLL_ERR_DEVICE, "the HIP runtime finds no GPU");
    if (error)
        return gpu_error(err, &driver, error, "initialize the HIP runtime");
    if (driver.version < HIP_RELEASE(5, 2) || driver.version >= HIP_RELEASE(8, 0))
        return error_set(
            err, COLL_ERR_DEVICE, "the HIP runtime is version %d.%d, but colld knows only 5.2 to 7",
            driver.version / HIP_RELEASE(1, 0), driver.version / HIP_RELEASE(0, 1) % 100);
    return COLL_OK;
}

const struct gpu_backend gpu_hip_backend = {
    .driver = &driver,
    .title = "HIP runtime",
    .libraries = (const char *const[]){"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5",
                                       "libamdhip64.so", "/opt/rocm/lib/libamdhip64.so", NULL},
    .variable = "COLL_HIP_LIBRARY",
    .probe = backend_probe,
    .bind = backend_bind,
    .started = backend_started,
    .start = backend_start,
};
