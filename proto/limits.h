/* The versions and limits that the daemon and its clients share. docs/limits.md lists them. */
#pragma once

#include "base/util.h"
#include "proto/collective/flags.h"
#include "proto/collective/limits.h"

#define DEFAULT_SOCKET "/run/colld/colld.sock"
#define DEFAULT_PORT 7457

/* Both ends must have the same number, so raise it in a release that changes what it covers. */
#define CLIENT_PROTOCOL 2 /* client.proto, the shm layout, and the direct lane's plans */
#define PEER_PROTOCOL 2   /* peer.proto, and the plans between nodes */

#define MOVED_ID UINT64_MAX /* see Reply in client.proto */

/* How well a join tells its job from the same user's others. */
enum identity {
    IDENTITY_UNIQUE,    /* by a token, an id, a parent or a launcher's job id */
    IDENTITY_NAMED,     /* only by a name that the user chose */
    IDENTITY_AMBIGUOUS, /* by a launcher's variables that two jobs may well share */
};

/* Counters of 32 bits start just below their wrap, so that every job and every test crosses it. */
#define COUNTER_START ((uint32_t)-100)

#define MAX_NAME_BYTES 255
#define SHOWN_NAME_SIZE 96 /* a communicator's or a node's name, escaped for messages */
#define MAX_WEIGHT 100
#define MAX_TIMEOUT_MS ((uint64_t)1 << 40)
#define DEFAULT_TIMEOUT_MS ((uint64_t)10 * 60 * 1000)
/* Of `colld-ctl doctor`. */
#define MAX_WATCH_SECONDS 300
#define MAX_STACK_BYTES (8 * KIB)

/* Per client. */
#define MAX_COMMUNICATORS 4096
#define MAX_REGIONS 16384
/* Per rank: calls captured in live graphs. */
#define MAX_CAPTURED_CALLS 262144
#define MAX_GROUP_CALLS 65536
/* Per op queue: a further request waits until the oldest is done. */
#define MAX_QUEUED_REQUESTS 4096

#define MAX_SLOT_BYTES (1024 * MIB) /* of a staging ring */

#define MAX_GREETING_BYTES (4 * KIB)
#define MAX_MESSAGE_BYTES (1 * MIB)
#define MAX_REPLY_BYTES (64 * MIB)

/*
 * Smaller allocations share a page. A process cannot import one where it still has the import of a
 * freed one, so what must be imported gets a page of its own.
 */
#define GPU_PAGE_BYTES (2 * MIB)

/*
 * An importer gets large pages only for an allocation that is a whole number of them. With small
 * ones, a kernel over more than half a gigabyte runs at half speed.
 */
static inline uint64_t gpu_allocation_size(uint64_t bytes)
{
    return bytes > MIB ? round_up(bytes, GPU_PAGE_BYTES) : bytes;
}
