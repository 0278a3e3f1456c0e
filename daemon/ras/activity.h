/*
 * What a communicator's ranks on this node have done so far, and whether they have stalled: the
 * figures behind status, top and the metrics. They come from the shm segment, and from the notes
 * that the heartbeats of waiting clients leave. This runs on the control loop.
 */
#pragma once

#include "daemon/comm/communicator.h"
#include "proto/stats.h"

/* A sum of call_totals. */
struct call_sums {
    uint64_t calls, buckets[LATENCY_BUCKETS];
    uint64_t bytes, nanoseconds, nanoseconds_waited;
};

void call_sums_add(struct call_sums *sums, const struct shm *shm, uint32_t member, int collective);
struct call_sums member_collective_totals(const struct shm *shm, uint32_t member);
struct call_sums member_totals(const struct shm *shm, uint32_t member);

/* For how long it has been seen in one call or join, or 0. Takes NULL. */
uint64_t membership_stalled_for(const struct membership *membership);

/* An entry of the status's `communicators`. */
json_t *activity_describe(const struct communicator *communicator);

/* One of its `joining`. */
json_t *activity_describe_join(const struct membership *membership);
