#include "libclient/comm/side_streams.h"

#include "gpu/api.h"

struct gpu_sides {
    struct gpu_sides *next;
    struct device *device;
    void *streams[SIDE_STREAMS];
    void *event;
};

/* NULL if memory runs out. */
static struct gpu_sides *sides_on(struct sides *sides, struct device *device)
{
    struct gpu_sides **place = &sides->first;
    while (*place && (*place)->device != device)
        place = &(*place)->next;
    if (!*place && (*place = calloc(1, sizeof **place)))
        (*place)->device = device;
    return *place;
}

static int sides_record(struct gpu_sides *own, void *leader)
{
    VISIT(visit, own->device);
    int error = visit.error;
    if (!error && !own->event)
        error = visit.driver->event_create(&own->event);
    return error ? error : visit.driver->event_record(own->event, leader);
}

int sides_join(struct sides *sides, struct device *device, void *leader, void *follower)
{
    struct gpu_sides *own = sides_on(sides, device);
    int error = own ? sides_record(own, leader) : API_OUT_OF_MEMORY;
    return error ? error : device->driver->stream_wait_event(follower, own->event);
}

int sides_fork(struct sides *sides, struct device *home, struct device *device,
               enum side_stream which, void **stream)
{
    struct gpu_sides *own = sides_on(sides, device);
    VISIT(visit, device);
    int error = own ? visit.error : API_OUT_OF_MEMORY;
    if (!error && !own->streams[which])
        error = visit.driver->stream_create(&own->streams[which]);
    if (!error && !(error = sides_join(sides, home, *stream, own->streams[which])))
        *stream = own->streams[which];
    return error;
}

void sides_clear(struct sides *sides)
{
    while (sides->first) {
        CLEANUP(free_pointer) struct gpu_sides *own = sides->first;
        sides->first = own->next;
        VISIT(visit, own->device);
        if (!visit.error)
            visit.driver->event_destroy(own->event);
        for (int which = 0; !visit.error && which < SIDE_STREAMS; which++)
            visit.driver->stream_destroy(own->streams[which]);
    }
}
