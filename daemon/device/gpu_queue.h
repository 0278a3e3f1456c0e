/*
 * The work that one of the daemon's streams has been given, and has not reported yet. A stream runs
 * it in order, so each user may have only a window of it there: that is all that another waits for.
 */
#pragma once

#include "daemon/device/device.h"

/* Below the depth at which a driver's own queue blocks the caller. */
#define QUEUE_DEPTH 256
#define MOST_OF_A_USER 64
#define LEAST_OF_A_USER 2 /* however large, so that the stream never runs dry between them */

struct gpu_queue {
    void *stream;
    uint32_t started, marked, reported;
    struct pending_work {
        struct device_user *user;
        uint32_t *pending;
        uint64_t bytes;
    } entries[QUEUE_DEPTH];
};

static inline bool gpu_queue_is_full(const struct gpu_queue *queue)
{
    return queue->started - queue->reported == QUEUE_DEPTH;
}

static inline bool gpu_queue_admits(const struct gpu_queue *queue, const struct account *account,
                                    uint64_t window_bytes)
{
    uint64_t count = 0, bytes = 0;
    for (uint32_t i = queue->reported; i != queue->started; i++) {
        const struct pending_work *entry = &queue->entries[i % QUEUE_DEPTH];
        count += entry->user->account == account;
        bytes += entry->user->account == account ? entry->bytes : 0;
    }
    return !gpu_queue_is_full(queue) &&
           (count < LEAST_OF_A_USER || (count < MOST_OF_A_USER && bytes < window_bytes));
}
