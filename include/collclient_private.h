/* What the NCCL library and the Python binding use beyond collclient.h. They ship with it. */
#pragma once

#include <collclient.h>

/*
 * coll_call.flags: in a group, this send may have the very buffer of a receive. NCCL leaves the
 * result undefined, but its benchmarks time such groups.
 */
#define CALL_MAY_SWAP 0x80000000u

/*
 * coll_call.flags: the caller will wait for the request at once. So the call first does that for as
 * long as a blocking one would spin, which spares a short one the progress thread.
 */
#define CALL_SPINS 0x40000000u

/* coll_call.flags: the direct lane is not to buffer this send, as PyTorch's matching needs. */
#define CALL_UNBUFFERED 0x20000000u

/* coll_comm_options.flags: the GPUs are not to map each other's memory. */
#define COMM_NO_PEER_ACCESS 0x80000000u

/* coll_comm_options.flags, on all ranks: as in NCCL, a small send to another node does not wait. */
#define COMM_BUFFERS_SENDS 0x400000u

/*
 * coll_comm_options.flags, in these bits: the most blocks that a collective may have, or 0. In
 * coll_shrink_options.flags, 0 keeps the communicator's.
 */
#define COMM_CHANNELS_SHIFT 23
#define COMM_CHANNELS (0xffu << COMM_CHANNELS_SHIFT)

/* A coll_id starts with this, and is also a name that can be joined. */
#define ID_PREFIX "colld-id-1 "

#pragma GCC visibility push(default)

/* The device that a join in this thread would take by default. */
int colld_current_device(void);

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

/*
 * If the communicator is healthy and this rank's calls have finished, tells the daemon that the
 * rank has left, and returns true. The handle can then only be left or discarded. It waits for no
 * stream. A process that `is_exiting` may have no GPU driver any more, and its replays never start.
 */
int colld_comm_depart(coll_comm *comm, int is_exiting);

/*
 * As coll_comm_leave(), for a thread that nobody waits for. Freeing GPU memory may block other
 * threads in the driver, so it first waits until no communicator keeps a GPU waiting. That still
 * holds while it calls free_more(), which may be NULL, and must start no call.
 */
void colld_comm_discard(coll_comm *comm, void (*free_more)(void *context), void *context);

/*
 * Where graphs have calls, such freeing also needs the program's word that it launches none. A
 * thread that waits for a discard, or makes one itself, gives that between these two.
 */
void colld_lend_begin(void);
void colld_lend_end(void);

/*
 * Collective calls that give back the GPU memory of the inboxes, and get it again. No call or
 * replay may start in between. Each changes the state on all ranks or on none.
 */
coll_status colld_comm_suspend(coll_comm *comm);
coll_status colld_comm_resume(coll_comm *comm);

/* Bytes of a communicator's GPU memory: those that a suspend gives back, and those that stay. */
struct comm_memory {
    uint64_t suspendable, kept;
};

struct comm_memory colld_comm_memory(coll_comm *comm);

/*
 * Lets the peers' kernels use the GPU allocation at that address in place, where they can. Calls
 * give the same results either way.
 */
void colld_comm_register(coll_comm *comm, const void *address);
void colld_comm_deregister(coll_comm *comm, const void *address);

#pragma GCC visibility pop
