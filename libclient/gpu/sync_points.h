/* Which of this member's sync points are in use. */
#pragma once

#include "libclient/queue/op_queue.h"

#define NO_SYNC_POINT UINT32_MAX

/* Sets *sync point to NO_SYNC_POINT if all are taken for now. */
coll_status sync_point_take(struct coll_comm *comm, uint32_t *sync_point, struct error *err);

/*
 * Waits for a stream to give one back if need be. Like sync_points_await_streams() it has no
 * deadline of its own: the daemon times each call from when its stream arrives.
 */
coll_status sync_point_await(struct coll_comm *comm, uint32_t *sync_point, struct error *err);

void sync_point_return(struct coll_comm *comm, uint32_t sync_point);

/* The sync point returns by itself, once the call with this ticket is done and its stream has
 * passed. */
void sync_point_return_later(struct coll_comm *comm, uint32_t sync_point,
                             const struct op_queue *op_queue, uint64_t ticket);

/* Sets comm->mapped_sync_points, pinning them on first use. */
coll_status sync_points_map(struct coll_comm *comm, struct client_device *device,
                            struct error *err);

/* Whether a stream has reached a sync point that the daemon has yet to open. */
bool sync_points_hold_a_stream(const struct coll_comm *comm);

/* Waits until the streams have passed every lent sync point, or the communicator fails. */
void sync_points_await_streams(struct coll_comm *comm);

void sync_points_clear(struct coll_comm *comm);
