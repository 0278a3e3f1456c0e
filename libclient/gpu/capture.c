#include "libclient/gpu/capture.h"

#include "gpu/api.h"
#include "libclient/gpu/replay_order.h"
#include "libclient/gpu/sync_points.h"
#include "libclient/memory/import.h"

#include <search.h>

/* Far more than one communicator is ever being captured into at once. */
#define MOST_UNTIED_CAPTURES 32

struct captured_op_queue {
    struct list node;
    struct op_queue *op_queue;
    struct gpu_record_node record;
    /* Of the group that is being enqueued. */
    uint32_t sync_points_taken;
    const struct call *arrived; /* its last call so far, or NULL */
    struct sync_point *passed;  /* the last that a stream has passed, or NULL */
    void *passed_on;
};

/* Spares a sweep from walking all graphs while none has gone. */
static _Atomic uint64_t graphs_released;

static int capture_compare(const void *left, const void *right)
{
    const struct capture *a = left, *b = right;
    return (a->id > b->id) - (a->id < b->id);
}

static void capture_drop(struct capture *capture)
{
    if (atomic_fetch_sub(&capture->owners, 1) == 1)
        free(capture);
}

static void on_graph_released(void *capture)
{
    capture_drop(capture);
    graphs_released++;
}

static void op_queue_drop_graph(struct coll_comm *comm, struct op_queue *op_queue)
{
    struct replay_order *order = &op_queue->replay_order;
    for (order->graphs--; !order->graphs && order->sync_point_count;)
        sync_point_return(comm, order->sync_points[--order->sync_point_count]);
}

static void capture_close(struct coll_comm *comm, struct capture *capture)
{
    DEVICE_GUARD(guard, capture->device);
    if (!guard.error && capture->event)
        guard.driver->event_destroy(capture->event);
    side_streams_clear(&capture->side_streams);
    list_for_each(struct captured_op_queue, entry, &capture->op_queues, node) {
        if (capture->tied)
            op_queue_drop_graph(comm, entry->op_queue);
        free(entry);
    }
    comm->streams.calls_in_graphs -= capture->calls;
    comm->persistent_requests -= capture->request_count;
    for (uint32_t i = 0; i < capture->request_count; i++) {
        free(capture->requests[i].extents);
        for (int side = 0; side < SIDE_COUNT; side++)
            import_charge_drop(capture->requests[i].charges[side]);
    }
    free(capture->requests);
    tdelete(capture, &comm->streams.captures_by_id, capture_compare);
    list_remove(&capture->node);
    capture_drop(capture);
}

void captures_sweep(struct coll_comm *comm)
{
    uint64_t released = graphs_released;
    if (released == comm->streams.captures_swept)
        return;
    comm->streams.captures_swept = released;
    list_for_each(struct capture, capture, &comm->streams.captures, node) {
        if (capture->owners > 1)
            continue;
        for (uint32_t i = 0; i < capture->request_count; i++) {
            Colld__Forget forget = COLLD__FORGET__INIT;
            forget.handle = comm_handle(comm);
            forget.sync_point = capture->requests[i].request.sync_point;
            forget.id = capture->requests[i].request.id;
            client_send(comm->client, RPC(FORGET), &forget, NULL);
        }
        capture_close(comm, capture);
    }
}

void captures_clear(struct coll_comm *comm)
{
    list_for_each(struct capture, capture, &comm->streams.captures, node)
        capture_close(comm, capture);
    list_for_each(struct capture, capture, &comm->streams.untied_captures, node)
        capture_close(comm, capture);
}

/* The list has the latest first. */
static void untied_captures_trim(struct coll_comm *comm)
{
    uint32_t count = 0;
    list_for_each(struct capture, capture, &comm->streams.untied_captures, node)
        if (++count >= MOST_UNTIED_CAPTURES && capture->group_has_ended)
            capture_close(comm, capture);
}

coll_status capture_tie(struct call *call, struct error *err)
{
    struct capture *capture = call->stream.capture;
    if (capture->tied)
        return COLL_OK;
    int error = call->device->driver->graph_on_release(capture->graph, on_graph_released, capture);
    if (error)
        return gpu_error(err, call->device->driver, error, "tie a call to its graph");
    capture->tied = true;
    capture->owners++;
    list_remove(&capture->node);
    list_append(call->comm->streams.captures.next, &capture->node);
    return COLL_OK;
}

static coll_status capture_new(struct call *call, uint64_t id, void *graph, struct capture **result,
                               struct error *err)
{
    const struct gpu_driver *driver = call->device->driver;
    struct capture *capture = malloc(sizeof *capture);
    if (!capture)
        return error_set(err, COLL_ERR_NO_MEMORY, "out of memory");
    *capture = (struct capture){.id = id, .owners = 1, .device = call->device, .graph = graph};
    list_init(&capture->op_queues);
    captures_sweep(call->comm);
    untied_captures_trim(call->comm);
    list_append(call->comm->streams.untied_captures.next, &capture->node);
    if (!tsearch(capture, &call->comm->streams.captures_by_id, capture_compare))
        return error_set(err, COLL_ERR_NO_MEMORY, "out of memory");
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

bool capture_has_op_queue(const struct capture *capture, const struct op_queue *op_queue)
{
    return capture_find_op_queue(capture, op_queue);
}

int capture_add_op_queue(struct call *call, struct op_queue *op_queue)
{
    struct capture *capture = call->stream.capture;
    if (capture_has_op_queue(capture, op_queue))
        return 0;
    struct captured_op_queue *entry = calloc(1, sizeof *entry);
    if (!entry)
        return API_OUT_OF_MEMORY;
    entry->op_queue = op_queue;
    list_append(&capture->op_queues, &entry->node);
    return replay_order_add_graph(call, op_queue);
}

int capture_record(struct capture *capture, struct op_queue *op_queue, void *stream)
{
    return capture->device->driver->capture_record_event(
        stream, op_queue->replay_order.event, &capture_find_op_queue(capture, op_queue)->record);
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
    struct capture **found =
        tfind(&(struct capture){.id = id}, &call->comm->streams.captures_by_id, capture_compare);
    if (!found)
        return capture_new(call, id, graph, result, err);
    struct capture *capture = *result = *found;
    list_remove(&capture->node);
    list_append(
        (capture->tied ? &call->comm->streams.captures : &call->comm->streams.untied_captures)
            ->next,
        &capture->node);
    if (capture->stream && capture->stream != stream)
        error = driver->stream_wait_event(stream, capture->event);
    return device_check(call->device, error, "order calls in a graph", err);
}

coll_status capture_enter(struct call *call, struct error *err)
{
    if (capture_find(call, &call->stream.capture, err))
        return err->status;
    struct capture *capture = call->stream.capture;
    if (!capture)
        return COLL_OK;
    comm_note_capture(call->comm);
    if (device_check(call->device, capture_add_op_queue(call, call->op_queue),
                     "order a graph's replays", err))
        return err->status;
    capture_find_op_queue(capture, call->op_queue)->passed = NULL;
    capture->group_has_ended = false;
    return COLL_OK;
}

uint32_t capture_next_sync_point(const struct call *call)
{
    const struct replay_order *order = &call->op_queue->replay_order;
    uint32_t next = capture_find_op_queue(call->stream.capture, call->op_queue)->sync_points_taken;
    return next < order->sync_point_count ? order->sync_points[next] : NO_SYNC_POINT;
}

/* Makes room for one more element, in an array whose room is a power of two. */
static void *array_grow(void *array, uint32_t count, size_t size)
{
    return count & (count - 1) ? array : reallocarray(array, max_u64(2 * (uint64_t)count, 1), size);
}

static bool captured_request_fill(struct captured_request *kept, const struct call *call)
{
    const struct shape *shapes = call->spec.shapes;
    *kept = (struct captured_request){
        .request = call->proxy.request, .ring = call->ring, .whole = call->stream.whole};
    if ((shapes[SIDE_INPUT].extents || shapes[SIDE_OUTPUT].extents) &&
        !(kept->extents = calloc((size_t)shapes[SIDE_INPUT].blocks + shapes[SIDE_OUTPUT].blocks,
                                 sizeof *kept->extents)))
        return false;
    for (int side = 0; side < SIDE_COUNT; side++) {
        kept->operands[side] = call->spec.operands[side];
        kept->shapes[side] = shapes[side];
        if (kept->operands[side].region)
            kept->charges[side] = memory_hold_charge(call->comm->client, kept->operands[side].base);
        if (shapes[side].extents)
            kept->shapes[side].extents =
                memcpy(kept->extents + (side ? shapes[SIDE_INPUT].blocks : 0), shapes[side].extents,
                       shapes[side].blocks * sizeof *kept->extents);
    }
    return true;
}

coll_status capture_keep(struct call *call, struct error *err)
{
    struct capture *capture = call->stream.capture;
    struct replay_order *order = &call->op_queue->replay_order;
    const struct request *request = &call->proxy.request;
    uint32_t *sync_points =
        array_grow(order->sync_points, order->sync_point_count, sizeof *sync_points);
    struct captured_request *requests =
        array_grow(capture->requests, capture->request_count, sizeof *requests);
    order->sync_points = sync_points ? sync_points : order->sync_points;
    capture->requests = requests ? requests : capture->requests;
    if (!sync_points || !requests ||
        !captured_request_fill(&requests[capture->request_count], call))
        return error_set(err, COLL_ERR_NO_MEMORY, "out of memory");
    if (capture_find_op_queue(capture, call->op_queue)->sync_points_taken++ ==
        order->sync_point_count)
        sync_points[order->sync_point_count++] = request->sync_point;
    capture->request_count++;
    call->comm->persistent_requests++;
    return COLL_OK;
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

/*
 * The next graph may come to any of the group's sync points, so the record must follow all streams
 * that pass one. It can follow only one operation, which is a harmless write.
 */
static int capture_follow_passes(struct call *call, struct captured_op_queue *entry)
{
    void *stream = call->spec.stream;
    if (!entry->passed || entry->passed_on == stream)
        return 0;
    int error = side_streams_join(&call->stream.capture->side_streams, call->device,
                                  entry->passed_on, stream);
    return error ? error : call->device->driver->stream_write32(stream, &entry->passed->go, 0);
}

int capture_pass(struct call *call)
{
    struct captured_op_queue *entry = capture_find_op_queue(call->stream.capture, call->op_queue);
    int error = capture_follow_passes(call, entry);
    entry->arrived = NULL;
    entry->passed = call->proxy.sync_point ? call->proxy.sync_point : entry->passed;
    entry->passed_on = call->spec.stream;
    return error ? error : capture_record(call->stream.capture, call->op_queue, call->spec.stream);
}

/* A group's calls may end on several streams, so each end follows the one before. */
int capture_leave(struct call *call, struct capture *capture)
{
    const struct gpu_driver *driver = call->device->driver;
    void *stream = call->spec.stream;
    int error = 0;
    capture_find_op_queue(capture, call->op_queue)->sync_points_taken = 0;
    if (capture->group_has_ended && capture->stream != stream)
        error = driver->stream_wait_event(stream, capture->event);
    capture->group_has_ended = true;
    capture->stream = stream;
    return error ? error : driver->event_record(capture->event, stream);
}
