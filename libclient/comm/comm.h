/*
 * One rank's side of a communicator, and its lock. The application's thread holds the lock while it
 * is in the library, except on the fast path (direct/eager.h), and the progress thread takes it in
 * between. join/join.c creates the struct, and join/leave.c frees it. The higher layers keep their
 * state in it too, behind pointers and lists.
 */
#pragma once

#include "base/backoff.h"
#include "base/text.h"
#include "libclient/client/device.h"
#include "libclient/comm/plan_cache.h"
#include "libclient/comm/presence.h"
#include "libclient/comm/scratch.h"
#include "libclient/comm/side_streams.h"
#include "proto/shm.h"

#include <semaphore.h>

#define SHOWN_NAME_BYTES 96

/* Where, and as whom, to join. */
struct join_params {
    char name[MAX_NAME_BYTES + 1], coordinator[MAX_NAME_BYTES + 1], token[MAX_NAME_BYTES + 1];
    char description[MAX_NAME_BYTES + 1], job[MAX_NAME_BYTES + 1];
    bool token_is_given; /* and not the launcher's */
    int rank, size;
    coll_comm_options options; /* with the defaults filled in, and no texts */
    struct tuning tuning;      /* the switch points that the options ask for */
};

/* Something that a higher layer has built on a communicator, and that ends with it. */
struct attachment {
    struct list node;
    void (*watch)(struct attachment *attachment); /* by the progress thread, without the lock */
    void (*destroy)(struct attachment *attachment);
    void *event; /* after its last work on the communicator's GPU, or NULL */
};

struct coll_comm {
    /* Set while it is joined, and constant until a repair. */
    struct coll_client *client;
    struct shm shm;
    struct rank_block *rank_block; /* this rank's */
    uint32_t rank, size, member, nodes;
    bool direct;      /* the members may run plans themselves */
    bool gpus_shared; /* by some members */
    bool has_gpus;    /* on any node */
    bool all_on_gpus; /* on this one */
    struct tuning tuning;
    uint64_t handle;             /* by which the daemon knows this rank's membership */
    uint64_t id;                 /* the same on all ranks */
    _Atomic uint32_t generation; /* of the connection on which it joined, or reattached */
    struct presence *presence;   /* if it can reattach, or has kernels */
    uint32_t orphans;            /* these two as in Joined */
    char home[MAX_NAME_BYTES + 1];
    uint64_t round_bytes;
    uint32_t *local_ranks;  /* [member], ascending */
    uint32_t *global_ranks; /* [rank], or NULL; see base/text.h */
    int doorbell;
    int net_doorbell; /* these two only if it spans nodes */
    struct placement placement;
    struct client_device *device;    /* or NULL */
    struct p2p *p2p;                 /* NULL without the gpu-direct lane */
    struct device_comm *device_comm; /* its state, in GPU memory */
    bool has_kernel_transfers;       /* sends and receives use that lane too */

    pthread_mutex_t lock;      /* guards what follows, up to `failure` */
    _Atomic bool lock_wanted;  /* by the application's thread */
    _Atomic bool was_captured; /* some call, so a graph may start at any time */
    _Atomic bool rests; /* it is quiet, and whoever has the lock only waits; see p2p/quiet.h */
    _Atomic bool needs_progress_thread; /* it has calls that nobody waits for */

    struct {
        struct op_queue **by_number; /* filled on demand */
        struct list all;
        struct list active;    /* those with calls that the host drives */
        struct list deferring; /* open groups that have attempts on them; see api/group.h */
    } op_queues;

    struct {
        struct list live, spare; /* of struct call */
        uint64_t last_serial;
        uint32_t refused;       /* collectives so far */
        bool owes_wake;         /* one wrote something that another member may sleep on */
        bool in_starting_group; /* which has taken the lock */
        struct checked_range {  /* that held the last buffer of the fast path (direct/eager.c) */
            uintptr_t start;
            uint64_t bytes, changes; /* the client's allocation_changes then */
            bool is_allocation;
        } checked[SIDE_COUNT];
    } calls;

    struct {
        struct sync_points *sync_points; /* on demand; the host's calls use them too */
        _Atomic(struct sync_point *) mapped_sync_points; /* for GPUs; read without the lock */
        uint32_t *mapped_halted;                         /* see halted_map() */
        struct side_streams side_streams;
        struct list captures, untied_captures; /* see gpu/capture.h */
        void *captures_by_id;                  /* a tsearch() tree */
        uint64_t captures_swept;               /* see gpu/capture.c */
        uint32_t calls_in_graphs;              /* that are still alive */
        uint32_t calls_starting; /* that are being put on their streams, without the lock */
        uint32_t last_request_id;
        uint64_t calls_enqueued, calls_captured; /* see collclient_private.h */
    } streams;

    struct {
        struct list list;
        uint32_t idle;
    } mappings;

    struct { /* see direct/single_copy.h */
        bool tried, is_open;
        uint64_t nonce;
        pthread_t thread;
        sem_t closed;
    } anchor;

    /* For calls across nodes. */
    struct plan_cache plans;
    struct scratch_pools scratch_pools;
    uint32_t net_commands; /* posted by its threads */
    uint32_t net_accepted; /* of those, as last seen */

    /* For any thread. See failure.h and release.h. */
    struct {
        pthread_mutex_t lock; /* guards err */
        struct error err;
        _Atomic uint64_t halted_at; /* when this rank first saw it */
        uint64_t verdict_by;  /* set once a time-out is reported, under the communicator's lock */
        uint32_t reported_on; /* the connection's generation then */
        _Atomic bool holding; /* COLL_HOLD_STREAMS, until it is aborted or left */
        _Atomic bool released, aborted;
        _Atomic bool ends_repair; /* it has been aborted since the last repair began */
    } failure;
    _Atomic uint32_t other_threads; /* in coll_comm_error() or coll_comm_abort(); leaving waits */
    _Atomic bool shuts_out_threads; /* for the moment in which a repair changes it */

    /* See join/reconnect.h. */
    _Atomic bool reattaches;                        /* changes under the client's reattach lock */
    _Atomic uint32_t requests, persistent_requests; /* made so far; and held by graphs */

    bool daemon_exited, in_doubt; /* for an orphan; as in Repair */
    bool departed;                /* the daemon has been told that this rank has left */
    void *saved_inbox;            /* while it is suspended; see p2p/suspend.h */
    struct list node;             /* among the client's */
    struct list attachments;      /* guarded by the client's comms_lock */
    uint64_t splits;              /* so far */
    struct join_params params;    /* which a split, a shrink or a grow inherits */
    char name[SHOWN_NAME_BYTES];  /* or its description; safe to print */
};

/* Sets the thread's error unless the communicator can be used. */
static inline coll_status comm_check(const struct coll_comm *comm, const char *function)
{
    if (!comm)
        return last_error_null(function, "comm");
    return comm->client->inherited ? client_check(comm->client, function) : COLL_OK;
}

/* Whether the client has a new daemon, which does not know it. */
static inline bool comm_is_orphaned(const struct coll_comm *comm)
{
    return !comm->reattaches && comm->generation != comm->client->rpc.generation;
}

/* For messages to the daemon. */
static inline uint64_t comm_handle(const struct coll_comm *comm)
{
    return comm_is_orphaned(comm) ? 0 : comm->handle;
}

/* With the client's reattach lock. */
void comm_set_reattaches(struct coll_comm *comm, bool reattaches);

void comm_lock(struct coll_comm *comm);
/* For the progress thread. It also fails if the application's thread waits for the lock. */
bool comm_try_lock(struct coll_comm *comm);
/* Hands what is still in flight to the progress thread. */
void comm_unlock(struct coll_comm *comm);

static inline void comm_note_capture(struct coll_comm *comm)
{
    comm->was_captured = process_has_captured = true;
}

static inline bool comm_is_busy(const struct coll_comm *comm)
{
    return !list_empty(&comm->op_queues.active);
}

/* Whether a call among so many of this node's ranks has reached a switch point. */
static inline bool comm_reaches_switch_point(const struct coll_comm *comm, enum switch_point point,
                                             const struct signature *signature, uint32_t size)
{
    struct call_size call = {signature->collective, size, 1,
                             signature->count * dtype_size(signature->dtype)};
    return comm->tuning.from[point] != SWITCH_NEVER && tuning_switches(&comm->tuning, point, &call);
}

/* Whether a failed call's output is poisoned. Otherwise its stream is held. */
static inline bool comm_poisons(const struct coll_comm *comm)
{
    return !(comm->params.options.flags & COLL_HOLD_STREAMS);
}

/* After a write that the daemon may be waiting for. */
void comm_wake_daemon(struct coll_comm *comm);

/* After a write to one of this rank's net queues. */
void comm_wake_network(const struct coll_comm *comm, const struct net_queue *queue);

/*
 * For a call that waits outside the daemon lane. If more ranks have left than *seen, the daemon
 * looks whether it waits for one of them.
 */
void comm_ask_about_leaves(struct coll_comm *comm, uint32_t *seen);

/* UINT32_MAX for a rank on another node. */
uint32_t comm_member_of(const struct coll_comm *comm, uint32_t rank);

static inline bool member_shares_process(const struct coll_comm *comm, uint32_t member)
{
    return comm->shm.rank_blocks[member].peer_info.process == comm->rank_block->peer_info.process;
}

static inline bool comm_can_reattach(const struct coll_comm *comm)
{
    return comm->presence && comm->nodes == 1;
}
