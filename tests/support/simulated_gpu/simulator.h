/*
 * A CUDA driver without a GPU, as strict as the real one is allowed to be. README.md says what it
 * models. One lock guards all state: entry points take it with ENTER, and everything declared here
 * expects it to be held.
 */
#pragma once

#include "base/list.h"
#include "gpu/gpu.h"
#include "kernels/arithmetic/recipe.h"
#include "kernels/launch/launch.h"
#include "tests/support/simulated_gpu/cuda_extra.h"

#include <pthread.h>

#pragma GCC visibility push(default)
#define X(member, symbol) __typeof__ (*((struct cuda_api *)0)->member)(symbol);
CUDA_SYMBOLS(X)
#undef X
#define X(member, symbol) __typeof__ (*((struct cuda_extra *)0)->member)(symbol);
CUDA_EXTRA_SYMBOLS(X)
#undef X
#pragma GCC visibility pop

#define MAX_GPUS 16
#define MAX_LANES 32 /* streams in one capture */
#define MAX_QUEUES 32

/* device.c */

struct machine {
    int device_count;
    unsigned direct_threads;
    unsigned queues;            /* of each GPU; 0 if each stream has its own */
    int physical_ids[MAX_GPUS]; /* by ordinal: the number that all processes know the GPU by */
    bool mps, peer_access, refuse_context, mapping_waits, stale_imports;
    uint32_t enabled_peers[MAX_GPUS]; /* bit n: this process lets the device use memory of n */
    uint64_t queue_depth;             /* of a stream, or 0 */
    uint64_t memory_bytes;
    char name[64];
};
extern struct machine machine;

bool device_exists(int device);

/* context.c */

struct context {
    int device;
    unsigned references; /* to a primary context */
    struct stream *legacy;
};

enum needs {
    NEEDS_INIT = 0,
    NEEDS_HEALTH = 1,     /* no sticky error */
    NEEDS_CONTEXT = 3,    /* that, and a current context */
    NEEDS_NO_CAPTURE = 4, /* a call that a capture forbids, depending on its mode */
};

extern pthread_mutex_t simulator_lock;
extern bool simulator_started;
extern int sticky_error;

int simulator_enter(unsigned needs);
void simulator_leave(const int *entered);
#define ENTER(needs)                                                                               \
    CLEANUP(simulator_leave) int entered = simulator_enter(needs);                                 \
    if (entered)                                                                                   \
    return entered

/* Says what the GPU tripped over, and fails all later work of this process. */
void simulator_trap(const char *format, ...) PRINTF_LIKE(1);
/* Adds a line to $SIMULATED_LOG. */
void simulator_log(const char *format, ...) PRINTF_LIKE(1);
/* Zeroed memory. The simulator does not outlive a failure to get it. */
void *simulator_alloc(size_t bytes);
struct context *context_current(void);

/* region.c */

enum region_kind {
    REGION_DEVICE,
    REGION_IMPORTED,
    REGION_POOLED,
    REGION_RESERVED,
    REGION_MAPPED, /* within a reserved one */
    REGION_MANAGED,
    REGION_PINNED,
    REGION_REGISTERED,
};

struct region {
    struct list node;
    enum region_kind kind;
    size_t offset; /* in the arena */
    size_t bytes;
    char *address; /* for the GPU */
    char *backing; /* for the simulator */
    uint64_t id;
    int device;
    uint32_t access;  /* bit n: kernels on device n may use it */
    int fd;           /* if it can be exported */
    bool is_imported; /* of any kind */
    uint64_t inode;   /* REGION_IMPORTED */
    unsigned opens;   /* REGION_IMPORTED */
    struct region *reservation;
};
extern struct list regions;

#define ANY_DEVICE (-1) /* copy engines reach every device */

bool arena_create(void);
bool arena_contains(const void *address);
/* Takes the lowest free addresses, for the current device. NULL if there are none. */
struct region *region_create(enum region_kind kind, size_t bytes, size_t alignment);
struct region *region_create_from(size_t offset, enum region_kind kind, size_t bytes,
                                  size_t alignment);
struct region *region_create_within(struct region *reservation, char *address, size_t bytes);
bool region_back(struct region *region, int fd);
void region_destroy(struct region *region);
/* The memory at a GPU address. */
struct region *region_find(const void *address);
/* Also finds registered memory by its host address. */
struct region *region_find_any(const void *address);
/* The region of this kind that starts at address. */
struct region *region_at(enum region_kind kind, const void *address);
/* Where the simulator finds the range. NULL unless the device may use all of it. */
char *region_translate(const void *address, size_t bytes, int device);

/* memory.c */

/* Poisoned memory of a device, as a memfd. -1 if it does not fit. */
int physical_create(int device, size_t bytes);
/* The physical id of the GPU whose memory a link in /proc leads to, or -1. */
int physical_identify(const char *link);

/* stream.c */

/* A point in a stream's work. It is reached when the work up to it is done. */
struct mark {
    uint64_t stream, serial;
};

enum work_kind {
    WORK_AFTER,
    WORK_EVENT /* only in a graph: waits for `to` */,
    WORK_COPY,
    WORK_FILL,
    WORK_WRITE,
    WORK_WAIT,
    WORK_KERNEL,
    WORK_CALL
};

struct work {
    struct list node;
    enum work_kind kind;
    uint64_t serial; /* rises through the process; in a graph, through the graph */
    unsigned lane;   /* in a graph */
    struct mark after;
    struct mark ahead, copy_ahead; /* in its hardware queue, and in the copy queue */
    void *to;
    const void *from;
    bool to_pageable, from_pageable;
    bool leaves_gpu; /* a copy to or from host or managed memory */
    size_t bytes;
    uint64_t value;
    void (*function)(void *); /* called with `to`, without the lock */
    struct kernel_launch launch;
};

/* By lane, the serial of the last captured work that something is ordered after. */
struct clock {
    uint64_t lanes[MAX_LANES];
};

struct stream {
    struct list node;
    uint64_t id;
    struct context *context;
    bool blocking; /* synchronizes with the legacy stream */
    bool destroyed;
    struct list queue; /* the running work stays first until it is done */
    uint64_t last_serial;
    struct mark *hardware_queue; /* the last work there, or NULL if it shares none */
    pthread_cond_t filled;
    struct graph *capture;
    unsigned lane;
    struct clock clock;
};
extern struct list streams;

struct stream *stream_create(struct context *context, bool blocking);
/* It goes when its work is done. */
void stream_destroy(struct stream *stream);
int stream_resolve(api_stream handle, struct stream **stream);
/* Queues a copy of the work, with no regard for captures or the legacy stream. */
struct mark stream_append(struct stream *stream, const struct work *work);
struct mark stream_append_after(struct stream *stream, struct mark mark);
/* Queues or captures a copy of the work, as a call does. With NULL, only orders the stream. */
int stream_submit(struct stream *stream, const struct work *work);
struct mark stream_mark(const struct stream *stream);
bool mark_reached(struct mark mark);
/* These give up the lock while they wait, and return the sticky error. */
int mark_wait(struct mark mark);
int device_wait(int device);
/* The first holds up the second, as the real driver does. */
int device_wait_to_unmap(int device);
void launch_wait(void);

/* For calls that map new memory. */
void mapping_wait(void);

/* event.c */

struct event {
    struct context *context;
    struct mark mark;
    uint64_t capture; /* its id, or 0 */
    struct clock clock;
};

/* work.c, module.c */

/* These give up the lock while they run. */
void work_run(struct work *work, int device);
void kernel_run(struct work *work, int device);
void direct_run(struct work *work, int device);
void experts_run(const char *name, struct work *work, int device);

/* capture.c */

struct user_object;

struct graph {
    struct list node; /* on the list of captures, while it is one */
    uint64_t id;
    struct list works;
    uint64_t work_count;
    unsigned lane_count;
    struct context *contexts[MAX_LANES];
    struct list nodes;
    struct user_object **objects;
    size_t object_count;
    pthread_t thread;
    int mode;
    bool invalidated;
};

/* Each returns an error, and invalidates the captures at fault, if the call is forbidden. */
int capture_forbid_unsafe(void);
int capture_forbid_context(const struct context *context);
int capture_forbid_stream(struct stream *stream);
int capture_forbid_legacy(const struct stream *stream);
int capture_append(struct stream *stream, const struct work *work);
/* Orders the stream after a captured event, joining its capture if need be. */
int capture_follow(struct stream *stream, uint64_t capture, const struct clock *clock);

/* node.c */

/* What a handle of a node stands for: a point in a capture, or an event node that follows one. */
struct node {
    struct list in_graph;
    enum { NODE_POINT, NODE_WAIT, NODE_RECORD } kind;
    struct clock clock;
    const struct node *after;
    struct event *event;
};

struct node *node_add(struct graph *graph, struct node node);

/* graph.c */

struct graph *graph_create(void);
void graph_append(struct graph *graph, unsigned lane, const struct work *work);
void graph_free(struct graph *graph);
