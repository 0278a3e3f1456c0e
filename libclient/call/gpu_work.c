#include "libclient/call/gpu_work.h"

#include "libclient/comm/failure.h"

static void event_drop(struct call_event *entry)
{
    DEVICE_GUARD(guard, entry->device);
    if (!guard.error)
        guard.driver->event_destroy(entry->event);
    *entry = (struct call_event){0};
}

void call_drop_events(struct call *call)
{
    for (int index = 0; index < CALL_EVENTS; index++)
        if (call->gpu_work.events[index].device)
            event_drop(&call->gpu_work.events[index]);
}

static int call_copy_pieces(struct call *call, enum side side, size_t start, char *other,
                            size_t bytes)
{
    const struct gpu_driver *driver = call->device->driver;
    int error = 0;
    list_for_each(struct call, piece, &call->pieces, in_queue) {
        const struct operand *operand = &piece->spec.operands[side];
        size_t skipped = min_u64(start, operand->span);
        size_t length = min_u64(operand->span - skipped, bytes);
        char *own = operand->base + skipped;
        if (length && !error)
            error = side == SIDE_INPUT ? driver->stream_copy(call_stream(call), other, own, length)
                                       : driver->stream_copy(call_stream(call), own, other, length);
        start -= skipped;
        other += length;
        bytes -= length;
    }
    return error;
}

int call_copy(struct call *call, void *to, const void *from, size_t bytes)
{
    call->gpu_work.lacks_event = true;
    if (list_empty(&call->pieces) || call_is_packed(call))
        return call->device->driver->stream_copy(call_stream(call), to, from, bytes);
    size_t read_at = (uintptr_t)from - (uintptr_t)call->reused.packed;
    if (read_at < call->reused.packed_bytes)
        return call_copy_pieces(call, SIDE_INPUT, read_at, to, bytes);
    return call_copy_pieces(call, SIDE_OUTPUT, (uintptr_t)to - (uintptr_t)call->reused.packed,
                            (char *)from, bytes);
}

bool call_gpu_ok(struct call *call, const struct client_device *device, int error,
                 const char *action)
{
    struct error err;
    if (device_check(device, error, action, &err))
        comm_fail(call->comm, &err);
    return !error;
}

int call_record_event(struct call *call, int index, struct client_device *device, void *stream)
{
    struct call_event *entry = &call->gpu_work.events[index];
    DEVICE_GUARD(guard, device);
    int error = guard.error ? guard.error : guard.driver->event_create(&entry->event);
    if (error)
        return error;
    entry->device = device;
    return guard.driver->event_record(entry->event, stream);
}

static int event_query(const struct call_event *entry)
{
    DEVICE_GUARD(guard, entry->device);
    return guard.error ? guard.error : guard.driver->event_query(entry->event);
}

static bool event_passed(struct call *call, const struct call_event *entry)
{
    int error = event_query(entry);
    return error != GPU_NOT_READY && call_gpu_ok(call, entry->device, error, "run on the GPU");
}

bool call_events_ended(struct call *call)
{
    for (int index = 0; index < CALL_EVENTS; index++)
        if (call->gpu_work.events[index].device &&
            event_query(&call->gpu_work.events[index]) == GPU_NOT_READY)
            return false;
    call_drop_events(call);
    return true;
}

bool call_events_passed(struct call *call)
{
    for (int index = 0; index < CALL_EVENTS; index++) {
        struct call_event *entry = &call->gpu_work.events[index];
        if (!entry->device)
            continue;
        call->host.will_be_woken = event_passed(call, entry);
        if (!call->host.will_be_woken)
            return false;
        event_drop(entry);
    }
    return true;
}

bool call_work_finished(struct call *call)
{
    if (call->gpu_work.lacks_event) {
        call->gpu_work.lacks_event = false;
        int error = call_record_event(call, 0, call->device, call->device->stream);
        if (!call_gpu_ok(call, call->device, error, "record an event"))
            return false;
    }
    return call_events_passed(call);
}
