/*
 * The engine's own state.
 *
 * A request becomes a *call*, which waits in a *member queue*: the daemon's side of one member's
 * queue head. The member queues that take part in the same calls form a *op queue*. When each of an
 * op queue's member queues has admitted a call, they become one *operation*.
 */
#pragma once

#include "base/mailbox.h"
#include "daemon/device/gpu.h"
#include "daemon/device/host.h"
#include "daemon/engine/engine.h"
#include "daemon/engine/engine_comm.h"
#include "proto/stats.h"

struct engine_call {
    struct request request;
    struct member *member;
    struct sync_point *sync_point;
    struct shape shapes[SIDE_COUNT];
    struct region *regions[SIDE_COUNT];
    uint64_t seq, deadline, factor; /* set when it is admitted */
    struct replay_watch *watch;     /* of a persistent call, until it is forgotten */
    bool from_shm;
    bool queued;                      /* a member queue has it, waiting or admitted */
    struct engine_call *left, *right; /* in its member queue's heap */
    struct list in_list;              /* of its watch, or of the spare calls */
    struct charge charge;
    struct message message;
    size_t extent_counts[SIDE_COUNT];
    struct extent extents[];
};

/* A sync point that persistent calls arrive at. */
struct replay_watch {
    struct list node;
    uint32_t sync_point;
    struct list calls;
    void *calls_by_id; /* a tsearch() tree */
    struct engine_call *arrived;
};

struct member_queue {
    struct engine_queue *queue;
    struct member *member;
    uint32_t number; /* the op queue, as this member knows it */
    struct queue_head *head;
    struct envelope *envelopes;  /* NULL if no other member would read them */
    struct engine_call *waiting; /* the first of a heap */
    struct engine_call *current;
    struct timing timing; /* of current */
    bool draining;        /* current is done, but its stream still uses the member's rings */
};

struct engine_queue {
    struct engine_comm *comm;
    struct list in_comm, in_active;
    /* Within an op queue, ranks and nodes are numbered by its own placement. */
    const struct placement *placement;
    uint32_t self;
    bool is_pair;
    uint32_t pair[2]; /* the sender's and the receiver's rank in the engine comm */
    uint64_t operations;
    struct engine_operation *operation;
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

struct member {
    struct engine_comm *comm;
    uint32_t index, rank;
    struct rank_block *rank_block;
    uint32_t accepted;
    struct member_queue **member_queues; /* [op queue number], filled on demand */
    struct list watches, spare_calls;
    struct replay_watch **watch_at; /* [sync point], once there is one */
    _Atomic size_t call_bytes;      /* what its calls cost the daemon */
    bool gone;
    _Atomic bool died; /* set by the control loop */
    bool timed_out;    /* the control loop's own */
    struct leave_event *event;
    struct stream_release release;
    struct message leave, departed;
};

struct engine_comm {
    const struct rank_map *rank_map;
    const struct shm *shm;
    const struct engine_comm_listener *listener;
    void *context;
    struct net_comm *net_comm;
    size_t incast_eager_bytes; /* see run.crowds */
    struct list queues, active_queues;

    struct list in_awake;
    bool polling;      /* it awaits something that rings no doorbell */
    bool arriving;     /* replays still come in, so their order is not yet known */
    int64_t allowance; /* see device_user */
    uint64_t idle_for; /* the engine's sweeps since it last moved */

    struct leave_event **leave_events;    /* [rank], once there is one */
    const struct leave_event *first_gone; /* with the fewest collectives */
    const struct leave_event *dead;
    uint64_t fail_by;

    uint32_t uses[USE_COUNT];

    bool failed, stalled, closing;
    bool failure_is_local; /* every node reaches it by itself, when its own ranks are through */
    struct error err;
    struct {
        uint32_t member, op_queue;
        uint64_t timeout_ms;
    } stall;

    /* The control loop's own. */
    bool failure_posted;
    struct error posted_error;

    /* Each is posted at most once, so none can fail for want of memory. */
    struct message open, fail, close, opened, has_failed, has_stalled, closed;

    uint32_t member_count;
    struct member members[];
};

/* engine.c */
bool engine_thread_add(struct engine_comm *comm);
void engine_thread_remove(struct engine_comm *comm);
void engine_thread_wake(struct engine_comm *comm);

/* team.c */
enum comm_progress { PROGRESS_NONE, PROGRESS_SOME, PROGRESS_CLOSED };
enum comm_progress engine_comm_progress(struct engine_comm *comm);
void engine_comm_fail(struct engine_comm *comm, const struct error *err);
void engine_comm_fail_with(struct engine_comm *comm, coll_status status, const char *format, ...)
    PRINTF_LIKE(3);
void engine_comm_stall(struct engine_comm *comm, const struct engine_call *call);

/* release.c */

/* Returns false if the shm segment has halted: then nothing may touch a buffer. End the use either
 * way.
 */
bool engine_comm_begin_use(struct engine_comm *comm, enum daemon_use use);
void engine_comm_end_use(struct engine_comm *comm, enum daemon_use use);

/* For an engine comm that has failed. Returns false while it has work on a GPU. */
bool engine_comm_release_streams(struct engine_comm *comm);

/* departure.c */
void member_leave(struct member *member);
void engine_comm_note_leave(struct engine_comm *comm, struct leave_event *event);
void engine_comm_check_dead(struct engine_comm *comm);
void member_queue_check_leaves(const struct member_queue *member_queue);

/* call.c; engine_call_new() and engine_call_decode() may run on any thread */
struct engine_call *engine_call_new(struct member *member, size_t extent_count, struct error *err);
struct engine_call *engine_call_decode(struct member *member, const Colld__Submit *submit,
                                       struct error *err);
coll_status engine_call_check(struct engine_call *call, struct error *err);
void engine_call_free(struct engine_call *call);
void engine_call_destroy(struct engine_call *call);
void engine_call_describe(const struct engine_call *call, char *text, size_t size);

/* intake.c */
void member_intake(struct member *member, struct engine_call *call);
bool member_progress(struct member *member);
void member_forget(struct member *member, uint32_t sync_point);
void member_clear(struct member *member);

/* track.c */
void engine_queue_add(struct engine_call *call);
void queue_note_all_arrived(struct engine_queue *queue); /* every rank has arrived */
bool engine_queue_progress(struct engine_queue *queue);
bool engine_queue_is_quiet(struct engine_queue *queue);
void engine_queue_free(struct engine_queue *queue);

static inline uint32_t engine_queue_comm_rank(const struct engine_queue *queue, uint32_t rank)
{
    return queue->is_pair ? queue->pair[rank] : rank;
}

/* A member queue's rank within its op queue. */
static inline uint32_t engine_queue_rank(const struct engine_queue *queue, uint32_t index)
{
    return placement_ranks(queue->placement, queue->self)[index];
}

/* operation.c */
struct engine_operation *
operation_start(struct engine_queue *queue); /* NULL if it failed the engine comm */
bool operation_advance(struct engine_operation *operation);
bool operation_succeeded(const struct engine_operation *operation);
bool operation_is_quiet(const struct engine_operation *operation);
void operation_free(struct engine_operation *operation);
void operations_clear(void);
