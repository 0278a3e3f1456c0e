#include "daemon/engine/state/leave_event.h"

struct leave_event *leave_event_new(size_t count)
{
    struct leave_event *event =
        calloc(1, sizeof *event + count * (sizeof(uint64_t) + sizeof(uint32_t)));
    if (event) {
        event->count = count;
        event->finished = (void *)(event + 1);
        event->op_queues = (void *)(event->finished + count);
    }
    return event;
}

uint64_t leave_event_finished(const struct leave_event *event, uint32_t op_queue)
{
    for (size_t i = 0; i < event->count; i++)
        if (event->op_queues[i] == op_queue)
            return event->finished[i];
    return 0;
}
