/* What the NCCL library and the Python binding use beyond collclient.h. They ship with it. */
#pragma once

#include <collclient.h>

/*
 * coll_call.flags: in a group, this send may have the very buffer of a receive. NCCL leaves the
 * result undefined, but its benchmarks time such groups.
 */
#define CALL_MAY_SWAP 0x80000000u

/* coll_comm_options.flags: the GPUs are not to map each other's memory. */
#define COMM_NO_PEER_ACCESS 0x80000000u

/* coll_comm_options.flags, in these bits: the most blocks that a collective may have, or 0. */
#define COMM_CHANNELS_SHIFT 23
#define COMM_CHANNELS (0xffu << COMM_CHANNELS_SHIFT)

#pragma GCC visibility push(default)

/* Counts of a communicator's calls on streams so far. */
struct stream_marks {
    uint64_t enqueued, captured;
};

/* Returns whether the communicator has failed. */
int colld_stream_marks(coll_comm *comm, struct stream_marks *marks);

/*
 * Whether the streams have passed the calls that were enqueued between two marks. It does not ask
 * the driver, so it disturbs no capture. After a failure it says no: only leaving waits for them.
 */
int colld_streams_passed(coll_comm *comm, uint64_t after, uint64_t until);

#pragma GCC visibility pop
