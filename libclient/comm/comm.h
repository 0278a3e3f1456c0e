/*
 * One rank's side of a communicator. Its own thread holds the lock while it is in the library, and
 * the progress thread takes it in between. Failure needs no lock but its own.
 */
#pragma once

#include "base/backoff.h"
#include "libclient/client/device.h"
#include "libclient/comm/side_streams.h"
#include "plan/tuning.h"
#include "proto/shm.h"

#define SHOWN_NAME_BYTES 96

/* Where, and as whom, to join. */
struct join_params {
    char name[MAX_NAME_BYTES + 1], coordinator[MAX_NAME_BYTES + 1], token[MAX_NAME_BYTES + 1];
    bool token_is_given; /* and not the launcher's */
    int rank, size;
    coll_comm_options options; /* with the defaults filled in, and no texts */
    struct tuning tuning;
};

/* What a join asks for besides. Zero for an ordinary one. */
struct join_mode {
    Colld__Shrink *shrink;
    bool spare;
    uint32_t vacancies;
    uint64_t parent;        /* its handle */
    enum identity identity; /* these three as in peer.proto */
    uint64_t launch, together;
    char *token; /* for this join alone: a later grow needs the job's own */
};

struct coll_comm {
    struct coll_client *client;
    struct shm shm;
    struct rank_block *rank_block;
    uint32_t rank, size, member, nodes;
    bool direct;      /* the members may run plans themselves */
    bool gpus_shared; /* by some members */
    struct tuning tuning;

    pthread_mutex_t lock;
    _Atomic bool lock_wanted;           /* its own thread waits for the lock */
    _Atomic bool needs_progress_thread; /* it has calls that nobody waits for */
    bool owes_wake;                     /* it wrote something that another member may sleep on */
    uint32_t refused, last_id;
    uint64_t calls_enqueued, calls_captured; /* see private.h */
    uint64_t last_serial;
    bool in_starting_group;      /* a group that is starting has locked it */
    struct op_queue **op_queues; /* [op queue number], filled on demand */
    struct list all_op_queues, active_op_queues;
    struct list calls, spare_calls;
    uint64_t verdict_by; /* set once a time-out is reported */

    uint64_t handle, id, round_bytes, splits;
    uint32_t *local_ranks;
    int doorbell;
    struct client_device *device;                    /* or NULL */
    struct sync_points *sync_points;                 /* on demand */
    _Atomic(struct sync_point *) mapped_sync_points; /* for streams, once one has used them */
    struct side_streams side_streams;
    struct p2p_buffer *p2p; /* NULL unless the ranks reduce on their own GPUs */
    struct list mappings, captures;
    uint32_t idle_mappings, captured_calls;

    pthread_mutex_t error_lock;
    struct error err;
    _Atomic uint64_t halted_at; /* when this rank first saw it */
    _Atomic bool holding;       /* COLL_HOLD_STREAMS, until it is aborted or left */
    _Atomic bool released, aborted;
    _Atomic uint32_t other_threads; /* other threads, which leaving waits for */

    struct list node;
    struct join_params params;
    char name[SHOWN_NAME_BYTES]; /* safe to print */
};

/* join.c */
coll_status join_params_init(struct join_params *params, const coll_comm_options *options,
                             struct error *err);
/* Takes "job" or "job@host[:port]". */
coll_status join_params_address(struct join_params *params, const char *name, struct error *err);
coll_status comm_join(struct coll_client *client, const struct join_params *params,
                      struct join_mode join_mode, struct coll_comm **comm, struct error *err);
void comm_leave(struct coll_comm *comm);

/* Sets the thread's error unless the communicator can be used. */
static inline coll_status comm_check(const struct coll_comm *comm, const char *function)
{
    if (!comm)
        return last_error_null(function, "comm");
    return comm->client->inherited ? client_check(comm->client, function) : COLL_OK;
}

void comm_lock(struct coll_comm *comm);
bool comm_try_lock(struct coll_comm *comm);
/* Hands what is still in flight to the progress thread. */
void comm_unlock(struct coll_comm *comm);

static inline bool comm_is_busy(const struct coll_comm *comm)
{
    return !list_empty(&comm->active_op_queues);
}

/* Whether a call among so many of this node's ranks has reached a switch point. */
static inline bool comm_reaches_switch_point(const struct coll_comm *comm, enum switch_point point,
                                             const struct signature *signature, uint32_t size)
{
    struct call_size call = {signature->collective, size, 1,
                             signature->count * dtype_size(signature->dtype)};
    return comm->tuning.from[point] != SWITCH_NEVER && tuning_switches(&comm->tuning, point, &call);
}

/* Halts it without a word to the daemon, which is dead or frozen. */
void comm_halt(struct coll_comm *comm, const struct error *err);

/* Counted from the first time that it is asked. */
uint64_t comm_halted_for(struct coll_comm *comm);

/* The shm segment is halted. Whether the daemon has stopped using the buffers in that way, for
 * good. */
bool comm_daemon_has_let_go(const struct coll_comm *comm, enum daemon_use use);

static inline bool comm_poisons(const struct coll_comm *comm)
{
    return !(comm->params.options.flags & COLL_HOLD_STREAMS);
}

/* Halts it for a reason of this rank's, and has the daemon tell the others. Returns the verdict. */
coll_status comm_fail(struct coll_comm *comm, struct error *err);

/* The shm segment is halted. The first says whether the reason is known; the second waits for it.
 */
bool comm_has_verdict(struct coll_comm *comm);
coll_status comm_verdict(struct coll_comm *comm, struct error *err);

/* Asks the daemon who is late. It is given until verdict_by to fail the communicator. */
void comm_report_timeout(struct coll_comm *comm, uint32_t op_queue, uint64_t timeout_ms);

/* After a write that the daemon may be waiting for. */
void comm_wake_daemon(struct coll_comm *comm);

/* One wait for something in the shm segment. Zero it to start, and again after progress. */
struct comm_wait {
    struct backoff backoff;
    uint32_t bell;
    bool prepared;
};

/*
 * Call it each time that the awaited has not happened. It sleeps no longer than until, and only
 * naps if the awaited rings no bell.
 */
void comm_pause(struct coll_comm *comm, struct comm_wait *wait, uint64_t until, bool will_be_woken);

/* Waits for a condition. Returns false if the shm segment halts or the deadline passes first. */
bool comm_await(struct coll_comm *comm, bool (*holds)(void *context), void *context,
                uint64_t deadline, bool will_be_woken);

static inline uint64_t deadline_after(uint64_t timeout_ms)
{
    return clock_now() + timeout_ms * MILLISECOND;
}
