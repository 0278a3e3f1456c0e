#include "libclient/gpu/capture.h"

#include "libclient/gpu/replay_order.h"
#include "libclient/gpu/sync_points.h"

struct captured_op_queue {
    struct list node;
    struct op_queue *op_queue;
    struct gpu_record_node record;
    const struct call *arrived; /* its last call in the group that is being enqueued, or NULL */
};

static void capture_drop(void *argument)
{
    struct capture *capture = argument;
    if (atomic_fetch_sub(&capture->owners, 1) == 1)
        free(capture);
}

static void capture_close(struct coll_comm *comm, struct capture *capture)
{
    DEVICE_GUARD(guard, capture->device);
    if (!guard.error && capture->event)
        guard.driver->event_destroy(capture->event);
    side_streams_clear(&capture->side_streams);
    list_for_each(struct captured_op_queue, entry, &capture->op_queues, node) {
        entry->op_queue->replay_order.graphs--;
        free(entry);
    }
    comm->streams.calls_in_graphs -= capture->calls;
    free(capture->sync_points);
    list_remove(&capture->node);
    capture_drop(capture);
}

void captures_sweep(struct coll_comm *comm)
{
    list_for_each(struct capture, capture, &comm->streams.captures, node) {
        if (capture->owners > 1)
            continue;
        for (uint32_t i = 0; i < capture->sync_point_count; i++) {
            Colld__Forget forget = COLLD__FORGET__INIT;
            forget.handle = comm->handle;
            forget.sync_point = capture->sync_points[i];
            client_send(comm->client, RPC(FORGET), &forget, NULL);
            sync_point_return(comm, forget.sync_point);
        }
        capture_close(comm, capture);
    }
}

void captures_clear(struct coll_comm *comm)
{
    list_for_each(struct capture, capture, &comm->streams.captures, node)
        capture_close(comm, capture);
}

static coll_status capture_new(struct call *call, uint64_t id, void *graph, struct capture **result,
                               struct error *err)
{
    const struct gpu_driver *driver = call->device->driver;
    struct capture *capture = malloc(sizeof *capture);
    if (!capture)
        return error_set(err, COLL_ERR_NO_MEMORY, "out of memory");
    *capture = (struct capture){.id = id, .owners = 2, .device = call->device, .graph = graph};
    list_init(&capture->op_queues);
    int error = driver->graph_on_release(graph, capture_drop, capture);
    if (error) {
        free(capture);
        return gpu_error(err, driver, error, "tie a call to its graph");
    }
    captures_sweep(call->comm);
    list_append(call->comm->streams.captures.next, &capture->node);
    *result = capture;
    return device_check(call->device, driver->event_create(&capture->event), "create an event",
                        err);
}

static struct captured_op_queue *capture_find_op_queue(const struct capture *capture,
                                                       const struct op_queue *op_queue)
{
    list_for_each(struct captured_op_queue, entry, &capture->op_queues, node)
        if (entry->op_queue == op_queue)
            return entry;
    return NULL;
}

static coll_status capture_add_op_queue(struct call *call, struct capture *capture,
                                        struct error *err)
{
    if (capture_find_op_queue(capture, call->op_queue))
        return COLL_OK;
    struct captured_op_queue *entry = calloc(1, sizeof *entry);
    if (!entry)
        return error_set(err, COLL_ERR_NO_MEMORY, "out of memory");
    entry->op_queue = call->op_queue;
    list_append(&capture->op_queues, &entry->node);
    return device_check(call->device, replay_order_add_graph(call), "order a graph's replays", err);
}

static coll_status capture_find(struct call *call, struct capture **result, struct error *err)
{
    const struct gpu_driver *driver = call->device->driver;
    void *stream = call->spec.stream, *graph;
    uint64_t id = 0;
    *result = NULL;
    int error = driver->capture_describe(stream, &id, &graph);
    if (error || !id)
        return device_check(call->device, error, "use the stream", err);
    list_for_each(struct capture, capture, &call->comm->streams.captures, node) {
        if (capture->id != id)
            continue;
        *result = capture;
        if (capture->stream && capture->stream != stream)
            error = driver->stream_wait_event(stream, capture->event);
        return device_check(call->device, error, "order calls in a graph", err);
    }
    return capture_new(call, id, graph, result, err);
}

coll_status capture_enter(struct call *call, struct capture **result, struct error *err)
{
    if (capture_find(call, result, err))
        return err->status;
    return *result ? capture_add_op_queue(call, *result, err) : COLL_OK;
}

int capture_arrive(struct call *call)
{
    struct captured_op_queue *entry = capture_find_op_queue(call->stream.capture, call->op_queue);
    const struct call *earlier = entry->arrived;
    entry->arrived = call;
    if (!earlier || earlier->spec.stream == call->spec.stream)
        return 0;
    return side_streams_join(&call->stream.capture->side_streams, earlier->device,
                             earlier->spec.stream, call->spec.stream);
}

int capture_pass(struct call *call)
{
    struct captured_op_queue *entry = capture_find_op_queue(call->stream.capture, call->op_queue);
    entry->arrived = NULL;
    return call->device->driver->capture_record_event(
        call->spec.stream, call->op_queue->replay_order.event, &entry->record);
}

/* A group's calls may end on several streams, so each end follows the one before. */
int capture_leave(struct call *call, struct capture *capture)
{
    const struct gpu_driver *driver = call->device->driver;
    void *stream = call->spec.stream;
    int error = 0;
    if (!capture->sync_points_taken && capture->stream != stream)
        error = driver->stream_wait_event(stream, capture->event);
    capture->sync_points_taken = 0;
    capture->stream = stream;
    return error ? error : driver->event_record(capture->event, stream);
}
