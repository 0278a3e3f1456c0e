/*
 * Sends an engine comm's news from the engine's thread to its listener on the control loop. Each
 * function may be called once for its engine comm or member.
 */
#pragma once

#include "daemon/engine/state/state.h"

void engine_comm_tell_opened(struct engine_comm *comm);
void engine_comm_tell_failed(struct engine_comm *comm);
void member_tell_left(struct member *member);

/* The control loop frees the engine comm, so the engine must not touch it afterwards. */
void engine_comm_tell_closed(struct engine_comm *comm);

/* Once more after each answer. */
void engine_comm_tell_passed(struct engine_comm *comm, bool found);

/* For a call on a stream that has timed out. This one may be repeated: only the first counts. */
void engine_comm_tell_stalled(struct engine_comm *comm, const struct engine_call *call);
