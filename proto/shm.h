/*
 * The shm segment is the memory that one communicator's ranks on a node (its members) share with
 * the daemon. It is one sealed, sparse memfd, so only the parts in use cost anything.
 *
 * A member's calls on one op queue run one at a time. A call starts by taking the op queue's *queue
 * head*, which gives it the next turn, and then shows its signature in a *post*. The rank does that
 * for calls that it drives itself, and the daemon for calls on a stream, when the stream gets
 * there. Calls that need the daemon then talk to it through a *sync point*.
 *
 * Members can write anywhere, so they trust each other as one job does. The daemon trusts none of
 * it: it copies what it reads, checks the copy, and keeps its own indices private.
 */
#pragma once

#include "proto/limits.h"
#include "proto/request.h"

#include <pthread.h>
#include <stdatomic.h>

/* Twice the cache line, which keeps prefetchers from pairing two writers' lines. */
#define APART _Alignas(128)

#define SHM_QUEUE 256
#define SHM_SYNC_POINTS 4096
#define SHM_RECORDER_CALLS 64
#define EAGER_BYTES (8 * KIB)
#define BOUNCE_BYTES (256 * KIB)
/* Posts grow with the square of the members, so a shm segment with more has no bounce buffers. */
#define MOST_MEMBERS_BOUNCED 16

enum lane { LANE_DIRECT, LANE_DAEMON, LANE_GPU_DIRECT, LANE_COUNT };

/* Where a communicator's GPU reductions run. */
enum gpu_placement {
    GPU_PLACEMENT_NONE,
    GPU_PLACEMENT_DAEMON,       /* in the daemon: fused on a shared GPU, else on the CPU */
    GPU_PLACEMENT_RANKS,        /* on each rank's own stream */
    GPU_PLACEMENT_RANKS_SMALL,  /* small ones there, large ones fused in the daemon */
    GPU_PLACEMENT_THROUGH_HOST, /* the daemon cannot use the GPU, so ranks stage to host memory */
    GPU_PLACEMENT_COUNT
};

/*
 * A counter that a GPU stream can wait on as one 64-bit word. Streams write only the low half, so
 * setting the high half releases every wait on it for good, in graphs too.
 */
struct flag {
    _Alignas(8) _Atomic uint32_t value;
    _Atomic uint32_t failed;
};

struct counters {
    struct {
        APART struct flag flag;
    } of[COUNTER_COUNT];
};

static inline void counters_reset(struct counters *counters)
{
    for (int counter = 0; counter < COUNTER_COUNT; counter++)
        atomic_store_explicit(&counters->of[counter].flag.value, 0, memory_order_relaxed);
}

/* sync point.go: 0, GO_START, one more for each staged slot that is done, and at last GO_DONE. */
#define GO_START 1U
#define GO_DONE 0x7fffffffU
#define GO_DEVICE_PLAN (GO_DONE + 1) /* instead, if all requests have REQUEST_DEVICE_PLAN */

struct sync_point {
    _Alignas(64) struct flag go; /* by the daemon; a stream zeroes it once it has passed */
    _Atomic uint32_t arrived;    /* by a stream: the request's id */
    _Atomic uint32_t filled;     /* by the rank: slots staged, and so also drained a lap ago */
    _Atomic uint64_t factor;
};

/*
 * A call on a stream usually ends with a kernel that poisons its output if it has failed. Where
 * that kernel would cost a turn on a shared GPU, the rank leaves this order instead. If the call
 * fails, its sync point stays shut until the stream has arrived and the order has been carried out.
 */
enum poison_state {
    POISON_NONE,
    POISON_DUE,
    POISON_BY_DAEMON, /* under way */
    POISON_REFUSED,   /* the daemon cannot, so the rank must */
    POISON_BY_RANK,
};

struct poison_request {
    _Atomic uint32_t state;
    uint64_t region;
    uint64_t address;        /* the region's, in the rank */
    struct extent ranges[2]; /* in bytes: before and after a block that is in place */
};

struct queue_head {
    _Alignas(64) _Atomic uint32_t taken;
    _Atomic uint32_t refused; /* by the rank: signature.refused for a graph's next replay */
    _Atomic uint64_t seq;     /* calls started */
    _Atomic uint64_t retired; /* calls finished, replays aside: the next one's ticket */
};

/*
 * A queue head has two posts, for odd and even turns. Nobody finishes a turn before all have posted
 * it, so nobody still reads the envelope that is about to be rewritten.
 */
struct envelope {
    APART _Atomic uint64_t seq; /* written last */
    struct signature signature;
    uint64_t factor;
    uint16_t lane;    /* the one that this member would like */
    uint16_t bounced; /* its input, if any, is in its bounce buffer too */
    union {
        _Alignas(16) uint8_t input[EAGER_BYTES]; /* of a small call */
        struct placed_buffer buffers[SIDE_COUNT];
    };
    struct counters counters;
    /* Held while the member uses the others' buffers. It is robust, so a death lets go of it. */
    APART pthread_mutex_t access;
    APART struct extent extents[SIDE_COUNT][MAX_LOCAL_RANKS];
};

struct call_record {
    struct signature signature;
    uint64_t seq;
    uint32_t op_queue, lane;
};

#define PEER_INFO_STAGES 4

/* What ranks on GPUs tell each other while they join, to set up their p2p buffers. */
struct peer_info {
    _Atomic uint32_t answers[PEER_INFO_STAGES];
    uint64_t process; /* random */
    uint16_t vendor, ordinal, processors, queues;
    uint8_t uuid[16];
    uint64_t address; /* by which members in the same process find the p2p buffer */
    uint8_t handle[64];
};

struct rank_block {
    APART _Atomic uint32_t left;
    _Atomic uint32_t gpu_placement;
    _Atomic uint32_t sync_points_used; /* those beyond were never taken */
    _Atomic uint32_t holds; /* reasons not to release the member's streams after a failure */
    struct peer_info peer_info;

    APART _Atomic uint64_t calls; /* started, on all op queues; indexes the history */
    _Atomic uint64_t bytes;
    struct call_record recorder[SHM_RECORDER_CALLS];

    APART _Atomic uint32_t submitted; /* by the rank */
    APART _Atomic uint32_t accepted;  /* by the daemon */
    struct request queue[SHM_QUEUE];
};

/* What the daemon may be doing with the ranks' buffers. */
enum daemon_use {
    USE_HOST, /* an operation is under way */
    USE_GPU,  /* work on memory that streams write is, or sync points are being opened */
    USE_COUNT
};

struct shm_header {
    /* Set by whoever fails first, before it gives up its buffers. No call succeeds after it. */
    APART _Atomic uint32_t halted;
    _Atomic uint32_t status; /* the daemon's verdict, written after its text */
    _Atomic uint32_t daemon_asleep;
    _Atomic uint32_t traced; /* by the daemon */

    APART _Atomic uint32_t sleepers; /* a bit per member, modulo 32 */
    _Atomic uint32_t futex;          /* the futex that they sleep on */

    /*
     * The daemon sets a word and then reads `halted`; a rank halts and then reads the word. So if
     * the rank finds it clear, that use has ended for good, however long the daemon is stopped.
     */
    APART _Atomic uint32_t in_use[USE_COUNT];

    APART char text[ERROR_TEXT_SIZE];
};

/* One process's mapping of a shm segment. */
struct shm {
    struct shm_header *header;
    struct counters
        *gpu_counters; /* [member]; these and the sync points start on page boundaries */
    /*
     * [member]. 1 until any member's streams are released, which then signal whatever their p2p
     * buffers hold. Only the member's own release sets `failed`.
     */
    struct flag *intact;
    struct sync_point *sync_points; /* for each member SHM_SYNC_POINTS, and then its claims */
    size_t sync_points_bytes;       /* of one member */
    struct poison_request *poison_requests; /* [member][SHM_SYNC_POINTS] */
    struct rank_block *rank_blocks;         /* [member] */
    struct queue_head *heads;               /* [member][op queue] */
    struct envelope *envelopes;             /* [op queue, with members for peers][member][2] */
    char *bounce_buffers;                   /* BOUNCE_BYTES for each post, or NULL */
    struct call_stats *stats;               /* see ledger.h */
    size_t bytes;
    uint32_t members, size;
};

size_t shm_bytes(uint32_t members, uint32_t size);
coll_status shm_map(struct shm *shm, int fd, uint32_t members, uint32_t size, struct error *err);
void shm_unmap(struct shm *shm);

static inline struct sync_point *shm_sync_point(const struct shm *shm, uint32_t member,
                                                uint32_t sync_point)
{
    return &shm->sync_points[member * (shm->sync_points_bytes / sizeof(struct sync_point)) +
                             sync_point];
}

/*
 * A replay that arrives must follow the op queue's calls up to this ticket, modulo 2^32. A stream
 * may write it, so it lies with the sync points. See libclient/gpu/replay_order.h.
 */
static inline _Atomic uint32_t *shm_replay_fence(const struct shm *shm, uint32_t member,
                                                 uint32_t op_queue)
{
    return (_Atomic uint32_t *)shm_sync_point(shm, member, SHM_SYNC_POINTS) + op_queue;
}

static inline struct poison_request *shm_poison_request(const struct shm *shm, uint32_t member,
                                                        uint32_t sync_point)
{
    return &shm->poison_requests[(size_t)member * SHM_SYNC_POINTS + sync_point];
}

static inline uint32_t shm_sync_points_used(const struct shm *shm, uint32_t member)
{
    return (uint32_t)min_u64(atomic_load(&shm->rank_blocks[member].sync_points_used),
                             SHM_SYNC_POINTS);
}

static inline struct queue_head *shm_queue_head(const struct shm *shm, uint32_t member,
                                                uint32_t op_queue)
{
    return &shm->heads[(size_t)member * op_queue_count(shm->size) + op_queue];
}

/* local_op_queue is like an op queue, but names the peer by its member number. */
static inline struct envelope *shm_envelopes(const struct shm *shm, uint32_t member,
                                             uint32_t local_op_queue)
{
    return &shm->envelopes[2 * ((size_t)local_op_queue * shm->members + member)];
}

/* Room for an input that is too large for the envelope. It may be rewritten when the envelope may.
 */
static inline char *shm_bounce_buffer(const struct shm *shm, const struct envelope *envelope)
{
    return shm->bounce_buffers + (size_t)(envelope - shm->envelopes) * BOUNCE_BYTES;
}

static inline bool shm_halted(const struct shm *shm)
{
    return atomic_load_explicit(&shm->header->halted, memory_order_acquire);
}

#define NO_TICKET UINT64_MAX

/* Returns the call's turn, from 1, or 0 if it must still wait. Replays have no ticket. */
static inline uint64_t queue_head_acquire(struct queue_head *head, uint64_t ticket)
{
    if (ticket != NO_TICKET && atomic_load_explicit(&head->retired, memory_order_acquire) != ticket)
        return 0;
    if (atomic_exchange_explicit(&head->taken, 1, memory_order_acquire))
        return 0;
    uint64_t seq = atomic_load_explicit(&head->seq, memory_order_relaxed) + 1;
    atomic_store_explicit(&head->seq, seq, memory_order_relaxed);
    return seq;
}

static inline void queue_head_release(struct queue_head *head, uint64_t ticket)
{
    if (ticket != NO_TICKET)
        atomic_store_explicit(&head->retired, ticket + 1, memory_order_release);
    atomic_store_explicit(&head->taken, 0, memory_order_release);
}

static inline void envelope_publish(struct envelope *envelope, uint64_t seq,
                                    const struct signature *signature, uint64_t factor,
                                    enum lane lane)
{
    envelope->signature = *signature;
    envelope->factor = factor;
    envelope->lane = (uint16_t)lane;
    atomic_store_explicit(&envelope->seq, seq, memory_order_release);
}

/* Adds a call to the member's history. Returns the entry, whose lane may be corrected later. */
struct call_record *rank_block_record(struct rank_block *rank_block,
                                      const struct call_record *record, uint64_t bytes);

#define ANY_OP_QUEUE UINT32_MAX

/* Copies the member's latest call on the op queue, if the history still holds one. */
bool rank_block_last_call(const struct rank_block *rank_block, uint32_t op_queue,
                          struct call_record *record);

/*
 * To sleep: shm_prepare_sleep(), check once more for what is awaited, shm_sleep(). Whoever
 * writes what others may await calls shm_wake() afterwards. Each side has a full fence between
 * its write and its read, so at least one sees the other.
 */
#define EVERY_MEMBER UINT32_MAX

static inline uint32_t member_bit(uint32_t member)
{
    return 1U << member % 32;
}

uint32_t shm_prepare_sleep(const struct shm *shm, uint32_t member);
void shm_sleep(const struct shm *shm, uint32_t member, uint32_t seen, uint64_t deadline);
void shm_wake(const struct shm *shm, uint32_t member_bits);

/*
 * After a failure, once USE_GPU has ended and the member has no holds: lets the waits of its
 * streams pass, now and in later replays. Sync points with a poison request stay shut.
 */
void shm_release_streams(const struct shm *shm, uint32_t member);

/* Releases a sync point whose poison request has been carried out, or given up. */
void shm_release_sync_point(const struct shm *shm, uint32_t member, uint32_t sync_point);
