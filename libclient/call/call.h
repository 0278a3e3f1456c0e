/*
 * A call is one operation of this rank. The communicator owns and recycles the structs, and its
 * lock guards them.
 *
 * A call on a stream is enqueued and then freed. The host drives any other: it waits in its op
 * queue, and then goes through phases, none of which blocks. The caller's thread or the progress
 * thread runs those.
 *
 * Two kinds of call have no caller. A fused call runs in place of several small allreduces, its
 * pieces (progress/fusion.h). A stand-in holds a stream at a sync point while the host drives the
 * real call (stream/start.c).
 */
#pragma once

#include "libclient/queue/op_queue.h"
#include "plan/gpu/gpu.h"
#include "proto/stats.h"

enum call_mode { MODE_BLOCKING, MODE_REQUEST, MODE_STREAM };

enum call_progress { PROGRESS_NONE, PROGRESS_SOME, PROGRESS_DONE };

struct operand {
    char *base;
    uint64_t span;                /* bytes; 0 if the call does not touch it */
    struct client_device *device; /* NULL in host memory */
    struct gpu_pointer where;     /* set if a driver is in use, and it has no host region */
    uint64_t region, offset;      /* 0 unless the daemon can reach it */
};

struct address_range {
    uintptr_t start, end;
};

static inline struct address_range operand_addresses(const struct operand *operand)
{
    return (struct address_range){(uintptr_t)operand->base,
                                  (uintptr_t)operand->base + operand->span};
}

static inline bool ranges_overlap(struct address_range a, struct address_range b)
{
    return max_u64(a.start, b.start) < min_u64(a.end, b.end);
}

/* Events by which it follows the default streams of both buffers and the factor, and replays. */
enum { CALL_DEFAULT_STREAMS = 3, CALL_REPLAYS = 3, CALL_EVENTS = 4 };

/* What the caller asked for. */
struct call_spec {
    struct signature signature;
    struct shape shapes[SIDE_COUNT];
    struct operand operands[SIDE_COUNT];
    uint32_t kept;   /* a block of the output that is the input in place, and is only read */
    bool overwrites; /* an alltoall in place, whose input must be staged */
    uint64_t factor, timeout_ms;
    const void *device_factor; /* instead of factor */
    struct client_device *factor_device;
    const uint64_t *length; /* see transfer_measured() */
    enum call_mode mode;
    void *stream;
    bool may_swap;   /* see CALL_MAY_SWAP */
    bool spins;      /* see CALL_SPINS */
    bool unbuffered; /* see CALL_UNBUFFERED */
    /* In its group, from 1: its own place, and that of the last call whose memory it waits for. */
    uint32_t place, after;
};

/* A call that has published its envelope on the fast path (direct/eager.h). */
struct started_call {
    uint64_t seq; /* 0 if it has not even begun */
    struct call_record *record;
    uint64_t waited_since;
};

struct call {
    struct coll_comm *comm;
    struct op_queue *op_queue;
    struct call_spec spec;
    struct list in_comm;
    struct list in_queue; /* of its group, its op queue, or the call that it was fused into */
    struct list pieces;   /* the calls that were fused into this one */
    uint64_t serial;      /* its place among all of the communicator's calls */
    struct client_device *device; /* whose stream copies for it, or NULL for the CPU */
    struct ring *ring;            /* if it stages a buffer */

    /* While the host drives it. */
    struct {
        /* A phase that fails halts the communicator, and makes no progress. */
        enum call_progress (*phase)(struct call *call);
        bool will_be_woken;    /* by what it waits for; otherwise that must be polled */
        bool direct;           /* all ranks chose that lane, so the daemon does not see the call */
        uint32_t eager_rounds; /* see node_method */
        uint32_t envelopes_seen, leaves_seen;
        uint64_t ticket, seq, all_lanes_seq;
        uint64_t after_serial; /* of the op queue's last kernel before it, or 0 */
        uint64_t deadline;     /* 0 until it first has to wait */
        uint64_t bytes;
        struct call_record *record; /* its entry in the flight recorder */
        struct timing timing;
        bool has_waited; /* for a peer, so that timing.met is worth reading */
        struct started_call early;
        struct single_copy_way *way;          /* if it may take either; see direct/single_copy.h */
        uint64_t offering_time, meeting_time; /* for that */
        bool leased[SIDE_COUNT], single_copy, holds_streams; /* see lease.h */
        struct sync_point *held_sync_point; /* where a stream waits for it, if it was made on one */
        enum { FAILURE_FRESH, FAILURE_DRAINING, FAILURE_POISONING } failure;
    } host;

    /* While it is put on a stream. */
    struct {
        bool in_kernel;       /* of the gpu-direct lane */
        bool enqueues;        /* it started before any failure */
        bool follows_replays; /* it is in no graph, but its op queue has calls that are */
        bool on_side_stream;
        void *own_stream;  /* the caller's, while spec.stream is a side stream */
        bool yields;       /* see stream/hardware_queues.h */
        bool shares_group; /* with other op queues' calls; see gpu/whole.h for these three */
        bool ends_run;     /* in that group, its op queue has no such call right after it */
        char *whole;       /* its message in call->ring, or NULL */
        struct host_copies *host_copies; /* not yet on the stream; see gpu/copy.h */
        uint32_t wave;           /* how many calls of its group precede it on its op queue */
        struct capture *capture; /* or NULL */
        struct poison *poison;
        uint32_t stage; /* how often its op queue has changed lanes in its group */
        struct home_stream {
            struct client_device *device; /* NULL unless spec.stream stands in for this one */
            void *stream;
        } home;
    } stream;

    /* In the gpu-direct lane. */
    struct {
        char *buffers[SIDE_COUNT]; /* as the kernel reaches them */
        const void *factor;
        uint64_t offers[SIDE_COUNT]; /* see p2p/exports.h */
        uint64_t ticket, serial;     /* as in struct device_batch */
        uint64_t count; /* in the kernel log, once a call that the host drives is done */
        bool is_staged; /* see p2p/staging.h */
        bool follows_host, launched;
        struct call_across across;
        uint32_t distance; /* to its peer round the ring of ranks, from 1; 0 for a collective */
        struct call *previous, *last; /* of its run, while a group is sorted */
    } kernel;

    /* If the daemon takes part. */
    struct {
        struct request request;
        uint32_t generation;           /* of the connection whose regions that names */
        struct sync_point *sync_point; /* for a call on a stream, as the GPU sees it */
    } proxy;

    /* See gpu_work.h. */
    struct {
        bool lacks_event; /* it has enqueued work that no event follows yet */
        struct call_event {
            struct client_device *device;
            void *event;
        } events[CALL_EVENTS];
    } gpu_work;

    /* What the caller sees. */
    bool started, done; /* a freed call stays done until this thread takes it again */
    int fd;             /* of coll_request_fd(), or -1 */
    struct error err;   /* once it is done */

    /* Memory that stays with the struct, for the next call. */
    struct {
        struct extent *extents; /* [side][rank] */
        char *packed;           /* room for the pieces' data */
        size_t packed_bytes;
    } reused;
};

struct coll_request {
    struct call call;
};

/* The communicator's lock is held for all of these. */
struct call *call_new(struct coll_comm *comm);
void call_free(struct call *call);
void calls_clear(struct coll_comm *comm);

/* Ends a call that the host drives, and its pieces; with an error, if it failed. */
void call_complete(struct call *call, const struct error *err);

/* Frees a call that is done. Returns its status, and sets the thread's error. */
coll_status call_collect(struct call *call);

/*
 * The next run of adjacent blocks of a buffer, from *block on. It is empty after the last. An
 * output's block that is the input in place is left out.
 */
struct byte_range spec_next_range(const struct call_spec *spec, enum side side, uint32_t *block);

/* A group's strands must not wait for each other: a peer may make its calls one by one. */
enum strand { STRAND_COLLECTIVES, STRAND_RECEIVES, STRAND_SENDS, STRAND_COUNT };

enum strand call_strand(const struct call *call);

/* Sets each call's wave. */
void calls_number_waves(struct call *const *calls, size_t count);

/* The phase of a call that will make no more progress. */
enum call_progress phase_failed(struct call *call);

/* Moves on to a phase, and runs it at once. */
static inline enum call_progress call_enter(struct call *call,
                                            enum call_progress (*phase)(struct call *))
{
    call->host.phase = phase;
    call->host.will_be_woken = true;
    enum call_progress progress = phase(call);
    return progress == PROGRESS_NONE ? PROGRESS_SOME : progress;
}

static inline bool call_touches_gpu(const struct call *call)
{
    const struct operand *operands = call->spec.operands;
    return operands[SIDE_INPUT].device || operands[SIDE_OUTPUT].device;
}

/*
 * Whether a fused call copies its pieces to one buffer. Otherwise its buffer's addresses only stand
 * for the pieces, end to end, and copy_staged() translates them.
 */
static inline bool call_is_packed(const struct call *call)
{
    return !list_empty(&call->pieces) && call->spec.mode != MODE_STREAM && !call_touches_gpu(call);
}

static inline struct byte_range operand_range(const struct call *call, enum side side)
{
    return (struct byte_range){call->spec.operands[side].base, call->spec.operands[side].span};
}

static inline struct view call_own_view(const struct call *call, enum side side)
{
    return (struct view){.base = call->spec.operands[side].base, .shape = call->spec.shapes[side]};
}
