/*
 * How a thread waits for another member or the daemon to write to the shm segment: it spins at
 * first, and then sleeps on the segment's futex. During a long wait it sends heartbeats, to find
 * out whether the daemon is alive.
 */
#pragma once

#include "libclient/comm/comm.h"

/* The state of one wait. Zero it to start, and again after progress. */
struct comm_wait {
    struct backoff backoff;
    uint32_t futex_value; /* from shm_prepare_sleep() */
    bool prepared;        /* the next pause sleeps */
};

/*
 * Call it each time that the awaited has not happened. It sleeps no longer than `until`, and only
 * briefly unless the writer will wake it.
 */
void comm_pause(struct coll_comm *comm, struct comm_wait *wait, uint64_t until, bool will_be_woken);

/* Waits for a condition. Returns false if the shm segment halts or the deadline passes first. */
bool comm_await(struct coll_comm *comm, bool (*holds)(void *context), void *context,
                uint64_t deadline, bool will_be_woken);

static inline uint64_t deadline_after(uint64_t timeout_ms)
{
    return clock_now() + timeout_ms * MILLISECOND;
}
