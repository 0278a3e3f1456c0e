/* Events: each remembers a point in a stream, or in a capture. */
#include "tests/support/simulated_gpu/simulator.h"

static _Atomic unsigned waits;

/* For tests. */
__attribute__((visibility("default"))) unsigned simulated_event_waits(void);
unsigned simulated_event_waits(void)
{
    return waits;
}

int cuEventCreate(api_event *handle, UNUSED unsigned flags)
{
    ENTER(NEEDS_CONTEXT);
    struct event *event = simulator_alloc(sizeof *event);
    event->context = context_current();
    *handle = event;
    return 0;
}

int cuEventDestroy_v2(api_event handle)
{
    ENTER(NEEDS_INIT);
    int error = handle ? 0 : CUDA_INVALID_HANDLE;
    free(handle);
    return error;
}

int cuEventRecord(api_event handle, api_stream stream_handle)
{
    ENTER(NEEDS_CONTEXT);
    struct event *event = handle;
    struct stream *stream = NULL;
    int error = stream_resolve(stream_handle, &stream);
    if (!error)
        error =
            event->context == stream->context ? stream_submit(stream, NULL) : CUDA_INVALID_HANDLE;
    if (error)
        return error;
    event->capture = stream->capture ? stream->capture->id : 0;
    event->mark = stream_mark(stream);
    event->clock = stream->clock;
    return 0;
}

int cuStreamWaitEvent(api_stream stream_handle, api_event handle, unsigned flags)
{
    ENTER(NEEDS_CONTEXT);
    const struct event *event = handle;
    struct stream *stream = NULL;
    int error = flags ? API_INVALID_VALUE : stream_resolve(stream_handle, &stream);
    waits++;
    if (error || (!event->capture && !event->mark.stream)) /* never recorded */
        return error;
    if (event->capture)
        return capture_follow(stream, event->capture, &event->clock);
    if (capture_forbid_stream(stream))
        return CUDA_CAPTURE_ISOLATION;
    return stream_submit(stream, &(struct work){.kind = WORK_AFTER, .after = event->mark});
}

int cuEventQuery(api_event handle)
{
    ENTER(NEEDS_HEALTH | NEEDS_NO_CAPTURE);
    const struct event *event = handle;
    if (event->capture)
        return CUDA_CAPTURED_EVENT;
    return mark_reached(event->mark) ? 0 : GPU_NOT_READY;
}

int cuEventSynchronize(api_event handle)
{
    ENTER(NEEDS_HEALTH | NEEDS_NO_CAPTURE);
    const struct event *event = handle;
    return event->capture ? CUDA_CAPTURED_EVENT : mark_wait(event->mark);
}
