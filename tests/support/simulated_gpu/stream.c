/* Streams: each is a thread that runs its queue in order. */
#include "tests/support/simulated_gpu/simulator.h"

#include <signal.h>

struct list streams = {&streams, &streams};
static pthread_cond_t progress = PTHREAD_COND_INITIALIZER;
static uint64_t last_serial;

/* A queue runs its work in the order of submission, whatever the streams. These are the tails. */
static struct {
    struct mark hardware[MAX_QUEUES], copies;
    unsigned streams; /* so far, which get the hardware queues in turn */
} queues[MAX_GPUS];

static void *stream_run(void *argument)
{
    struct stream *stream = argument;
    pthread_mutex_lock(&simulator_lock);
    while (!stream->destroyed || !list_empty(&stream->queue)) {
        struct work *work = list_first(&stream->queue, struct work, node);
        if (!work) {
            pthread_cond_wait(&stream->filled, &simulator_lock);
            continue;
        }
        mark_wait(work->ahead);
        mark_wait(work->copy_ahead);
        work_run(work, stream->context ? stream->context->device : ANY_DEVICE);
        list_remove(&work->node);
        free(work);
        pthread_cond_broadcast(&progress);
    }
    list_remove(&stream->node);
    pthread_cond_destroy(&stream->filled);
    free(stream);
    pthread_mutex_unlock(&simulator_lock);
    return NULL;
}

struct stream *stream_create(struct context *context, bool blocking)
{
    static uint64_t last_id;
    struct stream *stream = simulator_alloc(sizeof *stream);
    *stream = (struct stream){.id = ++last_id, .context = context, .blocking = blocking};
    if (context && machine.queues)
        stream->hardware_queue =
            &queues[context->device].hardware[queues[context->device].streams++ % machine.queues];
    list_init(&stream->queue);
    list_append(&streams, &stream->node);
    pthread_cond_init(&stream->filled, NULL);

    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    sigdelset(&all, SIGSEGV); /* so that a sanitizer can report a kernel's stray access */
    pthread_sigmask(SIG_BLOCK, &all, &before);
    pthread_t thread;
    if (pthread_create(&thread, NULL, stream_run, stream) || pthread_detach(thread))
        abort();
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return stream;
}

void stream_destroy(struct stream *stream)
{
    stream->destroyed = true;
    pthread_cond_signal(&stream->filled);
}

static int stream_resolve_default(bool per_thread, struct stream **stream)
{
    static _Thread_local struct stream *own[MAX_GPUS];
    struct context *context = context_current();
    if (!context)
        return CUDA_INVALID_CONTEXT;
    struct stream **slot = per_thread ? &own[context->device] : &context->legacy;
    if (!*slot || (*slot)->context != context)
        *slot = stream_create(context, true);
    *stream = *slot;
    return 0;
}

int stream_resolve(api_stream handle, struct stream **stream)
{
    if ((uintptr_t)handle <= API_STREAM_PER_THREAD)
        return stream_resolve_default((uintptr_t)handle == API_STREAM_PER_THREAD, stream);
    list_for_each(struct stream, candidate, &streams, node) {
        if (candidate == handle && !candidate->destroyed) {
            *stream = candidate;
            return 0;
        }
    }
    return CUDA_INVALID_HANDLE;
}

struct mark stream_mark(const struct stream *stream)
{
    return (struct mark){stream->id, stream->last_serial};
}

/* Returns the work that is ahead of the stream's latest. */
static struct mark queue_enter(struct mark *tail, const struct stream *stream)
{
    struct mark ahead = *tail;
    *tail = stream_mark(stream);
    return ahead;
}

struct mark stream_append(struct stream *stream, const struct work *work)
{
    struct work *queued = simulator_alloc(sizeof *queued);
    *queued = *work;
    queued->serial = stream->last_serial = ++last_serial;
    if (stream->hardware_queue)
        queued->ahead = queue_enter(stream->hardware_queue, stream);
    if (work->leaves_gpu)
        queued->copy_ahead = queue_enter(&queues[stream->context->device].copies, stream);
    list_append(&stream->queue, &queued->node);
    pthread_cond_signal(&stream->filled);
    return stream_mark(stream);
}

struct mark stream_append_after(struct stream *stream, struct mark mark)
{
    if (mark_reached(mark))
        return stream_mark(stream);
    return stream_append(stream, &(struct work){.kind = WORK_AFTER, .after = mark});
}

/* The legacy stream and the blocking streams of its context wait for each other. */
static void stream_order_with_legacy(struct stream *stream)
{
    struct stream *legacy = stream->context->legacy;
    if (stream->blocking)
        stream_append_after(stream, stream_mark(legacy));
    if (stream != legacy)
        return;
    list_for_each(struct stream, other, &streams, node)
        if (other->blocking && other->context == stream->context)
            stream_append_after(legacy, stream_mark(other));
}

static void stream_await_room(const struct stream *stream)
{
    uint64_t count = 0;
    struct mark oldest = {0};
    list_for_each(struct work, work, &stream->queue, node)
        if (!count++)
            oldest = (struct mark){stream->id, work->serial};
    if (count >= machine.queue_depth)
        mark_wait(oldest);
}

int stream_submit(struct stream *stream, const struct work *work)
{
    if (stream->capture)
        return work ? capture_append(stream, work) : 0;
    int error = capture_forbid_legacy(stream);
    if (error)
        return error;
    if (machine.queue_depth)
        stream_await_room(stream);
    stream_order_with_legacy(stream);
    if (work)
        stream_append(stream, work);
    return 0;
}

static bool stream_busy_before(const struct stream *stream, uint64_t serial)
{
    const struct work *first = list_first(&stream->queue, struct work, node);
    return first && first->serial <= serial;
}

bool mark_reached(struct mark mark)
{
    if (!mark.stream)
        return true;
    list_for_each(struct stream, stream, &streams, node)
        if (stream->id == mark.stream)
            return !stream_busy_before(stream, mark.serial);
    return true;
}

int mark_wait(struct mark mark)
{
    while (!mark_reached(mark))
        pthread_cond_wait(&progress, &simulator_lock);
    return sticky_error;
}

static bool device_busy_before(int device, uint64_t serial)
{
    list_for_each(struct stream, stream, &streams, node)
        if (stream->context && stream->context->device == device &&
            stream_busy_before(stream, serial))
            return true;
    return false;
}

int device_wait(int device)
{
    for (uint64_t serial = last_serial; device_busy_before(device, serial);)
        pthread_cond_wait(&progress, &simulator_lock);
    return sticky_error;
}

static unsigned unmappers[MAX_GPUS];

int device_wait_to_unmap(int device)
{
    unmappers[device]++;
    int error = device_wait(device);
    unmappers[device]--;
    pthread_cond_broadcast(&progress);
    return error;
}

void launch_wait(void)
{
    while (unmappers[context_current()->device])
        pthread_cond_wait(&progress, &simulator_lock);
}

void mapping_wait(void)
{
    if (machine.mapping_waits)
        device_wait(context_current()->device);
}

int cuStreamCreate(api_stream *stream, unsigned flags)
{
    ENTER(NEEDS_CONTEXT);
    *stream = stream_create(context_current(), !(flags & API_STREAM_NON_BLOCKING));
    return 0;
}

int cuStreamDestroy_v2(api_stream handle)
{
    ENTER(NEEDS_INIT);
    struct stream *stream = NULL;
    if ((uintptr_t)handle <= API_STREAM_PER_THREAD || stream_resolve(handle, &stream))
        return CUDA_INVALID_HANDLE;
    int error = capture_forbid_stream(stream);
    if (!error)
        stream_destroy(stream);
    return error;
}

int cuStreamGetCtx(api_stream handle, api_context *context)
{
    ENTER(NEEDS_INIT);
    struct stream *stream = NULL;
    int error = stream_resolve(handle, &stream);
    if (!error)
        *context = stream->context;
    return error;
}

int cuStreamGetId(api_stream handle, unsigned long long *id)
{
    ENTER(NEEDS_INIT);
    struct stream *stream = NULL;
    int error = stream_resolve(handle, &stream);
    if (!error)
        *id = stream->id;
    return error;
}

static int stream_observe(api_stream handle, struct mark *mark)
{
    struct stream *stream = NULL;
    int error = stream_resolve(handle, &stream);
    if (!error)
        error = capture_forbid_stream(stream);
    if (!error && stream == stream->context->legacy)
        error = stream_submit(stream, NULL);
    if (!error)
        *mark = stream_mark(stream);
    return error;
}

int cuStreamQuery(api_stream handle)
{
    ENTER(NEEDS_HEALTH | NEEDS_NO_CAPTURE);
    struct mark mark;
    int error = stream_observe(handle, &mark);
    return error || mark_reached(mark) ? error : GPU_NOT_READY;
}

int cuStreamSynchronize(api_stream handle)
{
    ENTER(NEEDS_HEALTH | NEEDS_NO_CAPTURE);
    struct mark mark;
    int error = stream_observe(handle, &mark);
    return error ? error : mark_wait(mark);
}
