/*
 * A copy of a communicator's flight recorder, that is, of its local ranks' last calls in the shm
 * segment. The control loop takes it, and the caller owns it. It can outlive the communicator.
 */
#pragma once

#include "daemon/comm/communicator.h"

#include <jansson.h>

struct snapshot {
    struct list node;
    size_t bytes;
    uint64_t id, daemon;
    uint64_t ended; /* 0 while the communicator exists */
    uid_t user;
    char name[MAX_NAME_BYTES + 1];
    struct labels labels; /* only the texts */
    uint32_t size, node_count, members;
    bool started, troubled; /* it has failed, or a rank died */
    struct error err;
    /* For the history. */
    bool provisional;         /* its communicator has failed, but not ended */
    bool has_file, is_stored; /* the second if that file is up to date */
    struct snapshot_rank {
        uint32_t rank, global_rank, pid;
        bool left, died;
        uint32_t count;
        struct snapshot_call {
            struct call_record record;
            uint32_t global_peer;
            bool finished;
        } *calls; /* the oldest first */
    } ranks[];
};

/* One zeroed block for free(), with room for so many calls after its ranks; or NULL. */
struct snapshot *snapshot_new(uint32_t members, size_t calls);

/* One such block, with so many calls of each rank. NULL if memory runs out. */
struct snapshot *snapshot_take(const struct communicator *communicator, uint32_t most_calls);

json_t *snapshot_describe(const struct snapshot *snapshot, uint32_t most_calls);
json_t *snapshot_describe_call(const struct call_record *record, uint32_t global_peer);

/* The global rank at the other end of a send or a receive, or of a collective's root. */
uint32_t record_global_peer(const struct call_record *record, const struct rank_map *rank_map);

/* Adds the description and the job to the object, and returns it. */
json_t *describe_labels(json_t *object, const struct labels *labels);

/* The name that users see, or NULL for an unknown lane. */
const char *lane_name(uint32_t lane);
