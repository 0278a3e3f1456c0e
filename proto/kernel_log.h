/*
 * The part of the shm segment that a member's kernels write in the gpu-direct lane: how far each op
 * queue has come, a flight recorder, and statistics. A kernel never waits for these writes, so the
 * words of one entry may arrive in any order. Hosts read them to explain hangs and to time calls
 * out. This header includes no other, since GPU compilers get no system headers.
 */
#pragma once

#define KERNEL_MAX_RANKS 32 /* on one node */
#define KERNEL_OP_QUEUES (1 + 2 * KERNEL_MAX_RANKS)
#define KERNEL_RECORDS 1024
#define KERNEL_COLLECTIVES 14 /* all but sends and receives */
#define KERNEL_EXPORTS 128    /* allocations of one rank that its peers can map */
#define KERNEL_BUCKETS 13

typedef __UINT32_TYPE__ log_u32;
typedef __UINT64_TYPE__ log_u64;

/* Counts of one op queue's calls in this lane. Those of one launch start and finish together. */
struct kernel_progress {
    _Alignas(16) log_u64 started;
    log_u64 records; /* on all op queues, when these started */
    log_u64 finished;
    log_u64 serial; /* of the last call that was not captured; see collclient_private.h */
};

struct kernel_record {
    _Alignas(16) log_u64 signature[3]; /* a struct signature */
    log_u64 seq;                       /* among the op queue's calls in all lanes */
    log_u32 op_queue, timeout_ms;
    log_u64 number;   /* from 1; entry (number - 1) % KERNEL_RECORDS holds it */
    log_u64 started;  /* nanoseconds, by the GPU's clock */
    log_u32 met, ran; /* since then: until all ranks had arrived, and the end; 0 while it runs */
};

/* As struct call_totals. */
struct kernel_totals {
    log_u64 calls[KERNEL_BUCKETS];
    log_u64 bytes, nanoseconds, nanoseconds_waited;
};

/* The first call in which a kernel found a peer to differ. It then waits as for a late one. */
struct kernel_mismatch {
    log_u64 own[3],
        theirs[3]; /* signatures; with private counts, those of the block between them */
    log_u64 seq;
    log_u32 op_queue;
    log_u32 found; /* the peer's member number, plus 1. Written last. */
};

struct kernel_log {
    /* Written by hosts, after a failure. Each ends the waits of one kind of launch. */
    _Alignas(128) log_u32 streams_released;
    log_u32 host_calls_released;
    log_u32 exited; /* a bit for each member that has left, or whose process has exited */

    _Alignas(128) struct kernel_mismatch mismatch;
    /* One for each collective. Sends and receives have the rest, by their op queues in turn. */
    _Alignas(128) struct kernel_totals totals[KERNEL_COLLECTIVES + KERNEL_OP_QUEUES - 1];
    struct kernel_record records[KERNEL_RECORDS];
    struct kernel_progress progress[KERNEL_OP_QUEUES]; /* and more, in a larger communicator */
};

static inline __attribute__((always_inline)) struct kernel_progress *
log_progress(const struct kernel_log *log, log_u32 op_queue)
{
    return (struct kernel_progress *)((char *)log +
                                      __builtin_offsetof(struct kernel_log, progress)) +
           op_queue;
}

static inline __attribute__((always_inline)) log_u32 transfer_totals(log_u32 op_queue)
{
    return KERNEL_COLLECTIVES + (op_queue - 1) % (KERNEL_OP_QUEUES - 1);
}
