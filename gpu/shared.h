/*
 * The entries of the driver table that are the same for both vendors. Entries take no object, so
 * each vendor's file includes this one and gets its own copy. Before that it declares `driver`, and
 * defines `api`, its table of functions, VENDOR_LAUNCH_END, VENDOR_IPC_FLAGS, and VENDOR_RESULT(),
 * which sees every call's result.
 */
#pragma once

#include "gpu/api.h"
#include "gpu/backend.h"

#include <ctype.h>
#include <dlfcn.h>
#include <string.h>

#define CALL(member, ...) (api.member ? VENDOR_RESULT(api.member(__VA_ARGS__)) : API_NOT_SUPPORTED)
#define BIND(member, symbol) api.member = (__typeof__(api.member))dlsym(library, #symbol);

_Static_assert(sizeof(api_uuid) == GPU_UUID_BYTES, "a UUID is copied whole");
_Static_assert(sizeof(api_ipc_handle) == GPU_HANDLE_BYTES, "a handle is copied whole");

static int device_count(int *count)
{
    return CALL(device_count, count);
}

/* All but the architecture and concurrency. */
static int device_describe_shared(int device, struct gpu_info *info)
{
    *info = (struct gpu_info){0};
    api_uuid uuid = {0};
    size_t bytes = 0;
    int error = CALL(device_uuid, &uuid, device);
    if (!error)
        error = CALL(device_name, info->name, sizeof info->name - 1, device);
    if (!error)
        error = CALL(device_pci_address, info->pci_address, sizeof info->pci_address - 1, device);
    if (!error)
        error = CALL(device_memory, &bytes, device);
    for (char *digit = info->pci_address; *digit; digit++)
        *digit = (char)tolower((unsigned char)*digit); /* as sysfs and hwloc spell it */
    memcpy(info->uuid, &uuid, sizeof uuid);
    info->memory_bytes = bytes;
    return error;
}

static int device_reaches(int device, int peer, bool *reaches)
{
    int answer = device == peer; /* To the vendors a device is not its own peer. */
    int error = answer ? 0 : CALL(device_reaches, &answer, device, peer);
    *reaches = !error && answer;
    return error;
}

static int capture_mode_relax(struct gpu_scope *scope)
{
    scope->capture_mode = API_CAPTURE_MODE_RELAXED;
    return CALL(capture_mode_exchange, &scope->capture_mode);
}

static void capture_mode_restore(const struct gpu_scope *scope)
{
    api_capture_mode mode = scope->capture_mode;
    (void)CALL(capture_mode_exchange, &mode);
}

static int memory_alloc(size_t bytes, void **pointer)
{
    return CALL(memory_alloc, pointer, bytes);
}

static int memory_available(size_t *bytes)
{
    return CALL(memory_info, bytes, &(size_t){0});
}

static int memory_free(void *pointer)
{
    return pointer ? CALL(memory_free, pointer) : 0;
}

static int memory_fill(void *pointer, uint8_t value, size_t bytes, void *stream)
{
    return CALL(memory_fill, pointer, value, bytes, stream);
}

static int host_unregister(void *pointer)
{
    return CALL(host_unregister, pointer);
}

static int host_register(void *pointer, size_t bytes, void **mapped)
{
    int error = CALL(host_register, pointer, bytes, API_REGISTER_PORTABLE | API_REGISTER_MAPPED);
    /* Where HIP runs on CUDA, the two share their registrations. */
    if (error == API_ALREADY_REGISTERED && gpu_pinned_by_another(driver.vendor, pointer))
        return CALL(host_address, mapped, pointer, 0);
    if (error)
        return error;
    error = CALL(host_address, mapped, pointer, 0);
    if (error)
        host_unregister(pointer);
    return error;
}

static int ipc_export(void *base, uint8_t handle[GPU_HANDLE_BYTES])
{
    api_ipc_handle exported = {0}; /* The driver need not write every byte. */
    int error = CALL(ipc_export, &exported, base);
    memcpy(handle, &exported, sizeof exported);
    return error;
}

static int ipc_close(void *base)
{
    return CALL(ipc_close, base);
}

static int ipc_open(const uint8_t handle[GPU_HANDLE_BYTES], void **base, size_t *bytes)
{
    api_ipc_handle exported;
    memcpy(&exported, handle, sizeof exported);
    void *opened = NULL;
    int error = CALL(ipc_open, &opened, exported, VENDOR_IPC_FLAGS);
    if (error)
        return error;

    /* A small allocation may lie within a larger block, and the range may be the block's. */
    void *start = NULL;
    size_t size = 0;
    error = CALL(memory_range, &start, &size, opened);
    size_t offset = (uintptr_t)opened - (uintptr_t)start;
    if (error || offset >= size) {
        ipc_close(opened);
        return error ? error : API_INVALID_VALUE;
    }
    *base = opened;
    *bytes = size - offset;
    return 0;
}

static int stream_create(void **stream)
{
    return CALL(stream_create, stream, API_STREAM_NON_BLOCKING);
}

static int stream_destroy(void *stream)
{
    return stream ? CALL(stream_destroy, stream) : 0;
}

static int stream_query(void *stream)
{
    return CALL(stream_query, stream);
}

static int stream_synchronize(void *stream)
{
    return CALL(stream_synchronize, stream);
}

static bool stream_is_default(const void *stream)
{
    return (uintptr_t)stream <= API_STREAM_PER_THREAD;
}

static int stream_wait_event(void *stream, void *event)
{
    return CALL(stream_wait_event, stream, event, 0);
}

static int stream_call(void *stream, void (*function)(void *), void *argument)
{
    return CALL(stream_call, stream, function, argument);
}

static int event_create(void **event)
{
    return CALL(event_create, event, API_EVENT_NO_TIMING);
}

static int event_destroy(void *event)
{
    return event ? CALL(event_destroy, event) : 0;
}

static int event_record(void *event, void *stream)
{
    return CALL(event_record, event, stream);
}

static int event_query(void *event)
{
    return CALL(event_query, event);
}

struct capture_state {
    api_capture_status status;
    api_capture_id id;
    api_graph graph;
    const api_graph_node *last; /* what the stream's next operation will follow */
    size_t count;
};

static int capture_read(void *stream, struct capture_state *state)
{
    *state = (struct capture_state){.status = API_CAPTURE_STATUS_NONE};
    return CALL(capture_describe, stream, &state->status, &state->id, &state->graph, &state->last,
                &state->count);
}

static int capture_describe(void *stream, uint64_t *id, void **graph)
{
    struct capture_state state;
    int error = capture_read(stream, &state);
    bool active = !error && state.status == API_CAPTURE_STATUS_ACTIVE;
    *id = active ? state.id + 1 : 0; /* No vendor promises to start from 1. */
    if (graph)
        *graph = active ? state.graph : NULL;
    if (!error && !active && state.status != API_CAPTURE_STATUS_NONE)
        return API_CAPTURE_INVALIDATED;
    return error;
}

static int capture_wait_event(void *stream, void *event)
{
    struct capture_state state;
    api_graph_node wait = NULL;
    int error = capture_read(stream, &state);
    if (!error)
        error = CALL(graph_add_wait, &wait, state.graph, state.last, state.count, event);
    return error ? error : CALL(capture_follow, stream, &wait, 1, API_CAPTURE_SET_DEPENDENCIES);
}

static int capture_record_event(void *stream, void *event, struct gpu_record_node *record)
{
    struct capture_state state;
    int error = capture_read(stream, &state);
    if (error || state.count != 1)
        return error ? error : API_CAPTURE_INVALIDATED;
    api_graph_node before = record->after;
    record->after = state.last[0];
    if (!record->node)
        return CALL(graph_add_record, &record->node, state.graph, &record->after, 1, event);
    error = CALL(graph_remove_edges, state.graph, &before, &record->node, 1);
    return error ? error : CALL(graph_add_edges, state.graph, &record->after, &record->node, 1);
}

/* Lets a failed graph_on_release() give its object back without the caller being called. */
struct release_hook {
    void (*released)(void *);
    void *argument;
};

static void release_hook_run(void *argument)
{
    struct release_hook *hook = argument;
    if (hook->released)
        hook->released(hook->argument);
    free(hook);
}

static int graph_on_release(void *graph, void (*released)(void *), void *argument)
{
    struct release_hook *hook = malloc(sizeof *hook);
    if (!hook)
        return API_OUT_OF_MEMORY;
    *hook = (struct release_hook){released, argument};
    api_user_object object = NULL;
    int error = CALL(object_create, &object, hook, release_hook_run, 1, API_USER_OBJECT_NO_SYNC);
    if (error) {
        free(hook);
        return error;
    }
    error = CALL(graph_retain, graph, object, 1, API_USER_OBJECT_MOVE);
    if (error) {
        hook->released = NULL;
        (void)CALL(object_release, object, 1);
    }
    return error;
}

/* The strictest mode, and the one that PyTorch captures in. */
static int capture_begin(void *stream)
{
    return CALL(capture_begin, stream, API_CAPTURE_MODE_GLOBAL);
}

static int capture_end(void *stream, void **executable)
{
    api_graph graph = NULL;
    int error = CALL(capture_end, stream, &graph);
    if (error)
        return error;
    error = CALL(graph_instantiate, executable, graph, 0);
    (void)CALL(graph_destroy, graph);
    return error;
}

static int graph_launch(void *executable, void *stream)
{
    return CALL(executable_launch, executable, stream);
}

static int graph_destroy(void *executable)
{
    return executable ? CALL(executable_destroy, executable) : 0;
}

static int module_load(const void *image, void **module)
{
    return CALL(module_load, module, image);
}

static int module_unload(void *module)
{
    return module ? CALL(module_unload, module) : 0;
}

#define LAUNCH_EXTRA(argument, bytes)                                                              \
    ((void *[]){(void *)API_LAUNCH_BUFFER, argument, (void *)API_LAUNCH_BUFFER_SIZE, bytes,        \
                (void *)(uintptr_t)VENDOR_LAUNCH_END})

static int launch(void *function, unsigned blocks, unsigned threads, void *argument,
                  size_t argument_bytes, void *stream)
{
    return CALL(launch, function, blocks, 1, 1, threads, 1, 1, 0, stream, NULL,
                LAUNCH_EXTRA(argument, &argument_bytes));
}

#define SHARED_ENTRIES                                                                             \
    .device_count = device_count, .device_reaches = device_reaches, .memory_alloc = memory_alloc,  \
    .memory_free = memory_free, .memory_available = memory_available, .memory_fill = memory_fill,  \
    .host_register = host_register, .host_unregister = host_unregister, .ipc_export = ipc_export,  \
    .ipc_open = ipc_open, .ipc_close = ipc_close, .stream_create = stream_create,                  \
    .stream_destroy = stream_destroy, .stream_query = stream_query,                                \
    .stream_synchronize = stream_synchronize, .stream_wait_event = stream_wait_event,              \
    .stream_call = stream_call, .event_create = event_create, .event_destroy = event_destroy,      \
    .event_record = event_record, .event_query = event_query,                                      \
    .capture_describe = capture_describe, .graph_on_release = graph_on_release,                    \
    .capture_wait_event = capture_wait_event, .capture_record_event = capture_record_event,        \
    .capture_begin = capture_begin, .capture_end = capture_end, .graph_launch = graph_launch,      \
    .graph_destroy = graph_destroy, .module_load = module_load, .module_unload = module_unload,    \
    .launch = launch
