#include "libclient/comm/side_streams.h"

#include "gpu/api.h"

struct gpu_side_streams {
    struct gpu_side_streams *next;
    struct client_device *device;
    void *streams[SIDE_STREAMS];
    void *event;
};

/* NULL if memory runs out. */
static struct gpu_side_streams *side_streams_on(struct side_streams *side_streams,
                                                struct client_device *device)
{
    struct gpu_side_streams **place = &side_streams->first;
    while (*place && (*place)->device != device)
        place = &(*place)->next;
    if (!*place && (*place = calloc(1, sizeof **place)))
        (*place)->device = device;
    return *place;
}

static int side_streams_record(struct gpu_side_streams *own, void *leader)
{
    DEVICE_GUARD(guard, own->device);
    int error = guard.error;
    if (!error && !own->event)
        error = guard.driver->event_create(&own->event);
    return error ? error : guard.driver->event_record(own->event, leader);
}

int side_streams_join(struct side_streams *side_streams, struct client_device *device, void *leader,
                      void *follower)
{
    struct gpu_side_streams *own = side_streams_on(side_streams, device);
    int error = own ? side_streams_record(own, leader) : API_OUT_OF_MEMORY;
    return error ? error : device->driver->stream_wait_event(follower, own->event);
}

int side_streams_fork(struct side_streams *side_streams, struct client_device *home,
                      struct client_device *device, enum side_stream which, void **stream)
{
    struct gpu_side_streams *own = side_streams_on(side_streams, device);
    DEVICE_GUARD(guard, device);
    int error = own ? guard.error : API_OUT_OF_MEMORY;
    if (!error && !own->streams[which])
        error = guard.driver->stream_create(&own->streams[which]);
    if (!error && !(error = side_streams_join(side_streams, home, *stream, own->streams[which])))
        *stream = own->streams[which];
    return error;
}

void side_streams_clear(struct side_streams *side_streams)
{
    while (side_streams->first) {
        CLEANUP(free_pointer) struct gpu_side_streams *own = side_streams->first;
        side_streams->first = own->next;
        DEVICE_GUARD(guard, own->device);
        if (!guard.error)
            guard.driver->event_destroy(own->event);
        for (int which = 0; !guard.error && which < SIDE_STREAMS; which++)
            guard.driver->stream_destroy(own->streams[which]);
    }
}
