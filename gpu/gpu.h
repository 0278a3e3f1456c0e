/*
 * What colld needs of a GPU driver, for the daemon, the library and the tools alike. Drivers are
 * loaded at run time, so nothing links them and no vendor header is needed. A driver stays loaded,
 * and any thread may use it.
 *
 * Functions that return int return 0 or the vendor's error number. Those that take no device act
 * on the calling thread's current one.
 */
#pragma once

#include "base/error.h"

#define GPU_UUID_BYTES 16
#define GPU_HANDLE_BYTES 64
#define GPU_NOT_READY 600 /* from the query functions; both vendors use this number */

enum gpu_vendor { GPU_CUDA, GPU_HIP, GPU_VENDOR_COUNT };

struct gpu_info {
    uint8_t uuid[GPU_UUID_BYTES];
    char name[64];
    char pci_address[16];  /* "0000:3b:00.0" */
    char architecture[16]; /* "sm_90", "gfx942" */
    uint64_t memory_bytes;
    uint32_t processors;
    uint32_t queues;     /* in the hardware, which further streams share; 0 if unknown */
    bool launches_early; /* see launch_early() */
    bool concurrent;     /* this process's kernels run beside those of others, as under MPS */
};

enum gpu_memory {
    GPU_MEMORY_UNKNOWN, /* plain host memory */
    GPU_MEMORY_PINNED,  /* host memory that the driver knows */
    GPU_MEMORY_MANAGED,
    GPU_MEMORY_DEVICE,
};

struct gpu_pointer {
    enum gpu_memory memory;
    /* The rest is set for managed and device memory. */
    int device;
    /* The allocation. Where ranges are mapped side by side, CUDA gives the whole reservation, and
     * HIP the one range. */
    char *base;
    size_t bytes;
    uint64_t id;     /* never repeats in a process, unlike the address */
    bool exportable; /* ipc_export() takes it, or virtual_export(); either may still refuse */
    bool is_virtual; /* so it is the latter */
};

/* What enter() replaced. */
struct gpu_scope {
    void *context;
    int device;
    int capture_mode;
};

/* The one node by which a graph records an event, and the node that it follows. Starts as zero. */
struct gpu_record_node {
    void *node, *after;
};

struct gpu_driver {
    enum gpu_vendor vendor;
    const char *name; /* "cuda", "hip" */
    int version;
    const char *(*error_name)(int error);

    int (*device_count)(int *count);
    int (*device_describe)(int device, struct gpu_info *info); /* opens no context */
    int (*device_current)(void);                               /* -1 if the thread has none */
    int (*device_reaches)(int device, int peer, bool *reaches);
    /* Lets the current device use what this process allocates on another; 0 if it already may. */
    int (*device_enable_peer)(int peer);
    /*
     * Makes the device current until leave(). If it is not already, that means its primary
     * context, which is opened on first use and kept. In between, this thread may allocate and
     * register memory even while a stream captures.
     */
    int (*enter)(int device, struct gpu_scope *scope);
    void (*leave)(const struct gpu_scope *scope);
    /*
     * Gives up the context that enter() kept, with its peer access. No thread may be using it. HIP
     * has no context to give up.
     */
    void (*device_close)(int device);

    /* Needs no current device, and is cheap. Says GPU_MEMORY_UNKNOWN if the driver cannot tell. */
    void (*pointer_describe)(const void *pointer, struct gpu_pointer *description);
    int (*memory_alloc)(size_t bytes, void **pointer);
    /* Memory in which a running kernel sees what other GPUs write. */
    int (*memory_alloc_coherent)(size_t bytes, void **pointer);
    int (*memory_free)(void *pointer);
    int (*memory_available)(size_t *bytes);
    int (*memory_fill)(void *pointer, uint8_t value, size_t bytes, void *stream);
    /*
     * Readies an allocation for a NIC's reads and writes. Unless the GPU orders these by itself,
     * its kernels are sure to see a write only after flush_nic_writes(). Both are NULL on HIP.
     */
    int (*memory_open_to_nics)(int device, void *pointer, bool *needs_flush);
    int (*flush_nic_writes)(void);
    /* Pins host memory for every device; *mapped is its address for kernels and stream flags. */
    int (*host_register)(void *pointer, size_t bytes, void **mapped);
    int (*host_unregister)(void *pointer);
    int (*ipc_export)(void *base, uint8_t handle[GPU_HANDLE_BYTES]);
    /* *bytes is the size that the driver reports, not one that the exporter claims. */
    int (*ipc_open)(const uint8_t handle[GPU_HANDLE_BYTES], void **base, size_t *bytes);
    int (*ipc_close)(void *base);
    /*
     * memory_free(), host_unregister() and ipc_close() wait for all of the process's streams, and
     * hold up its launches meanwhile. CUDA's virtual memory is unmapped at once, whatever uses it.
     * It comes in whole pages of 2 MiB, and is shared through a descriptor, which keeps it alive.
     * All of these are NULL on HIP.
     */
    /* Fails unless all devices reach the current one, since a plain copy might then not move it. */
    int (*virtual_alloc)(size_t bytes, void **pointer);
    int (*virtual_export)(void *base, int *fd);
    /*
     * Maps it for the current device. If it `is_local`, it must be that one's memory, and is mapped
     * for its peers too. The driver refuses any size but the true one.
     */
    int (*virtual_import)(int fd, size_t bytes, bool is_local, void **base);
    /* As stream_copy(), but it also takes virtual memory between devices without peer access. */
    int (*virtual_copy)(void *stream, void *to, const void *from, size_t bytes);
    int (*virtual_unmap)(void *base, size_t bytes);

    int (*stream_create)(void **stream); /* does not synchronize with the default stream */
    int (*stream_destroy)(void *stream);
    int (*stream_query)(void *stream);
    int (*stream_synchronize)(void *stream);
    /* Works while it captures. A default stream's is the current device, and fails without one. */
    int (*stream_device)(void *stream, int *device);
    /* Never repeats in a process, unlike the handle. It is 0 if the driver cannot tell. */
    uint64_t (*stream_identify)(void *stream);
    int (*stream_copy)(void *stream, void *to, const void *from, size_t bytes); /* any to any */
    /* From pinned memory to the GPU, without waiting for other processes' time slices. */
    int (*stream_upload)(void *stream, void *to, const void *from, size_t bytes);
    /* Writes after all earlier work on the stream is visible. These two can be captured. */
    int (*stream_write32)(void *stream, void *mapped, uint32_t value);
    int (*stream_wait64)(void *stream, void *mapped, uint64_t at_least); /* both below 2^63 */
    int (*stream_wait_event)(void *stream, void *event);
    /* The function runs on a thread of the driver's, and must not call the driver. */
    int (*stream_call)(void *stream, void (*function)(void *), void *argument);

    int (*event_create)(void **event); /* without timing */
    int (*event_destroy)(void *event);
    int (*event_record)(void *event, void *stream);
    int (*event_query)(void *event);

    /* *id is 0 unless the stream captures, and then unique in the process. */
    int (*capture_describe)(void *stream, uint64_t *id, void **graph);
    /*
     * Calls released, on any thread, once the graph and all made from it are gone; never, if this
     * fails. It must not call the driver or block.
     */
    int (*graph_on_release)(void *graph, void (*released)(void *), void *argument);
    /*
     * These make each launch of the graph wait for, or record, an event outside it, as if the
     * launching thread did so. The second directly follows one operation on the stream. Called
     * again, it moves the record there: one node costs a replay far less than many.
     */
    int (*capture_wait_event)(void *stream, void *event);
    int (*capture_record_event)(void *stream, void *event, struct gpu_record_node *record);
    int (*capture_begin)(void *stream);
    int (*capture_end)(void *stream, void **executable); /* ends and instantiates */
    int (*graph_launch)(void *executable, void *stream);
    int (*graph_destroy)(void *executable);

    int (*module_load)(const void *image, void **module);
    int (*module_unload)(void *module);
    int (*module_function)(void *module, const char *name, void **function); /* fully loaded */
    int (*launch)(void *function, unsigned blocks, unsigned threads, void *argument,
                  size_t argument_bytes, void *stream);
    /*
     * CUDA's programmatic dependent launch. The kernel may start while the one before it on the
     * stream is ending, and must wait for that itself before it touches memory.
     */
    int (*launch_early)(void *function, unsigned blocks, unsigned threads, void *argument,
                        size_t argument_bytes, void *stream);
};

/* Loads and initializes a driver, once. Returns NULL and says why if it or its GPUs are missing. */
const struct gpu_driver *gpu_driver_load(enum gpu_vendor vendor, struct error *err);

/*
 * The driver that this process has itself loaded and initialized, or NULL. Never loads or
 * initializes one, and takes some tens of nanoseconds, so it may run on every call.
 */
const struct gpu_driver *gpu_driver_in_use(void);

/* Whether that has ever found one. */
bool gpu_driver_was_found(void);

/* Sets COLL_ERR_DEVICE or COLL_ERR_NO_MEMORY with "cannot <action>: <error name>". */
coll_status gpu_error(struct error *err, const struct gpu_driver *driver, int error,
                      const char *action);

/* "GPU-xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx" */
#define GPU_UUID_TEXT_SIZE 41
const char *gpu_uuid_format(char text[GPU_UUID_TEXT_SIZE], const uint8_t uuid[GPU_UUID_BYTES]);
