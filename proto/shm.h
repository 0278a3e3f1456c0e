/*
 * The shm segment is the memory that a communicator's ranks on one node share with each other and
 * with the daemon. Those ranks are its *members*, numbered from 0 in rank order. The daemon creates
 * it as one sealed, sparse memfd, so only the parts in use cost anything. Any thread of any of
 * these processes may use it; the comments say who writes what.
 *
 * The life of a call explains most of the layout:
 *
 *   1. Each call belongs to an *op queue* (see request.h), whose calls run one at a time. It starts
 *      by taking its member's *queue head*, which gives it the next sequence number. The rank does
 *      that for a call that it drives itself. For a call on a GPU stream the daemon does, when the
 *      stream gets there.
 *   2. The call is noted in the flight recorder, in the member's *rank block*.
 *   3. If all its ranks are on this node, it shows its signature in an *envelope*, so that the
 *      members can check that they made the same call.
 *   4. In the direct lane, the ranks then move the data themselves: through the envelopes if it is
 *      small, and else in rounds, which they count in the envelopes' counters.
 *   5. For any other call, the rank has put a request in its rank block or sent it over the socket.
 *      The rank or its stream waits at a *sync point* until the daemon releases it.
 *
 * A failure *halts* the segment for good; see struct shm_header. The segment of a communicator of
 * one node can outlive its daemon; see daemon/comm/reattach.h.
 *
 * Members can write anywhere in it, so they must trust each other, as the ranks of one job do. The
 * daemon trusts none of it: it copies what it reads, checks the copy, and keeps its own indices
 * private.
 */
#pragma once

#include "proto/kernel_log.h"
#include "proto/limits.h"
#include "proto/net_queue.h"
#include "proto/request.h"

#include <pthread.h>
#include <stdatomic.h>

/* Twice the cache line, which keeps prefetchers from pairing two writers' lines. */
#define APART _Alignas(128)

#define SHM_QUEUE 256         /* requests in a rank block */
#define SHM_SYNC_POINTS 4096  /* of each member */
#define SHM_RECORDER_CALLS 64 /* in a member's flight recorder */
#define EAGER_BYTES (8 * KIB) /* of data in an envelope */
#define BOUNCE_BYTES (256 * KIB)
#define SENDER_ENVELOPES 16 /* for each receiver; a power of two */
/*
 * Op queues grow with the square of the members. So a segment with more members than this has no
 * bounce buffers, and its senders have only two envelopes.
 */
#define MOST_MEMBERS_BOUNCED 16

/* Who moves a call's data. */
enum lane {
    LANE_DIRECT, /* the ranks, through host memory */
    LANE_DAEMON,
    LANE_GPU_DIRECT, /* the ranks' GPUs, through their inboxes */
    LANE_COUNT
};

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

/* One member's progress through a call's rounds, which the others poll. See enum counter. */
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

/*
 * The values of sync_point.go during a call. It starts as 0. If the call is staged, it becomes
 * GO_START when the call starts, and rises by one for each slot that the daemon has finished with.
 * GO_DONE releases the sync point.
 */
#define GO_START 1U
#define GO_DONE 0x7fffffffU

/*
 * Where a GPU stream or a rank waits for the daemon. A stream *arrives* by writing its request's
 * id, which tells the daemon that the input is ready, and then waits for `go`. The daemon
 * *releases* it when the call is done, or in the gpu-direct lane when all ranks may begin.
 */
struct sync_point {
    _Alignas(64) struct flag go; /* by the daemon; a stream zeroes it once it has passed */
    _Atomic uint32_t arrived;    /* by a stream: the request's id */
    _Atomic uint32_t filled; /* by the rank: slots of its staging rings that the daemon may use */
    _Atomic uint64_t factor; /* by a stream: see REQUEST_FACTOR_IN_SYNC_POINT */
};

/*
 * A call on a stream usually ends with a kernel that *poisons* its output if the call has failed:
 * it sets all bits, so that the output cannot pass for a result. Where that kernel would cost a
 * time slice on a shared GPU, the rank leaves a poison request instead. If the call fails, its sync
 * point is released only after the stream has arrived and the request has been carried out.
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

/*
 * The lock on one member's op queue, which the call under way holds. It is a ticket lock: a call
 * gets a ticket when it is issued, and may take the queue head once `retired` has reached that.
 */
struct queue_head {
    _Alignas(64) _Atomic uint32_t taken;
    _Atomic uint32_t refused; /* by the rank: signature.refused for a graph's next replay */
    _Atomic uint64_t seq;     /* calls started */
    _Atomic uint64_t retired; /* calls finished, replays aside: the next one's ticket */
};

/*
 * What a member shows the others of one call: its signature, and either a small input itself or
 * where its buffers are. A member has two envelopes for each op queue, for odd and even sequence
 * numbers. Nobody finishes a call before all have published it, so nobody still reads the envelope
 * that is about to be rewritten.
 *
 * The exception is a *buffered* send, which leaves its message here and never goes to the daemon.
 * A sender has more envelopes, and such a send ends once the receiver is done with the next one. If
 * the receiver goes to the daemon, that takes the message from the envelope.
 */
struct envelope {
    APART _Atomic uint64_t seq; /* written last */
    struct signature signature;
    uint64_t factor;
    uint8_t lane;           /* the one that this member would like */
    uint8_t buffered;       /* not a bool, since the daemon reads it */
    bool bounced : 1;       /* its input, if any, is in its bounce buffer too */
    bool second_bounce : 1; /* which of the op queue's two that is */
    bool single_copy : 1;   /* its input is private, and lies at the address in its `offset` */
    bool may_push : 1;      /* a broadcast, as far as this member's buffer goes */
    bool stages_next : 1;   /* by the root: the way of the next call like this one */
    uint32_t kernel_calls;  /* that came before it on the op queue, in the gpu-direct lane */
    union {
        _Alignas(16) uint8_t input[EAGER_BYTES]; /* of a small call */
        struct {
            struct placed_buffer buffers[SIDE_COUNT];
            uint64_t offered_at; /* or 0, if it could not take a single copy */
        };
    };
    struct counters counters;
    /* Held while the member uses the others' buffers. It is robust, so a death lets go of it. */
    APART pthread_mutex_t access;
    APART struct extent extents[SIDE_COUNT][MAX_LOCAL_RANKS]; /* of a call with variable counts */
};

/* An entry of the flight recorder: one call that a member has started. */
struct call_record {
    struct signature signature;
    uint64_t seq; /* in all lanes; 0 if the entry is void */
    uint32_t op_queue, lane;
    uint64_t kernel_records; /* that the kernel log had by then */
};

#define PEER_INFO_STAGES 6

/* What ranks on GPUs tell each other while they join, to set up their inboxes. */
struct peer_info {
    _Atomic uint32_t answers[PEER_INFO_STAGES];
    _Atomic uint64_t process; /* random */
    uint16_t vendor, ordinal, processors, most_channels;
    uint8_t uuid[16];
    uint64_t address; /* by which members in the same process find the inbox */
    uint64_t region;  /* of a pinned inbox */
    uint8_t handle[64];
};

/* What the next daemon must know of a member's shrinks, as in a RankState (peer.proto). */
enum standing {
    STANDING_MOVED = 1 << 0,
    STANDING_PASSED_OVER = 1 << 1,
    STANDING_DERIVED = 1 << 2, /* it came from another communicator, to which it may go back */
    STANDING_ARRIVED = 1 << 3, /* by the rank: its join has succeeded */
};

/* See libclient/direct/single_copy.h. */
struct shown_anchor {
    _Atomic int32_t thread;  /* written last */
    _Atomic int32_t reading; /* the member's thread that is reading another's input, or 0 */
    uint64_t address, nonce;
    _Atomic uint64_t readers[MAX_LOCAL_RANKS / 64],
        refused[MAX_LOCAL_RANKS / 64]; /* by the members */
};

/* One member's state, its flight recorder, and its ring of requests to the daemon. */
struct rank_block {
    APART _Atomic uint32_t left;        /* it has left or died */
    _Atomic uint32_t gpu_placement;     /* an enum gpu_placement */
    _Atomic uint32_t sync_points_used;  /* those beyond were never taken */
    _Atomic uint32_t asks_about_leaves; /* whether one of its calls waits for a rank that left */
    _Atomic uint32_t holds; /* reasons not to release the member's streams after a failure */
    struct peer_info peer_info;
    _Atomic uint32_t departed;   /* by the rank, whether or not a daemon hears of it */
    _Atomic uint32_t exits_well; /* by the rank: its process ends with status 0, without leaving */
    _Atomic uint32_t pid, standing;
    APART struct shown_anchor anchor;

    APART _Atomic uint64_t calls; /* started, on all op queues; indexes the recorder */
    _Atomic uint64_t bytes;
    _Atomic uint64_t withdrawn; /* calls that went on in the kernel log */
    struct call_record recorder[SHM_RECORDER_CALLS];

    APART _Atomic uint32_t submitted; /* by the rank: requests written */
    APART _Atomic uint32_t accepted;  /* by the daemon: requests copied out */
    _Atomic uint32_t served;          /* by the daemon: requests completed, replays aside */
    struct request queue[SHM_QUEUE];
};

/* What the daemon may be doing with the ranks' buffers. */
enum daemon_use {
    USE_HOST, /* an operation is under way */
    USE_GPU,  /* it works on memory that streams write, or is releasing sync points */
    USE_COUNT
};

/* What concerns the whole communicator: whether it has failed and why, and who is asleep. */
struct shm_header {
    /* Set by whoever fails first, before it gives up its buffers. No call starts after it. */
    APART _Atomic uint32_t halted;
    _Atomic uint32_t status;        /* the daemon's verdict, written after its text */
    _Atomic uint32_t daemon_asleep; /* ranks must ring the doorbell after a request */
    _Atomic uint32_t leaves;        /* by the daemon: ranks that have left or died, on any node */
    _Atomic uint32_t traced;        /* by the daemon: a trace is being taken; see stats.h */

    APART _Atomic uint32_t sleepers; /* a bit per member, modulo 32 */
    _Atomic uint32_t futex;          /* what they sleep on; it rises with each wake-up */

    /*
     * The daemon sets a word and then reads `halted`; a rank halts and then reads the word. So if
     * the rank finds it clear, that use has ended for good, however long the daemon is stopped.
     */
    APART _Atomic uint32_t in_use[USE_COUNT];

    APART char text[ERROR_TEXT_SIZE]; /* of the verdict */

    _Atomic uint64_t daemon; /* the id of the last process that served it */
    _Atomic uint32_t final;  /* by that: ranks are not to bring it to another */
    /* Of the first rank that failed. It stands in for the verdict if the daemon is lost. */
    struct {
        _Atomic uint32_t claimed, status;
        char text[ERROR_TEXT_SIZE];
    } first_error;
};

/* One process's mapping of a shm segment. */
struct shm {
    struct shm_header *header;
    /*
     * A member's *GPU section* is all that its GPU touches, so that it is pinned in one call: its
     * sync points, replay fences, queue heads and kernel log. These three are member 0's.
     */
    struct sync_point *sync_points;
    struct queue_head *heads; /* [op queue] */
    char *kernel_log;         /* or NULL */
    size_t gpu_section_bytes;
    struct poison_request *poison_requests; /* [member][SHM_SYNC_POINTS] */
    struct rank_block *rank_blocks;         /* [member] */
    struct envelope *envelopes; /* [op queue, with members for peers][member][envelope_stride] */
    char *bounce_buffers;       /* two for each of those op queues and members, or NULL */
    struct call_stats *stats;   /* see stats.h */
    char *net_queues;           /* [member][kind]; NULL on one node */
    size_t bytes;
    uint32_t members, size;   /* the ranks on this node, and on all */
    uint32_t envelope_stride; /* as many as a sender has */
};

size_t shm_bytes(uint32_t members, uint32_t size);
coll_status shm_map(struct shm *shm, int fd, uint32_t members, uint32_t size, struct error *err);
void shm_unmap(struct shm *shm);

/* A member locks its byte of the segment's file. The kernel unlocks that when the process ends. */
bool shm_lock_member(int fd, uint32_t member);

/*
 * Whether another process has that lock. *pid is 0 if the caller cannot see that process. A lock of
 * the open file does not count, since the caller's own descriptor would keep it for ever.
 */
bool shm_member_is_locked(int fd, uint32_t member, uint32_t *pid);

/* Only the first counts. */
void shm_post_error(const struct shm *shm, const struct error *err);

/* Copies the verdict, or else the ranks' first error if that will do. Returns false without one. */
bool shm_read_error(const struct shm *shm, bool from_ranks, struct error *err);

static inline struct sync_point *shm_sync_point(const struct shm *shm, uint32_t member,
                                                uint32_t sync_point)
{
    return &shm->sync_points[member * (shm->gpu_section_bytes / sizeof(struct sync_point)) +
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
    return &shm->heads[member * (shm->gpu_section_bytes / sizeof(struct queue_head)) + op_queue];
}

/* One member's envelopes for one op queue, which its calls use in turn. */
struct envelope_ring {
    struct envelope *envelopes;
    uint32_t count;
};

/* local_op_queue names a peer by its member number, not by its rank. */
static inline struct envelope_ring shm_envelopes(const struct shm *shm, uint32_t member,
                                                 uint32_t local_op_queue)
{
    size_t index = (size_t)local_op_queue * shm->members + member;
    bool sends = local_op_queue != COLLECTIVE_OP_QUEUE && !op_queue_receives(local_op_queue);
    return (struct envelope_ring){&shm->envelopes[index * shm->envelope_stride],
                                  sends ? shm->envelope_stride : 2};
}

static inline struct envelope *envelope_at(struct envelope_ring ring, uint64_t seq)
{
    return &ring.envelopes[seq & (ring.count - 1)];
}

/*
 * Room for an input that is too large for the envelope. The calls that need it take two in turn.
 * None of those is buffered, so nobody still reads the one that is about to be rewritten.
 */
static inline char *shm_bounce_buffer(const struct shm *shm, const struct envelope *envelope,
                                      bool second)
{
    uint32_t ring = (uint32_t)(envelope - shm->envelopes) / shm->envelope_stride;
    return shm->bounce_buffers + (2 * (size_t)ring + second) * BOUNCE_BYTES;
}

/* Only if the communicator spans nodes. Each starts on a page boundary. */
static inline struct net_queue *shm_net_queue(const struct shm *shm, uint32_t member,
                                              enum net_queue_kind kind)
{
    return (struct net_queue *)(shm->net_queues +
                                ((size_t)member * NET_QUEUE_KINDS + kind) * NET_QUEUE_STRIDE);
}

static inline bool shm_halted(const struct shm *shm)
{
    return atomic_load_explicit(&shm->header->halted, memory_order_acquire);
}

#define NO_TICKET UINT64_MAX

/* For a queue head that is free, and that nobody else can want. Returns the sequence number. */
static inline uint64_t queue_head_take(struct queue_head *head)
{
    uint64_t seq = atomic_load_explicit(&head->seq, memory_order_relaxed) + 1;
    atomic_store_explicit(&head->taken, 1, memory_order_relaxed);
    atomic_store_explicit(&head->seq, seq, memory_order_release);
    return seq;
}

/* Returns the call's sequence number, from 1, or 0 if it must wait. Replays have no ticket. */
static inline uint64_t queue_head_acquire(struct queue_head *head, uint64_t ticket)
{
    if (ticket != NO_TICKET && atomic_load_explicit(&head->retired, memory_order_acquire) != ticket)
        return 0;
    return atomic_exchange_explicit(&head->taken, 1, memory_order_acquire) ? 0
                                                                           : queue_head_take(head);
}

static inline void queue_head_release(struct queue_head *head, uint64_t ticket)
{
    if (ticket != NO_TICKET)
        atomic_store_explicit(&head->retired, ticket + 1, memory_order_release);
    atomic_store_explicit(&head->taken, 0, memory_order_release);
}

static inline void envelope_publish(struct envelope *envelope, uint64_t seq,
                                    const struct signature *signature, uint64_t factor,
                                    enum lane lane, bool buffered)
{
    envelope->signature = *signature;
    envelope->factor = factor;
    envelope->lane = (uint8_t)lane;
    envelope->buffered = buffered;
    atomic_store_explicit(&envelope->seq, seq, memory_order_release);
}

#define KERNEL_LOG_BYTES (128 * KIB) /* for a communicator of one node */

static inline size_t shm_kernel_log_bytes(uint32_t size)
{
    size_t more =
        size > KERNEL_MAX_RANKS ? op_queue_count(size) * sizeof(struct kernel_progress) : 0;
    return KERNEL_LOG_BYTES + round_up(more, 64 * KIB);
}

static inline bool shm_has_kernel_logs(const struct shm *shm)
{
    return shm->kernel_log;
}

static inline struct kernel_log *shm_kernel_log(const struct shm *shm, uint32_t member)
{
    return (struct kernel_log *)(shm->kernel_log + member * shm->gpu_section_bytes);
}

/* For words that a GPU writes, which have no atomic type. */
#define shm_read(word) __atomic_load_n(word, __ATOMIC_ACQUIRE)

/* Adds to a counter that has one writer, with no locked instruction. Returns its old value. */
static inline uint64_t counter_add(_Atomic uint64_t *counter, uint64_t amount)
{
    uint64_t old = atomic_load_explicit(counter, memory_order_relaxed);
    atomic_store_explicit(counter, old + amount, memory_order_release);
    return old;
}

/* Readers copy an entry and check the copy, since another process may be writing it anyway. */
__attribute__((no_sanitize("thread"))) static inline struct call_record *
recorder_write(struct rank_block *rank_block, uint64_t index, const struct call_record *record)
{
    struct call_record *entry = &rank_block->recorder[index % SHM_RECORDER_CALLS];
    *entry = *record;
    return entry;
}

/* Adds a call to the flight recorder. Returns the entry, whose lane may be corrected later. */
struct call_record *rank_block_record(struct rank_block *rank_block,
                                      const struct call_record *record, uint64_t bytes);

/* The same, but quicker. The member must have no streams, since the daemon records their calls. */
static inline struct call_record *rank_block_record_alone(struct rank_block *rank_block,
                                                          const struct call_record *record,
                                                          uint64_t bytes)
{
    counter_add(&rank_block->bytes, bytes);
    return recorder_write(rank_block, counter_add(&rank_block->calls, 1), record);
}

/* Voids an entry. */
void rank_block_withdraw(struct rank_block *rank_block, struct call_record *entry, uint64_t bytes);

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
 * streams pass, now and in later replays. Sync points with a poison request are left out.
 */
void shm_release_streams(const struct shm *shm, uint32_t member);

/* Failed kernels then wait no longer for that member's to let go of their buffers. */
void shm_note_exit(const struct shm *shm, uint32_t member);

/* Releases a sync point whose poison request has been carried out, or given up. */
void shm_release_sync_point(const struct shm *shm, uint32_t member, uint32_t sync_point);
