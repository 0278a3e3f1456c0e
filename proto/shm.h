/*
 * The board is the memory that one communicator's ranks on a node (its members) share with the
 * daemon. It is one sealed, sparse memfd, so only the parts in use cost anything.
 *
 * A member's calls on one track run one at a time. A call starts by taking the track's *seat*,
 * which gives it the next turn, and then shows its signature in a *post*. The rank does that for
 * calls that it drives itself, and the daemon for calls on a stream, when the stream gets there.
 * Calls that need the daemon then talk to it through a *gate*.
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

#define BOARD_QUEUE 256
#define BOARD_GATES 4096
#define BOARD_HISTORY 64
#define POST_BYTES (8 * KIB)
#define ANNEX_BYTES (256 * KIB)
/* Posts grow with the square of the members, so a board with more has no annexes. */
#define MOST_MEMBERS_ANNEXED 16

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

/* What ranks in the direct lane tell each other: how many rounds have got this far. */
enum counter { COUNTER_FILLED, COUNTER_REDUCED, COUNTER_DONE, COUNTER_COUNT };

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

/* gate.go: 0, GO_START, one more for each staged slot that is done, and at last GO_DONE. */
#define GO_START 1U
#define GO_DONE 0x7fffffffU
#define GO_SCRIPTED (GO_DONE + 1) /* instead, if all requests have REQUEST_SCRIPTED */

struct gate {
    _Alignas(64) struct flag go; /* by the daemon; a stream zeroes it once it has passed */
    _Atomic uint32_t arrived;    /* by a stream: the request's id */
    _Atomic uint32_t filled;     /* by the rank: slots staged, and so also drained a lap ago */
    _Atomic uint64_t factor;
};

/*
 * A call on a stream usually ends with a kernel that poisons its output if it has failed. Where
 * that kernel would cost a turn on a shared GPU, the rank leaves this order instead. If the call
 * fails, its gate stays shut until the stream has arrived and the order has been carried out.
 */
enum poison_state {
    POISON_NONE,
    POISON_DUE,
    POISON_BY_DAEMON, /* under way */
    POISON_REFUSED,   /* the daemon cannot, so the rank must */
    POISON_BY_RANK,
};

struct poison_order {
    _Atomic uint32_t state;
    uint64_t region;
    uint64_t address;        /* the region's, in the rank */
    struct extent ranges[2]; /* in bytes: before and after a block that is in place */
};

struct seat {
    _Alignas(64) _Atomic uint32_t taken;
    _Atomic uint32_t refused; /* by the rank: signature.refused for a graph's next replay */
    _Atomic uint64_t turn;    /* calls started */
    _Atomic uint64_t retired; /* calls finished, replays aside: the next one's ticket */
};

/*
 * A seat has two posts, for odd and even turns. Nobody finishes a turn before all have posted it,
 * so nobody still reads the post that is about to be rewritten.
 */
struct post {
    APART _Atomic uint64_t turn; /* written last */
    struct signature signature;
    uint64_t factor;
    uint16_t lane;    /* the one that this member would like */
    uint16_t annexed; /* its input, if any, is in its annex too */
    union {
        _Alignas(16) uint8_t input[POST_BYTES]; /* of a small call */
        struct placed_buffer buffers[SIDE_COUNT];
    };
    struct counters counters;
    /* Held while the member uses the others' buffers. It is robust, so a death lets go of it. */
    APART pthread_mutex_t access;
    APART struct extent extents[SIDE_COUNT][MAX_LOCAL_RANKS];
};

struct record {
    struct signature signature;
    uint64_t turn;
    uint32_t track, lane;
};

#define INTRODUCTION_STAGES 4

/* What ranks on GPUs tell each other while they join, to set up their windows. */
struct introduction {
    _Atomic uint32_t answers[INTRODUCTION_STAGES];
    uint64_t process; /* random */
    uint16_t vendor, ordinal, processors, queues;
    uint8_t uuid[16];
    uint64_t address; /* by which members in the same process find the window */
    uint8_t handle[64];
};

struct desk {
    APART _Atomic uint32_t left;
    _Atomic uint32_t gpu_placement;
    _Atomic uint32_t gates_used; /* those beyond were never taken */
    _Atomic uint32_t holds;      /* reasons not to release the member's streams after a failure */
    struct introduction introduction;

    APART _Atomic uint64_t calls; /* started, on all tracks; indexes the history */
    _Atomic uint64_t bytes;
    struct record history[BOARD_HISTORY];

    APART _Atomic uint32_t submitted; /* by the rank */
    APART _Atomic uint32_t accepted;  /* by the daemon */
    struct request queue[BOARD_QUEUE];
};

/* What the daemon may be doing with the ranks' buffers. */
enum daemon_use {
    USE_HOST, /* an operation is under way */
    USE_GPU,  /* work on memory that streams write is, or gates are being opened */
    USE_COUNT
};

struct board_header {
    /* Set by whoever fails first, before it gives up its buffers. No call succeeds after it. */
    APART _Atomic uint32_t halted;
    _Atomic uint32_t status; /* the daemon's verdict, written after its text */
    _Atomic uint32_t daemon_asleep;
    _Atomic uint32_t traced; /* by the daemon */

    APART _Atomic uint32_t sleepers; /* a bit per member, modulo 32 */
    _Atomic uint32_t bell;           /* the futex that they sleep on */

    /*
     * The daemon sets a word and then reads `halted`; a rank halts and then reads the word. So if
     * the rank finds it clear, that use has ended for good, however long the daemon is stopped.
     */
    APART _Atomic uint32_t in_use[USE_COUNT];

    APART char text[FAULT_TEXT_SIZE];
};

/* One process's mapping of a board. */
struct board {
    struct board_header *header;
    struct counters *gpu_counters; /* [member]; these and the gates start on page boundaries */
    /*
     * [member]. 1 until any member's streams are released, which then signal whatever their windows
     * hold. Only the member's own release sets `failed`.
     */
    struct flag *intact;
    struct gate *gates;                 /* for each member BOARD_GATES, and then its claims */
    size_t gates_bytes;                 /* of one member */
    struct poison_order *poison_orders; /* [member][BOARD_GATES] */
    struct desk *desks;                 /* [member] */
    struct seat *seats;                 /* [member][track] */
    struct post *posts;                 /* [track, with members for peers][member][2] */
    char *annexes;                      /* ANNEX_BYTES for each post, or NULL */
    struct ledger *ledgers;             /* see ledger.h */
    size_t bytes;
    uint32_t members, size;
};

size_t board_bytes(uint32_t members, uint32_t size);
coll_status board_map(struct board *board, int fd, uint32_t members, uint32_t size,
                      struct fault *fault);
void board_unmap(struct board *board);

static inline struct gate *board_gate(const struct board *board, uint32_t member, uint32_t gate)
{
    return &board->gates[member * (board->gates_bytes / sizeof(struct gate)) + gate];
}

/*
 * A replay that arrives must follow the track's calls up to this ticket, modulo 2^32. A stream may
 * write it, so it lies with the gates. See libclient/call/replay_order.h.
 */
static inline _Atomic uint32_t *board_claim(const struct board *board, uint32_t member,
                                            uint32_t track)
{
    return (_Atomic uint32_t *)board_gate(board, member, BOARD_GATES) + track;
}

static inline struct poison_order *board_poison_order(const struct board *board, uint32_t member,
                                                      uint32_t gate)
{
    return &board->poison_orders[(size_t)member * BOARD_GATES + gate];
}

static inline uint32_t board_gates_used(const struct board *board, uint32_t member)
{
    return (uint32_t)min_u64(atomic_load(&board->desks[member].gates_used), BOARD_GATES);
}

static inline struct seat *board_seat(const struct board *board, uint32_t member, uint32_t track)
{
    return &board->seats[(size_t)member * track_count(board->size) + track];
}

/* local_track is like a track, but names the peer by its member number. */
static inline struct post *board_posts(const struct board *board, uint32_t member,
                                       uint32_t local_track)
{
    return &board->posts[2 * ((size_t)local_track * board->members + member)];
}

/* Room for an input that is too large for the post. It may be rewritten when the post may. */
static inline char *board_annex(const struct board *board, const struct post *post)
{
    return board->annexes + (size_t)(post - board->posts) * ANNEX_BYTES;
}

static inline bool board_halted(const struct board *board)
{
    return atomic_load_explicit(&board->header->halted, memory_order_acquire);
}

#define NO_TICKET UINT64_MAX

/* Returns the call's turn, from 1, or 0 if it must still wait. Replays have no ticket. */
static inline uint64_t seat_take(struct seat *seat, uint64_t ticket)
{
    if (ticket != NO_TICKET && atomic_load_explicit(&seat->retired, memory_order_acquire) != ticket)
        return 0;
    if (atomic_exchange_explicit(&seat->taken, 1, memory_order_acquire))
        return 0;
    uint64_t turn = atomic_load_explicit(&seat->turn, memory_order_relaxed) + 1;
    atomic_store_explicit(&seat->turn, turn, memory_order_relaxed);
    return turn;
}

static inline void seat_release(struct seat *seat, uint64_t ticket)
{
    if (ticket != NO_TICKET)
        atomic_store_explicit(&seat->retired, ticket + 1, memory_order_release);
    atomic_store_explicit(&seat->taken, 0, memory_order_release);
}

static inline void post_publish(struct post *post, uint64_t turn, const struct signature *signature,
                                uint64_t factor, enum lane lane)
{
    post->signature = *signature;
    post->factor = factor;
    post->lane = (uint16_t)lane;
    atomic_store_explicit(&post->turn, turn, memory_order_release);
}

/* Adds a call to the member's history. Returns the entry, whose lane may be corrected later. */
struct record *desk_record(struct desk *desk, const struct record *record, uint64_t bytes);

#define ANY_TRACK UINT32_MAX

/* Copies the member's latest call on the track, if the history still holds one. */
bool desk_last_call(const struct desk *desk, uint32_t track, struct record *record);

/*
 * To sleep: board_prepare_sleep(), check once more for what is awaited, board_sleep(). Whoever
 * writes what others may await calls board_wake() afterwards. Each side has a full fence between
 * its write and its read, so at least one sees the other.
 */
#define EVERY_MEMBER UINT32_MAX

static inline uint32_t member_bit(uint32_t member)
{
    return 1U << member % 32;
}

uint32_t board_prepare_sleep(const struct board *board, uint32_t member);
void board_sleep(const struct board *board, uint32_t member, uint32_t bell, uint64_t deadline);
void board_wake(const struct board *board, uint32_t member_bits);

/*
 * After a failure, once USE_GPU has ended and the member has no holds: lets the waits of its
 * streams pass, now and in later replays. Gates with a poison order stay shut.
 */
void board_release_streams(const struct board *board, uint32_t member);

/* Releases a gate whose poison order has been carried out, or given up. */
void board_release_gate(const struct board *board, uint32_t member, uint32_t gate);
