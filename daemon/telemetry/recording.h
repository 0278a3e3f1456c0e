/*
 * One node's share of a trace: the timing of each call of some communicators. Ranks and the engine
 * write spans into the shm segment while it is traced, and the control loop collects them before
 * they are overwritten. A trace or a trace part owns the recording.
 */
#pragma once

#include "daemon/comm/communicator.h"

#define COLLECT_INTERVAL_MS 4
#define LONGEST_TRACE_MS ((uint64_t)60 * 60 * 1000)
#define MAX_TRACED_CALLS 65536
#define MAX_TRACES 8

struct recording {
    struct list node, comms;
    uint64_t started, missed;
    bool full;
    json_t *communicators;
    size_t count, most_calls;
    struct traced_call *calls;
};

/* Returns false if memory runs out. Clear it either way. */
bool recording_start(struct recording *recording, size_t most_calls);

/* Does nothing if it follows the communicator already. */
void recording_adopt(struct recording *recording, const struct communicator *communicator);
void recording_collect(struct recording *recording);
void recording_stop(struct recording *recording);

/* Once it has stopped. That may take a tenth of a second, so call it on the worker thread. */
json_t *recording_describe(const struct recording *recording);
void recording_clear(struct recording *recording);

/* A communicator leaves communicators_all(). */
void recordings_retire(const struct communicator *communicator);
