/* The driver table on NVIDIA's CUDA driver API. */
#include "gpu/backend.h"
#include "gpu/cuda_api.h"

#include <stdatomic.h>
#include <stdio.h>

static struct cuda_api api;
static struct gpu_driver driver;
#define VENDOR_LAUNCH_END CUDA_LAUNCH_END
#define VENDOR_IPC_FLAGS CUDA_IPC_LAZY_PEER_ACCESS
#define VENDOR_RESULT(error) (error)
#include "gpu/shared.h"

/* Before CUDA 11.7, stream flags need an option of the kernel module and cannot be captured. */
#define OLDEST_VERSION 11070
#define SMALL_UPLOAD_BYTES (64 * KIB)

static const char *error_name(int error)
{
    const char *name = NULL;
    return !CALL(error_name, error, &name) && name ? name : "an unknown CUDA error";
}

/* The driver does not say, but documents its default and the variable. */
static uint32_t queue_count(bool mps)
{
    const char *text = getenv("CUDA_DEVICE_MAX_CONNECTIONS");
    uint64_t count = text ? strtoul(text, NULL, 10) : 0;
    return (uint32_t)(count ? min_u64(count, 32) : mps ? 2 : 8);
}

static int device_describe(int device, struct gpu_info *info)
{
    int major = 0;
    int minor = 0;
    int processors = 0;
    int error = device_describe_shared(device, info);
    if (!error)
        error = CALL(device_attribute, &major, CUDA_DEVICE_MAJOR, device);
    if (!error)
        error = CALL(device_attribute, &minor, CUDA_DEVICE_MINOR, device);
    if (!error)
        error = CALL(device_attribute, &processors, CUDA_DEVICE_PROCESSORS, device);
    info->processors = (uint32_t)processors;
    snprintf(info->architecture, sizeof info->architecture, "sm_%d", major * 10 + minor);
    info->launches_early = major >= 9 && api.launch_with;

    /* Older drivers refuse the question. Assuming that processes take turns is always safe. */
    int mps = 0;
    info->concurrent = !CALL(device_attribute, &mps, CUDA_DEVICE_MPS_ENABLED, device) && mps;
    info->queues = queue_count(info->concurrent);
    return error;
}

static int device_current(void)
{
    int device = -1;
    return CALL(context_device, &device) ? -1 : device;
}

#include "gpu/cuda_virtual.h"

static _Atomic(api_context) retained[API_MAX_DEVICES];

static int primary_context(int device, api_context *context)
{
    if (device < 0 || device >= API_MAX_DEVICES)
        return API_INVALID_DEVICE;
    *context = atomic_load(&retained[device]);
    if (*context)
        return 0;
    int error = CALL(context_retain, context, device);
    /* Threads that race here get the same context, and keep one reference between them. */
    if (!error && atomic_exchange(&retained[device], *context))
        (void)CALL(context_release, device);
    return error;
}

static void device_close(int device)
{
    if (atomic_exchange(&retained[device], NULL))
        (void)CALL(context_release, device);
}

static int device_enable_peer(int peer)
{
    if (peer >= 0 && peer == device_current())
        return 0;
    api_context context = NULL;
    int error = primary_context(peer, &context);
    if (!error)
        error = CALL(context_enable_peer, context, 0);
    return error == API_PEER_ALREADY_ENABLED ? 0 : error;
}

/* In a scope, device is -1 if the context was left in place. */
static int context_switch(int device, struct gpu_scope *scope)
{
    scope->device = -1;
    int error = CALL(context_get, &scope->context);
    if (error || (scope->context && device >= 0 && device_current() == device))
        return error;
    api_context primary = NULL;
    error = primary_context(device, &primary);
    if (!error)
        error = CALL(context_set, primary);
    if (!error)
        scope->device = device;
    return error;
}

static void context_restore(const struct gpu_scope *scope)
{
    if (scope->device >= 0)
        (void)CALL(context_set, scope->context);
}

static int enter(int device, struct gpu_scope *scope)
{
    int error = context_switch(device, scope);
    if (!error)
        error = capture_mode_relax(scope);
    if (error)
        context_restore(scope);
    return error;
}

static void leave(const struct gpu_scope *scope)
{
    capture_mode_restore(scope);
    context_restore(scope);
}

static void pointer_describe(const void *pointer, struct gpu_pointer *description)
{
    /* The driver documents no width for its booleans, so they get room and start as zero. */
    uint64_t managed = 0;
    uint64_t exportable = 0;
    unsigned type = 0;
    struct gpu_pointer found = {0};
    api_pointer_attribute attributes[] = {
        CUDA_POINTER_MEMORY_TYPE, CUDA_POINTER_IS_MANAGED,  CUDA_POINTER_IS_EXPORTABLE,
        CUDA_POINTER_DEVICE,      CUDA_POINTER_RANGE_START, CUDA_POINTER_RANGE_SIZE,
        CUDA_POINTER_BUFFER_ID,
    };
    void *values[] = {&type,       &managed,     &exportable, &found.device,
                      &found.base, &found.bytes, &found.id};

    *description = (struct gpu_pointer){.memory = GPU_MEMORY_UNKNOWN, .device = -1};
    if (CALL(pointer_attributes, ARRAY_SIZE(attributes), attributes, values, (void *)pointer))
        return;
    if (managed || type == CUDA_MEMORY_DEVICE) {
        found.memory = managed ? GPU_MEMORY_MANAGED : GPU_MEMORY_DEVICE;
        found.is_virtual = !exportable && !managed && virtual_is_exportable(&found);
        found.exportable = (exportable && !managed) || found.is_virtual;
        *description = found;
    } else if (type == CUDA_MEMORY_HOST) {
        description->memory = GPU_MEMORY_PINNED;
    }
}

/* By way of the context, because cuStreamGetDevice is refused while the stream captures. */
static int stream_device(void *stream, int *device)
{
    if (stream_is_default(stream))
        return CALL(context_device, device);
    api_context context = NULL;
    int error = CALL(stream_context, stream, &context);
    if (!error)
        error = CALL(context_push, context);
    if (error)
        return error;
    error = CALL(context_device, device);
    (void)CALL(context_pop, &context);
    return error;
}

static uint64_t stream_identify(void *stream)
{
    unsigned long long id = 0;
    return CALL(stream_identify, stream, &id) ? 0 : id;
}

static int stream_copy(void *stream, void *to, const void *from, size_t bytes)
{
    return CALL(stream_copy, to, (void *)from, bytes, stream);
}

static int virtual_copy(void *stream, void *to, const void *from, size_t bytes)
{
    struct gpu_pointer target, source;
    pointer_describe(to, &target);
    pointer_describe(from, &source);
    if (target.memory != GPU_MEMORY_DEVICE || source.memory != GPU_MEMORY_DEVICE ||
        target.device == source.device)
        return stream_copy(stream, to, from, bytes);
    api_context contexts[2] = {NULL};
    return primary_context(target.device, &contexts[0])
               ?: primary_context(source.device, &contexts[1])
               ?: CALL(stream_copy_peer, to, contexts[0], (void *)from, contexts[1], bytes, stream);
}

static int stream_copy_two_rows(void *stream, char *to, const char *from, size_t width)
{
    struct cuda_rows rows = {.from = {.type = CUDA_MEMORY_ANY, .address = from, .pitch = width},
                             .to = {.type = CUDA_MEMORY_ANY, .address = to, .pitch = width},
                             .width = width,
                             .height = 2};
    return CALL(stream_copy_rows, &rows, stream);
}

/*
 * Driver 580 gives an upload of under 32 KiB to the compute engine, where it waits a millisecond
 * beside a busy process. One of two rows goes to a copy engine whatever its size.
 */
static int stream_upload(void *stream, void *to, const void *from, size_t bytes)
{
    if (bytes < 2 || bytes > SMALL_UPLOAD_BYTES)
        return stream_copy(stream, to, from, bytes);
    int error = stream_copy_two_rows(stream, to, from, bytes / 2);
    if (error || bytes % 2 == 0)
        return error;
    return stream_copy_two_rows(stream, (char *)to + bytes - 2, (const char *)from + bytes - 2, 1);
}

static int stream_write32(void *stream, void *mapped, uint32_t value)
{
    return CALL(stream_write32, stream, mapped, value, 0);
}

static int stream_wait64(void *stream, void *mapped, uint64_t at_least)
{
    return CALL(stream_wait64, stream, mapped, at_least, API_WAIT_AT_LEAST);
}

/* A function that is loaded lazily, at its first launch, can deadlock with a waiting stream. */
static int module_function(void *module, const char *name, void **function)
{
    int error = CALL(module_function, function, module, name);
    /* Drivers without this call load a function when it is looked up. */
    return !error && api.function_load ? api.function_load(*function) : error;
}

static int launch_early(void *function, unsigned blocks, unsigned threads, void *argument,
                        size_t argument_bytes, void *stream)
{
    struct cuda_launch_attribute early = {.id = CUDA_LAUNCH_EARLY, .value = 1};
    struct cuda_launch launch = {{blocks, 1, 1}, {threads, 1, 1}, 0, stream, &early, 1};
    return CALL(launch_with, &launch, function, NULL, LAUNCH_EXTRA(argument, &argument_bytes));
}

static int memory_open_to_nics(int device, void *pointer, bool *needs_flush)
{
    int ordering = 0, options = 0;
    int error = CALL(device_attribute, &ordering, CUDA_DEVICE_WRITES_ORDERING, device);
    *needs_flush = ordering < CUDA_ORDERED_FOR_OWNER;
    if (!error && *needs_flush)
        error = CALL(device_attribute, &options, CUDA_DEVICE_FLUSH_OPTIONS, device);
    if (!error && *needs_flush && !(options & CUDA_FLUSH_BY_HOST))
        return API_NOT_SUPPORTED;
    return error ? error : CALL(pointer_set, &(int){1}, CUDA_POINTER_SYNC_MEMOPS, pointer);
}

static int flush_nic_writes(void)
{
    return CALL(flush_nic_writes, CUDA_FLUSH_CURRENT_CONTEXT, CUDA_FLUSH_TO_OWNER);
}

static struct gpu_driver driver = {
    .vendor = GPU_CUDA,
    .name = "cuda",
    .error_name = error_name,
    .device_describe = device_describe,
    .device_current = device_current,
    .device_enable_peer = device_enable_peer,
    .enter = enter,
    .leave = leave,
    .device_close = device_close,
    .pointer_describe = pointer_describe,
    .stream_device = stream_device,
    .memory_alloc_coherent = memory_alloc,
    .memory_open_to_nics = memory_open_to_nics,
    .flush_nic_writes = flush_nic_writes,
    .virtual_alloc = virtual_alloc,
    .virtual_export = virtual_export,
    .virtual_import = virtual_import,
    .virtual_copy = virtual_copy,
    .virtual_unmap = virtual_unmap,
    .stream_copy = stream_copy,
    .stream_upload = stream_upload,
    .stream_write32 = stream_write32,
    .stream_wait64 = stream_wait64,
    .stream_identify = stream_identify,
    .module_function = module_function,
    .launch_early = launch_early,
    SHARED_ENTRIES,
};

static void backend_bind(void *library)
{
    CUDA_SYMBOLS(BIND)
    (void)CALL(version, &driver.version);
}

static bool backend_started(void)
{
    int count = 0;
    return !device_count(&count) && count > 0;
}

static coll_status backend_start(struct error *err)
{
    int error = CALL(init, 0);
    if (error == API_NO_DEVICE || (!error && !backend_started()))
        return error_set(err, COLL_ERR_DEVICE, "the CUDA driver finds no GPU");
    if (error)
        return gpu_error(err, &driver, error, "initialize the CUDA driver");
    if (driver.version < OLDEST_VERSION)
        return error_set(err, COLL_ERR_DEVICE,
                         "the NVIDIA driver offers CUDA %d.%d, but stream flags need 11.7: "
                         "install driver 515 or later",
                         driver.version / 1000, driver.version % 1000 / 10);
    return COLL_OK;
}

const struct gpu_backend gpu_cuda_backend = {
    .driver = &driver,
    .title = "CUDA driver",
    .libraries = (const char *const[]){"libcuda.so.1", NULL},
    .bind = backend_bind,
    .started = backend_started,
    .start = backend_start,
};
