#include "libclient/call/capture.h"

#include "libclient/call/sync_points.h"

struct captured_track {
    struct list node;
    struct track *track;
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
    VISIT(visit, capture->device);
    if (!visit.error && capture->event)
        visit.driver->event_destroy(capture->event);
    sides_clear(&capture->sides);
    list_for_each(struct captured_track, entry, &capture->tracks, node) {
        entry->track->replays.graphs--;
        free(entry);
    }
    comm->captured_calls -= capture->calls;
    free(capture->gates);
    list_remove(&capture->node);
    capture_drop(capture);
}

void captures_sweep(struct coll_comm *comm)
{
    list_for_each(struct capture, capture, &comm->captures, node) {
        if (capture->owners > 1)
            continue;
        for (uint32_t i = 0; i < capture->gate_count; i++) {
            Colld__Forget forget = COLLD__FORGET__INIT;
            forget.handle = comm->handle;
            forget.gate = capture->gates[i];
            client_tell(comm->client, ASK(FORGET), &forget, NULL);
            gate_return(comm, forget.gate);
        }
        capture_close(comm, capture);
    }
}

void captures_clear(struct coll_comm *comm)
{
    list_for_each(struct capture, capture, &comm->captures, node)
        capture_close(comm, capture);
}

static coll_status capture_new(struct call *call, uint64_t id, void *graph, struct capture **result,
                               struct fault *fault)
{
    const struct gpu_driver *driver = call->device->driver;
    struct capture *capture = malloc(sizeof *capture);
    if (!capture)
        return fault_set(fault, COLL_ERR_NO_MEMORY, "out of memory");
    *capture = (struct capture){.id = id, .owners = 2, .device = call->device, .graph = graph};
    list_init(&capture->tracks);
    int error = driver->graph_on_release(graph, capture_drop, capture);
    if (error) {
        free(capture);
        return gpu_fault(fault, driver, error, "tie a call to its graph");
    }
    captures_sweep(call->comm);
    list_append(call->comm->captures.next, &capture->node);
    *result = capture;
    return device_check(call->device, driver->event_create(&capture->event), "create an event",
                        fault);
}

static struct captured_track *capture_find_track(const struct capture *capture,
                                                 const struct track *track)
{
    list_for_each(struct captured_track, entry, &capture->tracks, node)
        if (entry->track == track)
            return entry;
    return NULL;
}

static coll_status capture_add_track(struct call *call, struct capture *capture,
                                     struct fault *fault)
{
    if (capture_find_track(capture, call->track))
        return COLL_OK;
    struct captured_track *entry = calloc(1, sizeof *entry);
    if (!entry)
        return fault_set(fault, COLL_ERR_NO_MEMORY, "out of memory");
    entry->track = call->track;
    list_append(&capture->tracks, &entry->node);
    return device_check(call->device, replays_add_graph(call), "order a graph's replays", fault);
}

static coll_status capture_find(struct call *call, struct capture **result, struct fault *fault)
{
    const struct gpu_driver *driver = call->device->driver;
    void *stream = call->order.stream, *graph;
    uint64_t id = 0;
    *result = NULL;
    int error = driver->capture_describe(stream, &id, &graph);
    if (error || !id)
        return device_check(call->device, error, "use the stream", fault);
    list_for_each(struct capture, capture, &call->comm->captures, node) {
        if (capture->id != id)
            continue;
        *result = capture;
        if (capture->stream && capture->stream != stream)
            error = driver->stream_wait_event(stream, capture->event);
        return device_check(call->device, error, "order calls in a graph", fault);
    }
    return capture_new(call, id, graph, result, fault);
}

coll_status capture_enter(struct call *call, struct capture **result, struct fault *fault)
{
    if (capture_find(call, result, fault))
        return fault->status;
    return *result ? capture_add_track(call, *result, fault) : COLL_OK;
}

int capture_arrive(struct call *call)
{
    struct captured_track *entry = capture_find_track(call->capture, call->track);
    const struct call *earlier = entry->arrived;
    entry->arrived = call;
    if (!earlier || earlier->order.stream == call->order.stream)
        return 0;
    return sides_join(&call->capture->sides, earlier->device, earlier->order.stream,
                      call->order.stream);
}

int capture_pass(struct call *call)
{
    struct captured_track *entry = capture_find_track(call->capture, call->track);
    entry->arrived = NULL;
    return call->device->driver->capture_record_event(call->order.stream,
                                                      call->track->replays.event, &entry->record);
}

coll_status capture_take_gate(struct call *call, struct capture *capture, uint32_t *gate,
                              struct fault *fault)
{
    struct coll_comm *comm = call->comm;
    if (comm->captured_calls == MAX_CAPTURED_CALLS)
        return fault_set(fault, COLL_ERR_LIMIT, "live graphs may hold at most %d of its calls",
                         MAX_CAPTURED_CALLS);
    if (capture->gates_taken == capture->gate_count) {
        uint32_t *gates = reallocarray(capture->gates, capture->gate_count + 1, sizeof *gates);
        if (!gates)
            return fault_set(fault, COLL_ERR_NO_MEMORY, "out of memory");
        capture->gates = gates;
        if (gate_await(comm, &gates[capture->gate_count], fault))
            return fault->status;
        capture->gate_count++;
    }
    *gate = capture->gates[capture->gates_taken++];
    capture->calls++;
    comm->captured_calls++;
    return COLL_OK;
}

/* A group's calls may end on several streams, so each end follows the one before. */
int capture_leave(struct call *call, struct capture *capture)
{
    const struct gpu_driver *driver = call->device->driver;
    void *stream = call->order.stream;
    int error = 0;
    if (!capture->gates_taken && capture->stream != stream)
        error = driver->stream_wait_event(stream, capture->event);
    capture->gates_taken = 0;
    capture->stream = stream;
    return error ? error : driver->event_record(capture->event, stream);
}
