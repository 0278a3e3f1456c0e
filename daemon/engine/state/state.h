/*
 * The engine's private structs.
 *
 * A rank's request becomes an *engine call*. That waits in a *member queue*, the daemon's side of
 * one member's op queue. The member queues that take part in the same calls form an *engine queue*:
 * all members' collectives, or the sends from one rank to another. When each of them has admitted a
 * call, those calls become one *operation*.
 *
 * An engine comm owns all of these. They belong to the engine's thread, except where a comment says
 * otherwise.
 */
#pragma once

#include "base/mailbox.h"
#include "daemon/device/device.h"
#include "daemon/engine/state/listener.h"
#include "daemon/engine/state/rank_map.h"
#include "proto/stats.h"

struct engine_call {
    struct request request; /* the daemon's own copy */
    struct member *member;
    struct sync_point *sync_point;
    struct shape shapes[SIDE_COUNT];
    struct region *regions[SIDE_COUNT];
    char *buffered_input;           /* in the envelope, for a send that the rank has buffered */
    uint64_t seq, deadline, factor; /* set when it is admitted */
    struct replay_watch *watch;     /* of a persistent call, until it is forgotten */
    bool from_shm;
    bool queued;                      /* a member queue has it, waiting or admitted */
    struct engine_call *left, *right; /* in its member queue's heap */
    struct list in_list;              /* of its watch, or of the spare calls */
    struct charge charge;
    struct message message; /* brings it from the control loop, if it came over the socket */
    size_t extent_counts[SIDE_COUNT];
    struct extent extents[];
};

/* The persistent calls of one sync point, of any graph. The engine polls it to see their replays.
 */
struct replay_watch {
    struct list node;
    uint32_t sync_point;
    struct list calls;
    void *calls_by_id;           /* a tsearch() tree */
    struct engine_call *arrived; /* the one that is being replayed, or NULL */
};

struct member_queue {
    struct engine_queue *queue;
    struct member *member;
    uint32_t number; /* of the op queue, as this member knows it */
    struct queue_head *head;
    struct envelope_ring envelopes; /* none if no other member would read them */
    struct engine_call *waiting;    /* the first of a heap */
    struct engine_call *current;    /* the one that has been admitted, or NULL */
    struct timing timing;           /* of current */
    bool draining; /* current is done, but its stream still uses the member's rings */
};

struct engine_queue {
    struct engine_comm *comm;
    struct list in_comm, in_active;
    /* A queue numbers ranks and nodes by its own placement. In a pair, the sender is rank 0. */
    const struct placement *placement;
    uint32_t self; /* this node */
    bool is_pair;
    uint32_t pair[2];             /* the sender's and the receiver's rank in the communicator */
    struct engine_call *buffered; /* the send that the receiver's call meets, if that has ended */
    struct engine_operation *operation; /* under way, or NULL */
    uint64_t unmaps_awaited;            /* before the operation's calls may end; see region.h */
    uint32_t member_queue_count;
    struct member_queue member_queues[];
};

/* How far a member's streams have been released since the engine comm failed. */
struct stream_release {
    enum { RELEASE_HELD, RELEASE_POISONING, RELEASE_DONE } stage;
    struct device_user user;
    struct region *region; /* of the poison request under way, or NULL */
    uint32_t sync_point, fills;
    bool refused;
};

/* One of the communicator's ranks on this node. */
struct member {
    /* Constant, so both threads read them. */
    struct engine_comm *comm;
    uint32_t index, rank;
    struct rank_block *rank_block;

    /* The engine's. */
    uint32_t accepted;                   /* the private original of rank_block->accepted */
    struct member_queue **member_queues; /* [op queue], filled on demand */
    struct list watches, spare_calls;
    struct replay_watch **watch_at; /* [sync point], once there is one */
    bool gone;
    struct stream_release release;

    struct {
        _Atomic size_t call_bytes; /* what its calls cost the daemon; both threads create calls */
        struct charge net_charges[NET_COSTS]; /* progress threads take them */
        _Atomic bool died;                    /* set by the control loop */
    } shared;

    struct {
        bool timed_out;
    } control;

    /* As in struct engine_comm. */
    struct {
        struct message leave;
    } to_engine;
    struct {
        struct message left;
        struct leave_event *event; /* NULL if the engine comm has failed */
    } to_control;
};

/* How the engine's thread shares its time with an engine comm. See engine.c. */
struct comm_schedule {
    struct list in_awake;
    struct account *account; /* the rank map's, at hand */
    bool polling;            /* it awaits something that rings no doorbell */
    bool arriving;           /* replays still come in, so their order is not yet known */
    int64_t allowance;       /* see struct device_user */
    uint64_t idle_since;     /* 0 if it has just moved, or been woken */
};

/* The ranks that have left or died, on any node. */
struct comm_leaves {
    struct leave_event **of_rank;         /* [rank], once there is one */
    const struct leave_event *first_gone; /* with the fewest collectives finished */
    const struct leave_event *dead;       /* the first that died */
    const struct leave_event *crashed;    /* the first not known to have exited with status 0 */
    uint64_t grace_ends;                  /* for the calls that those two had finished */
};

/* How far the wait for buffered messages has come. See backlog.h. */
struct backlog {
    enum { BACKLOG_IN_PASS, BACKLOG_AWAITS_NODES, BACKLOG_OVER } phase;
    uint32_t passes;           /* that have ended */
    uint32_t receiver, sender; /* the member whose turn it is, and the rank */
    uint64_t *sent;            /* [rank]: sends to that member, once `counted` */
    bool counted;
    bool found; /* this pass has had to wait */
};

/* The control loop's own part of an engine comm. */
struct comm_control {
    const struct engine_comm_listener *listener;
    void *context;
    bool failure_posted; /* or heard of: the listener is told of no further one */
};

/*
 * The messages between the two threads, with what they carry. Each is posted at most once, or
 * for `passed` once until it is answered. So none can fail for want of memory, and the sender
 * writes its data only before posting it.
 */
struct comm_to_engine {
    struct message open, fail, passed, close;
    struct error err; /* with `fail` */
    bool again;       /* with `passed` */
};

struct comm_to_control {
    struct message opened, failed, stalled, passed, closed;
    struct error err;      /* with `failed` */
    bool failure_is_local; /* with `failed`: each node fails by itself, so none need be told */
    bool found;            /* with `passed` */
    struct {
        uint32_t member, op_queue;
        uint64_t timeout_ms;
    } stall; /* with `stalled` */
};

struct engine_comm {
    /* Constant, so both threads read them. */
    const struct rank_map *rank_map;
    const struct shm *shm;
    uint32_t member_count;

    /* The engine's. */
    bool failed, stalled, closing;
    struct net_comm *net_comm; /* NULL on one node, and once it has failed or is closing */
    bool net_holds;            /* it has not yet let go of the shm segment and the pools */
    struct list queues, active_queues;
    uint32_t uses[USE_COUNT]; /* see engine_comm_begin_use() */
    struct comm_schedule schedule;
    struct comm_leaves leaves;
    struct backlog backlog;

    struct comm_control control;
    struct comm_to_engine to_engine;
    struct comm_to_control to_control;

    struct member members[];
};

#define COMM_OF(message, field) CONTAINER_OF(message, struct engine_comm, field)

/* What its member queue with this index brings to the operation. A sender may be ahead by now. */
static inline struct engine_call *engine_queue_call(const struct engine_queue *queue,
                                                    uint32_t index)
{
    return !index && queue->buffered ? queue->buffered : queue->member_queues[index].current;
}

/* From a rank of the queue to that of the communicator. */
static inline uint32_t engine_queue_comm_rank(const struct engine_queue *queue, uint32_t rank)
{
    return queue->is_pair ? queue->pair[rank] : rank;
}

/* The rank, within the queue, of its member queue with this index. */
static inline uint32_t engine_queue_rank(const struct engine_queue *queue, uint32_t index)
{
    return placement_ranks(queue->placement, queue->self)[index];
}
