/*
 * The memory of the gpu-direct lane, as the host and the kernel both see it.
 *
 * Each rank has an inbox, which its peers write and it reads. So a call stores to other GPUs, and
 * polls only its own until it fails. Each rank also has a device comm, which is private: the table
 * of inboxes, and the counters that carry on from call to call. A launch names only that, so a
 * graph holds no state of its own.
 */
#pragma once

#include "kernels/direct/network_plan.h"
#include "proto/kernel_log.h"

#define MAX_CHANNELS 128

/*
 * Small data travels in lines, as in NCCL's LL protocol: 8 bytes of data as two 64-bit words, each
 * with a tag in its high half. A word arrives whole, so a reader that sees the tag that it expects
 * has the data, and neither side needs a fence. Signatures travel the same way, in a header.
 */
#define LINE_BYTES 16
#define LINE_DATA 8
/* Lines that a thread has in flight. The ranks need not agree, and AMD has fewer registers. */
#ifdef __AMDGCN__
#define LINE_DEPTH 4
#else
#define LINE_DEPTH 5
#endif
#define HEADER_BYTES 128
/* A block gathers its lines' data in this much of its shared memory, to reduce it. */
#define LINE_BUFFER_BYTES (32 * 1024)
/* Lines are overwritten this often, so that a stale tag cannot come round again. */
#define TAG_CLEANING (1U << 30)

/* Bulk data is read two steps after it is written, and that is acknowledged two steps later. */
#define BULK_LAG 2
#define BULK_SLOTS (2 * BULK_LAG)
#define COUNTER_BYTES 128

/* The same on all ranks. See plan/gpu. */
struct inbox_layout {
    u32 size, ranks; /* on this node, where they go by their member numbers; and on all */
    u32 one_gpu;     /* all ranks are on it, so that fences need not reach further */

    /*
     * For collectives, each channel has a mailbox for each other rank. A mailbox is a counter, two
     * halves of a header and lines, which calls use in turn, and slots of two chunks of bulk data.
     */
    u32 channels, mailbox_bytes;
    u32 line_data;           /* bytes that a half takes */
    u32 chunk, cached_chunk; /* the most, and the most with which all slots stay in the cache */

    /*
     * For sends and receives, each rank has a ring. A slot is a counter, a header, lines, and bulk
     * data. The counter belongs to the opposite direction: it says how often the peer has emptied
     * that slot of its own ring.
     */
    u32 rings_start, slots, slot_bytes, slot_line_data, slot_chunk;

    /* Across nodes, mailboxes have only headers, and each channel has a round's BUFFER_INBOX. */
    u32 scratch_bytes;
};

/* Where the header of that half starts. The bulk data follows as a third. */
INLINE u32 mailbox_half(const struct inbox_layout *layout, u32 half)
{
    return COUNTER_BYTES + half * (HEADER_BYTES + 2 * layout->line_data);
}

INLINE u32 inbox_mailbox(const struct inbox_layout *layout, u32 channel, u32 sender, u32 receiver)
{
    return (channel * (layout->size - 1) + sender - (sender > receiver)) * layout->mailbox_bytes;
}

INLINE u32 slot_bulk(const struct inbox_layout *layout)
{
    return COUNTER_BYTES + HEADER_BYTES + 2 * layout->slot_line_data;
}

INLINE u32 inbox_slot(const struct inbox_layout *layout, u32 sender, u32 slot)
{
    return layout->rings_start + (sender * layout->slots + slot) * layout->slot_bytes;
}

/* See lease.h. */
struct leases {
    u32 borrowers; /* the rank's blocks that may be using offered buffers */
    u32 revoked;   /* by any peer */
};

INLINE u32 inbox_leases(const struct inbox_layout *layout)
{
    return inbox_slot(layout, layout->size, 0);
}

/* What carries on from call to call. The channels' scratch follows it. */
INLINE u32 inbox_state_bytes(const struct inbox_layout *layout)
{
    return inbox_leases(layout) + COUNTER_BYTES;
}

INLINE u32 inbox_scratch(const struct inbox_layout *layout, u32 channel)
{
    return inbox_state_bytes(layout) + channel * layout->scratch_bytes;
}

INLINE u32 inbox_bytes(const struct inbox_layout *layout)
{
    return inbox_scratch(layout, layout->channels);
}

/* The tag of a call or of a ring's lap, by its number. A new inbox is zero, which is no tag yet. */
INLINE u32 tag_of(u64 number)
{
    return (u32)number + TAG_CLEANING / 2;
}

/* A view of struct queue_head. */
struct host_queue {
    _Alignas(64) u32 taken;
    u32 refused;
    u64 seq, retired;
};

struct device_queue {
    u64 calls;  /* in this lane */
    u64 chunks; /* of sends or receives */
    u64 host_calls;
    u32 refused;
    u32 stale; /* the host has changed the last two since a kernel read them; a stream sets this */
    u64 blocks_done;
    u32 meetings; /* how often its blocks have met between batches, and how many have come since */
    u32 hasty_blocks, flushed_blocks; /* ever; see batch_end() */
    u32 readers;     /* blocks that have read their share of one of the batch's offered sends */
    u32 early_exits; /* of blocks; see early_exit.h */
    u32 grant;       /* see grant.h */
};

/* What a block needs first. Only `failed` and `halves` change. */
struct device_table {
    struct inbox_layout layout;
    u32 rank, failed;
    struct kernel_log *log;
    const struct host_queue *heads; /* [op queue] */
    const u32 *replay_fences;       /* [op queue] */
    char *inboxes[KERNEL_MAX_RANKS];
    u64 latency_bounds[KERNEL_BUCKETS];
    u64 halves[MAX_CHANNELS / 64]; /* a bit for each channel: that which its next call uses */
};

struct device_comm {
    struct device_table table;
    u64 records;
    u32 has_mismatch, unused;
    u64 steps[MAX_CHANNELS]; /* of bulk data, or meetings */
    struct kernel_totals totals[KERNEL_COLLECTIVES + KERNEL_OP_QUEUES - 1];
    u64 imports[KERNEL_MAX_RANKS]
               [KERNEL_EXPORTS]; /* where the host has mapped each rank's exports */

    /* Across nodes. */
    u32 net_commands, net_accepted; /* the latter as last seen */
    u32 berths_taken[BERTHS];
    u32 ranks[KERNEL_MAX_RANKS]; /* [member] */

    struct device_queue queues[KERNEL_OP_QUEUES]; /* and more, in a larger communicator */
};

INLINE struct device_queue *device_queue(const struct device_comm *comm, u32 op_queue)
{
    return (struct device_queue *)((char *)comm + __builtin_offsetof(struct device_comm, queues)) +
           op_queue;
}
