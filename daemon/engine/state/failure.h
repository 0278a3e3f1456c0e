/*
 * Fails an engine comm, and shows its ranks whether the daemon may still be using their buffers.
 * With that, a rank whose call has failed need not guess from how long the daemon has been silent.
 * On the engine's thread.
 */
#pragma once

#include "daemon/engine/state/state.h"

/* Halts the shm segment, writes the verdict there, and tells the listener. The first one counts. */
void engine_comm_fail(struct engine_comm *comm, const struct error *err);
void engine_comm_fail_with(struct engine_comm *comm, coll_status status, const char *format, ...)
    PRINTF_LIKE(3);

/*
 * These bracket a use of the ranks' buffers, and may nest. If the first returns false, the shm
 * segment has halted and nothing may touch a buffer. End the use either way.
 */
bool engine_comm_begin_use(struct engine_comm *comm, enum daemon_use use);
void engine_comm_end_use(struct engine_comm *comm, enum daemon_use use);
