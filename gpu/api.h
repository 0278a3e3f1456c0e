/*
 * The functions and constants that the CUDA driver and the HIP runtime have in common, in our own
 * names. cuda_api.h and hip_api.h give each vendor's symbols and additions.
 *
 * A test compiles these declarations with the vendors' own types in place of the ones below, and
 * requires each to equal the vendor's prototype.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifndef API_VENDOR_TYPES
typedef int api_result, api_device_attribute, api_pointer_attribute;
typedef int api_capture_mode, api_capture_status, api_copy_kind;
typedef void *api_address; /* to CUDA a 64-bit integer, which is passed in the same way */
typedef void *api_context, *api_stream, *api_event, *api_module, *api_function;
typedef void *api_graph, *api_graph_node, *api_executable, *api_user_object;
typedef uint64_t api_capture_id;
typedef struct {
    char bytes[16];
} api_uuid;
typedef struct {
    char bytes[64];
} api_ipc_handle;
#endif

#define API_MAX_DEVICES 256

enum {
    API_INVALID_VALUE = 1,
    API_OUT_OF_MEMORY = 2,
    API_NO_DEVICE = 100,
    API_INVALID_DEVICE = 101,
    API_PEER_ALREADY_ENABLED = 704,
    API_ALREADY_REGISTERED = 712,
    API_NOT_SUPPORTED = 801,
    API_CAPTURE_INVALIDATED = 901,
};

enum {
    API_REGISTER_PORTABLE = 1,
    API_REGISTER_MAPPED = 2,
    API_STREAM_NON_BLOCKING = 1,
    API_EVENT_NO_TIMING = 2,
    API_WAIT_AT_LEAST = 0,
    API_CAPTURE_MODE_GLOBAL = 0,
    API_CAPTURE_MODE_RELAXED = 2,
    API_CAPTURE_STATUS_NONE = 0,
    API_CAPTURE_STATUS_ACTIVE = 1,
    API_CAPTURE_SET_DEPENDENCIES = 1,
    API_USER_OBJECT_NO_SYNC = 1,
    API_USER_OBJECT_MOVE = 1,
    API_LAUNCH_BUFFER = 1,
    API_LAUNCH_BUFFER_SIZE = 2,
    API_STREAM_PER_THREAD = 2, /* the highest of the handles that stand for a default stream */
};

/* Members of each vendor's table of functions. A device's handle is its ordinal. */
#define API_SHARED_MEMBERS                                                                         \
    api_result (*init)(unsigned flags);                                                            \
    api_result (*version)(int *version);                                                           \
    api_result (*device_count)(int *count);                                                        \
    api_result (*device_name)(char *name, int size, int device);                                   \
    api_result (*device_uuid)(api_uuid * uuid, int device);                                        \
    api_result (*device_pci_address)(char *address, int size, int device);                         \
    api_result (*device_memory)(size_t *bytes, int device);                                        \
    api_result (*device_reaches)(int *reaches, int device, int peer);                              \
    api_result (*memory_alloc)(api_address * address, size_t bytes);                               \
    api_result (*memory_free)(api_address address);                                                \
    api_result (*memory_fill)(api_address address, unsigned char value, size_t bytes, api_stream); \
    api_result (*memory_info)(size_t *available, size_t *total);                                   \
    api_result (*memory_range)(api_address * base, size_t *bytes, api_address address);            \
    api_result (*host_register)(void *pointer, size_t bytes, unsigned flags);                      \
    api_result (*host_address)(api_address * address, void *pointer, unsigned flags);              \
    api_result (*host_unregister)(void *pointer);                                                  \
    api_result (*ipc_export)(api_ipc_handle * handle, api_address base);                           \
    api_result (*ipc_open)(api_address * base, api_ipc_handle handle, unsigned flags);             \
    api_result (*ipc_close)(api_address base);                                                     \
    api_result (*stream_create)(api_stream * stream, unsigned flags);                              \
    api_result (*stream_destroy)(api_stream);                                                      \
    api_result (*stream_query)(api_stream);                                                        \
    api_result (*stream_synchronize)(api_stream);                                                  \
    api_result (*stream_write32)(api_stream, api_address address, uint32_t value, unsigned flags); \
    api_result (*stream_wait_event)(api_stream, api_event, unsigned flags);                        \
    api_result (*stream_call)(api_stream, void (*function)(void *), void *argument);               \
    api_result (*event_create)(api_event * event, unsigned flags);                                 \
    api_result (*event_destroy)(api_event);                                                        \
    api_result (*event_record)(api_event, api_stream);                                             \
    api_result (*event_query)(api_event);                                                          \
    api_result (*capture_mode_exchange)(api_capture_mode * mode);                                  \
    api_result (*capture_begin)(api_stream, api_capture_mode);                                     \
    api_result (*capture_end)(api_stream, api_graph * graph);                                      \
    api_result (*capture_describe)(api_stream, api_capture_status * status, api_capture_id * id,   \
                                   api_graph * graph, const api_graph_node **last, size_t *count); \
    api_result (*capture_follow)(api_stream, api_graph_node * nodes, size_t count,                 \
                                 unsigned flags);                                                  \
    api_result (*graph_add_wait)(api_graph_node * node, api_graph, const api_graph_node *after,    \
                                 size_t count, api_event);                                         \
    api_result (*graph_add_record)(api_graph_node * node, api_graph, const api_graph_node *after,  \
                                   size_t count, api_event);                                       \
    api_result (*graph_add_edges)(api_graph, const api_graph_node *from, const api_graph_node *to, \
                                  size_t count);                                                   \
    api_result (*graph_remove_edges)(api_graph, const api_graph_node *from,                        \
                                     const api_graph_node *to, size_t count);                      \
    api_result (*graph_destroy)(api_graph);                                                        \
    api_result (*graph_instantiate)(api_executable * executable, api_graph,                        \
                                    unsigned long long flags);                                     \
    api_result (*graph_retain)(api_graph, api_user_object, unsigned count, unsigned flags);        \
    api_result (*executable_launch)(api_executable, api_stream);                                   \
    api_result (*executable_destroy)(api_executable);                                              \
    api_result (*object_create)(api_user_object * object, void *argument, void (*destroy)(void *), \
                                unsigned count, unsigned flags);                                   \
    api_result (*object_release)(api_user_object, unsigned count);                                 \
    api_result (*module_load)(api_module * module, const void *image);                             \
    api_result (*module_unload)(api_module);                                                       \
    api_result (*module_function)(api_function * function, api_module, const char *name);          \
    api_result (*launch)(api_function, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z,    \
                         unsigned threads_x, unsigned threads_y, unsigned threads_z,               \
                         unsigned shared_bytes, api_stream, void **parameters, void **extra);
