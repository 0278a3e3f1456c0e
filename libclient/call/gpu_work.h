/*
 * The copies that a call puts on a GPU stream, and the events by which the host learns that GPU
 * work has ended. Nothing here blocks. The thread that drives or enqueues the call runs these, and
 * those that return an int return the driver's error.
 */
#pragma once

#include "libclient/call/call.h"

/* The stream that its copies go to. */
static inline void *call_stream(const struct call *call)
{
    return call->spec.mode == MODE_STREAM ? call->spec.stream : call->device->stream;
}

/* Enqueues a copy, of which one side may lie in a fused call's pieces. */
int call_copy(struct call *call, void *to, const void *from, size_t bytes);

/* Events that the host polls. The index is below CALL_EVENTS. */
int call_record_event(struct call *call, int index, struct client_device *device, void *stream);
bool call_events_passed(struct call *call);
void call_drop_events(struct call *call);
/* For a call that has failed, to which a GPU's error is as good as an event. */
bool call_events_ended(struct call *call);
/* Whether the copies and kernels that the call has put on its device's stream are done. */
bool call_work_finished(struct call *call);

/* Fails the communicator for an error of a GPU, unless that is 0. Returns whether it is. */
bool call_gpu_ok(struct call *call, const struct client_device *device, int error,
                 const char *action);
