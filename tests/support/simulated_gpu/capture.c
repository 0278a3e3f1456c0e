/*
 * Stream capture and its rules. Each stream in a capture is a lane of the graph, and a vector clock
 * tells what it is ordered after, and so whether every lane was joined again.
 */
#include "tests/support/simulated_gpu/simulator.h"

static struct list captures = {&captures, &captures};
static _Thread_local int thread_mode = API_CAPTURE_MODE_GLOBAL;

static int capture_invalidate(struct graph *capture, int error)
{
    capture->invalidated = true;
    return error;
}

int capture_forbid_unsafe(void)
{
    int error = 0;
    list_for_each(struct graph, capture, &captures, node) {
        if (thread_mode == API_CAPTURE_MODE_RELAXED || capture->mode == API_CAPTURE_MODE_RELAXED)
            continue;
        if (pthread_equal(capture->thread, pthread_self()) ||
            (thread_mode == API_CAPTURE_MODE_GLOBAL && capture->mode == API_CAPTURE_MODE_GLOBAL))
            error = capture_invalidate(capture, CUDA_CAPTURE_UNSUPPORTED);
    }
    return error;
}

int capture_forbid_stream(struct stream *stream)
{
    return stream->capture ? capture_invalidate(stream->capture, CUDA_CAPTURE_UNSUPPORTED) : 0;
}

int capture_forbid_context(const struct context *context)
{
    list_for_each(struct stream, stream, &streams, node)
        if (stream->context == context && stream->capture)
            return capture_forbid_stream(stream);
    return 0;
}

/* The capture that work on this stream would implicitly wait for. */
static struct graph *capture_implicit(const struct stream *stream)
{
    if (stream != stream->context->legacy)
        return NULL;
    list_for_each(struct stream, other, &streams, node)
        if (other->context == stream->context && other->blocking && other->capture)
            return other->capture;
    return NULL;
}

int capture_forbid_legacy(const struct stream *stream)
{
    struct graph *capture = capture_implicit(stream);
    return capture ? capture_invalidate(capture, CUDA_CAPTURE_IMPLICIT) : 0;
}

int capture_append(struct stream *stream, const struct work *work)
{
    if (stream->capture->invalidated)
        return API_CAPTURE_INVALIDATED;
    graph_append(stream->capture, stream->lane, work);
    stream->clock.lanes[stream->lane] = stream->capture->work_count;
    return 0;
}

static int capture_join(struct graph *capture, struct stream *stream)
{
    if (stream == stream->context->legacy)
        return capture_invalidate(capture, CUDA_CAPTURE_IMPLICIT);
    if (capture->lane_count == MAX_LANES)
        return capture_invalidate(capture, API_NOT_SUPPORTED);
    stream->capture = capture;
    stream->lane = capture->lane_count++;
    capture->contexts[stream->lane] = stream->context;
    stream->clock = (struct clock){0};
    return 0;
}

static struct graph *capture_find(uint64_t id)
{
    list_for_each(struct graph, capture, &captures, node)
        if (capture->id == id)
            return capture;
    return NULL;
}

int capture_follow(struct stream *stream, uint64_t id, const struct clock *clock)
{
    struct graph *capture = capture_find(id);
    if (!capture)
        return API_INVALID_VALUE;
    if (stream->capture && stream->capture != capture)
        return capture_invalidate(stream->capture, capture_invalidate(capture, CUDA_CAPTURE_MERGE));
    int error = stream->capture ? 0 : capture_join(capture, stream);
    for (unsigned lane = 0; !error && lane < capture->lane_count; lane++) {
        if (clock->lanes[lane] <= stream->clock.lanes[lane])
            continue;
        struct work after = {.kind = WORK_AFTER, .after.serial = clock->lanes[lane]};
        graph_append(capture, stream->lane, &after);
        stream->clock.lanes[lane] = clock->lanes[lane];
    }
    return error;
}

int cuThreadExchangeStreamCaptureMode(int *mode)
{
    ENTER(NEEDS_INIT);
    int previous = thread_mode;
    if (*mode < API_CAPTURE_MODE_GLOBAL || *mode > API_CAPTURE_MODE_RELAXED)
        return API_INVALID_VALUE;
    thread_mode = *mode;
    *mode = previous;
    return 0;
}

int cuStreamBeginCapture_v2(api_stream handle, int mode)
{
    ENTER(NEEDS_CONTEXT);
    struct stream *stream = NULL;
    int error = stream_resolve(handle, &stream);
    if (error)
        return error;
    if (stream->capture || stream == stream->context->legacy)
        return stream->capture ? CUDA_ILLEGAL_STATE : CUDA_CAPTURE_UNSUPPORTED;
    struct graph *capture = graph_create();
    capture->thread = pthread_self();
    capture->mode = mode;
    list_append(&captures, &capture->node);
    return capture_join(capture, stream);
}

static int capture_finish(const struct stream *origin)
{
    struct graph *capture = origin->capture;
    int error = 0;
    list_for_each(struct stream, stream, &streams, node) {
        if (stream->capture != capture)
            continue;
        if (stream->clock.lanes[stream->lane] > origin->clock.lanes[stream->lane])
            error = CUDA_CAPTURE_UNJOINED;
        stream->capture = NULL;
    }
    list_remove(&capture->node);
    return capture->invalidated ? API_CAPTURE_INVALIDATED : error;
}

int cuStreamEndCapture(api_stream handle, api_graph *graph)
{
    ENTER(NEEDS_INIT);
    *graph = NULL;
    struct stream *stream = NULL;
    int error = stream_resolve(handle, &stream);
    if (error || !stream->capture)
        return error ? error : CUDA_ILLEGAL_STATE;
    struct graph *capture = stream->capture;
    if (stream->lane)
        return capture_invalidate(capture, CUDA_CAPTURE_UNMATCHED);
    if (capture->mode != API_CAPTURE_MODE_RELAXED &&
        !pthread_equal(capture->thread, pthread_self()))
        return capture_invalidate(capture, CUDA_CAPTURE_WRONG_THREAD);
    error = capture_finish(stream);
    if (error)
        graph_free(capture);
    else
        *graph = capture;
    return error;
}

int cuStreamGetCaptureInfo_v2(api_stream handle, int *status, api_capture_id *id, api_graph *graph,
                              const api_graph_node **last, size_t *count)
{
    ENTER(NEEDS_INIT);
    struct stream *stream = NULL;
    int error = stream_resolve(handle, &stream);
    if (error || capture_implicit(stream))
        return error ? error : CUDA_CAPTURE_IMPLICIT;
    struct graph *capture = stream->capture;
    if (!capture || capture->invalidated) {
        *status = capture ? CUDA_CAPTURE_STATUS_INVALIDATED : API_CAPTURE_STATUS_NONE;
        return 0;
    }
    *status = API_CAPTURE_STATUS_ACTIVE;
    if (id)
        *id = capture->id;
    if (graph)
        *graph = capture;
    static _Thread_local api_graph_node point;
    if (last) {
        point = node_add(capture, (struct node){.clock = stream->clock});
        *last = &point;
    }
    if (count)
        *count = capture->work_count > 0;
    return 0;
}
