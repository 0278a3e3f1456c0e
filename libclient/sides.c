#include "libclient/sides.h"

int sides_join(struct sides *sides, void *side, void *stream)
{
    VISIT(visit, sides->device);
    int error = visit.error ? visit.error : visit.driver->event_record(sides->event, side);
    return error ? error : visit.driver->stream_wait_event(stream, sides->event);
}

int sides_fork(struct sides *sides, struct device *device, unsigned index, void **stream)
{
    if (sides->device && sides->device != device)
        return 0;
    sides->device = device;
    VISIT(visit, device);
    int error = visit.error;
    if (!error && !sides->event)
        error = visit.driver->event_create(&sides->event);
    if (!error && !sides->streams[index])
        error = visit.driver->stream_create(&sides->streams[index]);
    if (!error && !(error = sides_join(sides, *stream, sides->streams[index])))
        *stream = sides->streams[index];
    return error;
}

void sides_clear(struct sides *sides)
{
    if (!sides->device)
        return;
    VISIT(visit, sides->device);
    if (!visit.error && sides->event)
        visit.driver->event_destroy(sides->event);
    for (unsigned index = 0; !visit.error && index < SIDE_STREAMS; index++)
        if (sides->streams[index])
            visit.driver->stream_destroy(sides->streams[index]);
}
