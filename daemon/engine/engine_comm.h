/*
 * An engine comm is the engine's side of a communicator. This is the control loop's interface to
 * it. The functions post messages to the engine's thread, which answers through the listener. The
 * control loop owns the engine comm from engine_comm_open() until the listener's closed().
 */
#pragma once

#include "daemon/engine/state/listener.h"
#include "daemon/engine/state/rank_map.h"

struct engine_comm;

/* Returns NULL if memory runs out. Otherwise opened() or failed() follows. */
struct engine_comm *engine_comm_open(const struct rank_map *rank_map,
                                     const struct engine_comm_listener *listener, void *context);

/*
 * For a request that came over the socket, not through the shm segment. The call holds its regions
 * from the first step on. That returns NULL if it has failed the engine comm.
 */
struct engine_call *engine_comm_decode_call(struct engine_comm *comm, uint32_t member,
                                            const Colld__Submit *submit);
void engine_comm_post_call(struct engine_call *call);

/* Drops a persistent call, once its graph is gone. */
void engine_comm_post_forget(struct engine_comm *comm, uint32_t member, uint32_t sync_point,
                             uint32_t id);

/* For a rank on this node, once. */
void engine_comm_post_leave(struct engine_comm *comm, uint32_t member, bool died);

/* For a rank on another node. The engine comm takes over the event. */
void engine_comm_post_leave_event(struct engine_comm *comm, struct leave_event *event);

/* Answers the listener's passed(), once all nodes have ended their pass. */
void engine_comm_post_passed(struct engine_comm *comm, bool again);

/* Fails the communicator. Only the first failure counts. */
void engine_comm_post_failure(struct engine_comm *comm, const struct error *err);

/* True only once for each member, whose first time-out is enough to end the communicator. */
bool engine_comm_first_timeout(struct engine_comm *comm, uint32_t member);

/* No other function may follow this one. */
void engine_comm_post_close(struct engine_comm *comm);
