/*
 * A sync point is a set of flags in the shm segment, at which a stream or a rank waits for the
 * daemon. Each call that the daemon sees needs one. This module hands out the member's sync points,
 * and takes them back once their streams have passed. The communicator owns the pool, and its lock
 * guards it.
 */
#pragma once

#include "libclient/queue/op_queue.h"

#define NO_SYNC_POINT UINT32_MAX

/* Sets *sync_point to NO_SYNC_POINT if all are taken for now. */
coll_status sync_point_take(struct coll_comm *comm, uint32_t *sync_point, struct error *err);

void sync_point_return(struct coll_comm *comm, uint32_t sync_point);

/* The sync point comes back once the call with this ticket is done and its stream has passed. */
void sync_point_return_later(struct coll_comm *comm, uint32_t sync_point,
                             const struct op_queue *op_queue, uint64_t ticket);

/* Whether any will come back in that way. This and the next follow a sync_point_take(). */
bool sync_points_will_return(const struct coll_comm *comm);

/*
 * Takes back those whose streams have passed: the oldest ones or, `thoroughly`, all. Returns
 * whether any is free.
 */
bool sync_points_reap(struct coll_comm *comm, bool thoroughly);

/* Whether the streams have passed all calls, graphs aside. */
bool sync_points_are_idle(struct coll_comm *comm);

/* Whether the streams have passed the calls between two marks. See collclient_private.h. */
bool sync_points_passed(const struct coll_comm *comm, uint64_t after, uint64_t until);

/* Sets comm->streams.mapped_sync_points, pinning the GPU section on first use. */
coll_status sync_points_map(struct coll_comm *comm, struct client_device *device,
                            struct error *err);

/* Whether a stream has arrived at a sync point that the daemon has yet to release. */
bool sync_points_hold_a_stream(const struct coll_comm *comm);

/* Whether a stream has moved on from a call that the daemon has yet to retire, and none waits. */
bool sync_points_await_only_daemon(const struct coll_comm *comm);

/* Waits until the streams have passed all their sync points. Gives up as comm_await() does. */
bool sync_points_await_streams(struct coll_comm *comm, uint64_t deadline);

/* Before and after a repair replaces the shm segment. Graphs keep their sync points. */
void sync_points_unpin(struct coll_comm *comm);
coll_status sync_points_renew(struct coll_comm *comm, struct error *err);

void sync_points_clear(struct coll_comm *comm);

/* As sync_points_map(), and lets kernels read the shm segment's `halted` too. */
coll_status halted_map(struct coll_comm *comm, struct client_device *device, struct error *err);
