/*
 * A leave event says that a rank has left or died, and how many calls it had finished on each op
 * queue that it used. The engine of the rank's node makes it, and the control loops pass it to the
 * other nodes. Each engine comm owns the events that it has made or been given.
 */
#pragma once

#include "base/util.h"

struct leave_event {
    uint32_t rank;
    bool died;
    bool exited_well; /* it died by an exit with status 0 */
    size_t count;
    uint32_t *op_queues; /* [count] */
    uint64_t *finished;  /* [count] */
};

/* Zeroed but for the arrays, in one block for free(). NULL if memory runs out. */
struct leave_event *leave_event_new(size_t count);

/* How many calls the rank had finished on the op queue. */
uint64_t leave_event_finished(const struct leave_event *event, uint32_t op_queue);

static inline const char *leave_reason(bool died)
{
    return died ? "exited or was killed without leaving" : "has left the communicator";
}
