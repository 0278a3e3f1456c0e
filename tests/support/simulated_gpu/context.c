/* What every call checks first, and each thread's stack of contexts. */
#include "tests/support/simulated_gpu/simulator.h"

#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>

#define MAX_DEPTH 16

pthread_mutex_t simulator_lock = PTHREAD_MUTEX_INITIALIZER;
bool simulator_started;
int sticky_error;

static struct context primaries[MAX_GPUS];
static _Thread_local struct context *stack[MAX_DEPTH];
static _Thread_local unsigned depth;

int simulator_enter(unsigned needs)
{
    pthread_mutex_lock(&simulator_lock);
    if (!simulator_started)
        return CUDA_NOT_INITIALIZED;
    if ((needs & NEEDS_CONTEXT) == NEEDS_CONTEXT && !depth)
        return CUDA_INVALID_CONTEXT;
    if ((needs & NEEDS_HEALTH) && sticky_error)
        return sticky_error;
    return needs & NEEDS_NO_CAPTURE ? capture_forbid_unsafe() : 0;
}

void simulator_leave(UNUSED const int *entered)
{
    pthread_mutex_unlock(&simulator_lock);
}

void simulator_trap(const char *format, ...)
{
    char text[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "simulated GPU in process %d: %s\n", getpid(), text);
    sticky_error = CUDA_ILLEGAL_ADDRESS;
}

void simulator_log(const char *format, ...)
{
    const char *path = getenv("SIMULATED_LOG");
    CLEANUP(close_fd)
    int fd = path ? open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600) : -1;
    if (fd < 0)
        return;
    char text[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    dprintf(fd, "%d %s\n", getpid(), text);
}

void *simulator_alloc(size_t bytes)
{
    void *memory = calloc(1, bytes);
    if (!memory)
        abort();
    return memory;
}

struct context *context_current(void)
{
    return depth ? stack[depth - 1] : NULL;
}

static int context_check(int device)
{
    if (!device_exists(device))
        return API_INVALID_DEVICE;
    return machine.refuse_context ? CUDA_DEVICE_UNAVAILABLE : 0;
}

static struct context *context_open(struct context *context, int device)
{
    if (!context->legacy) {
        context->device = device;
        context->legacy = stream_create(context, false);
    }
    return context;
}

static int context_push(struct context *context)
{
    if (!context || depth == MAX_DEPTH)
        return API_INVALID_VALUE;
    stack[depth++] = context;
    return 0;
}

int cuDevicePrimaryCtxRetain(api_context *primary, int device)
{
    ENTER(NEEDS_HEALTH);
    int error = context_check(device);
    if (error)
        return error;
    *primary = context_open(&primaries[device], device);
    if (!primaries[device].references++)
        simulator_log("opens GPU %d", machine.physical_ids[device]);
    return 0;
}

static void primary_reset(struct context *context)
{
    int device = context->device;
    device_wait(device);
    list_for_each(struct stream, stream, &streams, node)
        if (stream->context == context)
            stream_destroy(stream);
    context->legacy = NULL;
    list_for_each(struct region, region, &regions, node)
        if (region->device == device && region->kind != REGION_RESERVED && !region->reservation)
            region_destroy(region);
    machine.enabled_peers[device] = 0;
    for (int other = 0; other < machine.device_count; other++)
        machine.enabled_peers[other] &= ~(1U << device);
    simulator_log("closes GPU %d", machine.physical_ids[device]);
}

int cuDevicePrimaryCtxRelease_v2(int device)
{
    ENTER(NEEDS_INIT);
    if (!device_exists(device) || !primaries[device].references)
        return CUDA_INVALID_CONTEXT;
    if (!--primaries[device].references)
        primary_reset(&primaries[device]);
    return 0;
}

int cuCtxCreate_v2(api_context *context, UNUSED unsigned flags, int device)
{
    ENTER(NEEDS_HEALTH);
    int error = context_check(device);
    if (error)
        return error;
    *context = context_open(simulator_alloc(sizeof(struct context)), device);
    return context_push(*context);
}

int cuCtxDestroy_v2(api_context context)
{
    ENTER(NEEDS_INIT);
    if (!context)
        return API_INVALID_VALUE;
    depth -= context == context_current();
    return 0;
}

int cuCtxGetCurrent(api_context *current)
{
    ENTER(NEEDS_INIT);
    *current = context_current();
    return 0;
}

int cuCtxSetCurrent(api_context context)
{
    ENTER(NEEDS_INIT);
    depth -= depth > 0;
    return context ? context_push(context) : 0;
}

int cuCtxPushCurrent_v2(api_context context)
{
    ENTER(NEEDS_INIT);
    return context_push(context);
}

int cuCtxPopCurrent_v2(api_context *popped)
{
    ENTER(NEEDS_INIT);
    if (!depth)
        return CUDA_INVALID_CONTEXT;
    if (popped)
        *popped = context_current();
    depth--;
    return 0;
}

int cuCtxGetDevice(int *device)
{
    ENTER(NEEDS_INIT);
    if (!depth)
        return CUDA_INVALID_CONTEXT;
    *device = context_current()->device;
    return 0;
}

int cuCtxEnablePeerAccess(api_context peer, unsigned flags)
{
    ENTER(NEEDS_CONTEXT);
    if (!peer || flags)
        return API_INVALID_VALUE;
    int device = context_current()->device;
    int other = ((struct context *)peer)->device;
    if (!machine.peer_access || other == device)
        return CUDA_PEER_ACCESS_UNSUPPORTED;
    if (machine.enabled_peers[device] >> other & 1)
        return API_PEER_ALREADY_ENABLED;
    machine.enabled_peers[device] |= 1U << other;
    return 0;
}

int cuCtxSynchronize(void)
{
    ENTER(NEEDS_CONTEXT);
    int error = capture_forbid_context(context_current());
    return error ? error : device_wait(context_current()->device);
}
