/* What an engine comm tells its owner. These functions run on the control loop. */
#pragma once

#include "base/error.h"
#include "daemon/engine/state/leave_event.h"

struct engine_comm_listener {
    void (*opened)(void *context);
    /* Not after engine_comm_post_failure(). `spread` says that other nodes must be told. */
    void (*failed)(void *context, const struct error *err, bool spread);
    /* At most once: a call on a stream has timed out. Ranks report their other calls themselves. */
    void (*stalled)(void *context, uint32_t member, uint32_t op_queue, uint64_t timeout_ms);
    /* Once after each engine_comm_post_leave(). The event is NULL if the engine comm has failed. */
    void (*left)(void *context, const struct leave_event *event);
    /* Across nodes: it has ended a pass over the backlog, and awaits engine_comm_post_passed(). */
    void (*passed)(void *context, bool found);
    /* The last: the engine comm is gone, and the rank map may be freed. */
    void (*closed)(void *context);
};
