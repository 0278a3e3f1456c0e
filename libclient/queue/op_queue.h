/*
 * An op queue holds calls that run in order. A rank has one for its collectives, and one for each
 * peer and direction (proto/request.h numbers them). This is the library's private side of it: the
 * waiting calls, and what they reuse. The communicator creates its op queues on demand and owns
 * them, and its lock guards them.
 */
#pragma once

#include "libclient/queue/adaptive_copy.h"
#include "libclient/queue/ring.h"
#include "libclient/queue/runner.h"
#include "plan/node/call.h"

/* One of the op queue's ranks on this node. */
struct local_peer {
    uint32_t member;
    struct envelope_ring envelopes;
    struct mapping *mappings[SIDE_COUNT];
};

/* See gpu/replay_order.h. */
struct replay_order {
    uint32_t graphs; /* that are alive, and have calls on the op queue */
    struct client_device *device;
    void *event;
    void *stream;  /* writes the replay fence; it waits only for the event */
    bool has_note; /* that stream may yet mark the device queue as stale, under a running kernel */
    uint32_t *sync_points, sync_point_count; /* that its graphs share; see gpu/capture.h */
};

/* An event after a launch in the gpu-direct lane. Its users are op queues and booked berths. */
struct launch_mark {
    struct list node;
    void *event;
    uint64_t stream; /* as the driver identifies it */
    uint32_t users;
};

/* See p2p/. */
struct queue_kernels {
    struct launch_mark *mark;
    uint64_t serial;                    /* of its last call on a stream, graphs aside */
    uint64_t host_events;               /* tickets and refusals by then */
    struct staging_area *staging[2][2]; /* by whether the call is on a stream */
    struct staging_area *work_list[2];  /* likewise */
    void *stream;                       /* for calls that the host drives */
    uint64_t longest_timeout_ms;        /* of all its calls, for one whose record is lost */
    struct kernel_watch {
        uint64_t started; /* the count in the kernel log, which names the launch */
        uint64_t since, ask_at, timeout_ms;
        uint32_t leaves_seen;
    } watch;
};

struct op_queue {
    uint32_t number;
    uint32_t size, self;         /* in the op queue's own numbering, where a sender is 0 */
    uint32_t locals, local_self; /* how many of those are on this node, and which this one is */
    struct queue_head *head;
    uint64_t tickets;       /* handed out so far */
    uint64_t receives_seen; /* by a sender: its receiver has started at least so many */
    bool second_bounce;     /* the bounce buffer that it used last */
    bool has_follower; /* a stream waits behind a call in the queue: see stream/hardware_queues.h */
    void *follower;
    uint32_t waves; /* these three only while a group starts */
    struct call *latest;
    struct call *open_run; /* the call that the next may be fused with */
    struct list calls;     /* that the host drives */
    struct list in_active, in_comm;
    struct local_peer *peers; /* [locals]; NULL for a pair on two nodes */
    struct scratch scratch;   /* of its last call across nodes */
    struct runner on_host, on_stream;
    struct sent_chunks { /* the current call's latest; see direct/network.c */
        struct sent_chunk {
            const char *start, *end;
            const uint32_t *pending;
        } of[EXECUTOR_MAX_DEPTH];
        uint32_t count;
    } sent;
    struct ring rings[RING_KIND_COUNT];
    struct whole_staging *whole;  /* see gpu/whole.h; on demand */
    struct choice streaming;      /* of adaptive_copy_run() */
    struct single_copy_way *ways; /* see direct/single_copy.h */
    struct replay_order replay_order;
    struct queue_kernels kernels;
};

struct op_queue *op_queue_create(struct coll_comm *comm, uint32_t number);
/* Starts it over in a new shm segment, which lies where the old one did. */
void op_queue_restart(const struct coll_comm *comm, struct op_queue *op_queue);
coll_status op_queue_renew_rings(struct coll_comm *comm, struct op_queue *op_queue,
                                 struct error *err);
void op_queues_clear(struct coll_comm *comm);

/* NULL if memory runs out. */
static inline struct op_queue *op_queue_get(struct coll_comm *comm, uint32_t number)
{
    return comm->op_queues.by_number[number] ? comm->op_queues.by_number[number]
                                             : op_queue_create(comm, number);
}

static inline bool op_queue_crosses_nodes(const struct op_queue *op_queue)
{
    return op_queue->locals < op_queue->size;
}

/* A local peer's rank, in the op queue's numbering. */
static inline uint32_t op_queue_rank(const struct coll_comm *comm, const struct op_queue *op_queue,
                                     uint32_t peer)
{
    return op_queue->number == COLLECTIVE_OP_QUEUE ? comm->local_ranks[peer] : peer;
}

/* For an op queue that crosses nodes. */
struct node_call op_queue_node_call(const struct coll_comm *comm, const struct op_queue *op_queue,
                                    const struct signature *signature, enum node_actor actor);

static inline struct envelope *op_queue_envelope(const struct op_queue *op_queue, uint32_t peer,
                                                 uint64_t seq)
{
    return envelope_at(op_queue->peers[peer].envelopes, seq);
}

enum { PAIR_SENDER, PAIR_RECEIVER };

/*
 * Whether its small sends in the direct lane are buffered (see struct envelope). A receiver in the
 * gpu-direct lane could not take them.
 */
static inline bool op_queue_buffers(const struct coll_comm *comm, const struct op_queue *op_queue)
{
    return op_queue->number != COLLECTIVE_OP_QUEUE && op_queue->self == PAIR_SENDER && !comm->p2p;
}

/* Looks only when it must, since that takes a cache line from the receiver. */
static inline bool op_queue_receiver_started(struct op_queue *op_queue, uint64_t seq)
{
    if (op_queue->receives_seen < seq)
        op_queue->receives_seen =
            max_u64(op_queue->receives_seen,
                    atomic_load_explicit(&op_queue_envelope(op_queue, PAIR_RECEIVER, seq)->seq,
                                         memory_order_acquire));
    return op_queue->receives_seen >= seq;
}

/* Whether the receiver is done with the envelope that the send after this one will write. */
static inline bool op_queue_has_room_after(struct op_queue *op_queue, uint64_t seq)
{
    uint32_t lead = op_queue->peers[PAIR_SENDER].envelopes.count - 2;
    return seq <= lead || op_queue_receiver_started(op_queue, seq - lead);
}

static inline bool op_queue_receiver_is_gone(const struct coll_comm *comm,
                                             const struct op_queue *op_queue)
{
    const struct rank_block *receiver =
        &comm->shm.rank_blocks[op_queue->peers[PAIR_RECEIVER].member];
    return atomic_load(&receiver->left) || atomic_load(&receiver->departed);
}

static inline bool op_queue_has_kernels(const struct coll_comm *comm,
                                        const struct op_queue *op_queue)
{
    return comm->device_comm &&
           (op_queue->number == COLLECTIVE_OP_QUEUE || comm->has_kernel_transfers);
}

/* Whether its kernels have finished the call of that serial. A stream writes only 32 bits of it. */
static inline bool op_queue_kernels_passed(const struct coll_comm *comm,
                                           const struct op_queue *op_queue, uint64_t serial)
{
    const struct kernel_log *log = shm_kernel_log(&comm->shm, comm->member);
    return (int32_t)(shm_read(&log_progress(log, op_queue->number)->serial) - serial) >= 0;
}

/* Like work_run_on_cpu() for the host runner, with an adaptive copy of what others will read. */
void op_queue_run_work(struct op_queue *op_queue, const struct work *work);

/* Allocates the ring on first use. device is NULL for RING_HOST. */
coll_status op_queue_ring(struct coll_comm *comm, struct op_queue *op_queue, enum ring_kind kind,
                          struct client_device *device, struct ring **ring, struct error *err);
