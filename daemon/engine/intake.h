/*
 * How calls reach their member queues: from the shm segment, from the socket, or when a graph
 * replays a persistent call. A member owns its persistent calls until they are forgotten. On the
 * engine's thread.
 */
#pragma once

#include "daemon/engine/state/state.h"

/* Takes over a new call: checks it, and queues it or keeps it for replays. */
void member_intake(struct member *member, struct engine_call *call);

/* Looks for new requests and replays in the shm segment. Returns whether there were any. */
bool member_progress(struct member *member);

/* Drops a persistent call, if there is one of that id at the sync point. */
void member_forget(struct member *member, uint32_t sync_point, uint32_t id);

/* Frees all that the member owns, once no queue is left. */
void member_clear(struct member *member);
