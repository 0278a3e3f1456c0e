/* What the loader (gpu.c) needs of each vendor's file. Private to this folder. */
#pragma once

#include "gpu/gpu.h"

struct gpu_backend {
    const struct gpu_driver *driver;
    const char *title;            /* "CUDA driver" */
    const char *const *libraries; /* best first, up to a NULL */
    const char *variable;         /* names a library to load instead, with no probe; may be NULL */
    /* Says why loading the library would be in vain. May be NULL. */
    coll_status (*probe)(struct error *err);
    /* Looks the functions up and calls none. One that is missing fails as not supported. */
    void (*bind)(void *library);
    /* Whether anyone in this process has initialized the library. Cheap, and does not do so. */
    bool (*started)(void);
    /* Initializes the library, and says why if colld cannot use it. */
    coll_status (*start)(struct error *err);
};

extern const struct gpu_backend gpu_cuda_backend, gpu_hip_backend;

/* Whether another vendor's driver is loaded, and knows the memory as pinned. */
bool gpu_pinned_by_another(enum gpu_vendor vendor, const void *pointer);
