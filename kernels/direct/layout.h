/*
 * The memory of the gpu-direct lane, as the host and the kernel both see it.
 *
 * Each rank has an inbox, which its peers write and only it reads. So every access to another GPU
 * is a store, and every poll is local. Each rank also has a device comm, which is private: the
 * table of inboxes, and the counters that carry on from call to call. A launch names only that, so
 * a graph holds no state of its own.
 */
#pragma once

#include "kernels/arithmetic/recipe.h"
#include "proto/kernel_log.h"

#define MAX_CHANNELS 128
#define MAX_SLOTS 32

/*
 * Small data travels in lines, as in NCCL's LL protocol: 8 bytes of data as two 64-bit words, each
 * with a tag in its high half. A word arrives whole, so a reader that sees the tag that it expects
 * has the data, and neither side needs a fence. Signatures travel the same way, in a header.
 */
#define LINE_BYTES 16
#define LINE_DATA 8
#define HEADER_LINES 4
#define HEADER_BYTES 128
/* A block gathers its lines' data in this much of its shared memory, to reduce it. */
#define LINE_BUFFER_BYTES (32 * 1024)
/* Lines are overwritten this often, so that a stale tag cannot come round again. */
#define TAG_CLEANING (1U << 30)

/* The same on all ranks. See plan/gpu. */
struct inbox_layout {
    u32 size; /* ranks */
    /* For collectives. Each channel has a mailbox for each sender. */
    u32 channels;
    u32 line_data; /* bytes that a mailbox takes as lines, in one call */
    u32 chunk;     /* bytes that it takes in bulk, in one stage of one step */
    /* For sends and receives. Each sender has a ring of slots. */
    u32 slots, slot_line_data, slot_chunk;
    u32 one_gpu; /* all ranks are on it, so that fences need not reach further */
};

/*
 * A mailbox is a counter, two halves of lines, and two halves of bulk data. Calls, or their steps,
 * use the halves in turn. Each half of bulk data has a chunk for each of two stages.
 */
INLINE u32 mailbox_lines(const struct inbox_layout *layout, u32 half)
{
    return 128 + half * (HEADER_BYTES + 2 * layout->line_data);
}

INLINE u32 mailbox_bulk(const struct inbox_layout *layout, u32 half, u32 stage)
{
    return mailbox_lines(layout, 2) + (2 * half + stage) * layout->chunk;
}

/* Numbers the other ranks from 0, starting after `rank`, which comes last itself. */
INLINE u32 rank_distance(const struct inbox_layout *layout, u32 rank, u32 other)
{
    return other > rank ? other - rank - 1 : other + layout->size - rank - 1;
}

INLINE u32 inbox_mailbox(const struct inbox_layout *layout, u32 channel, u32 distance)
{
    return (channel * (layout->size - 1) + distance) * mailbox_bulk(layout, 2, 0);
}

/*
 * A slot is a counter, a header, lines, and bulk data. The counter belongs to the opposite
 * direction: it says how often the peer has emptied that slot of its own ring.
 */
INLINE u32 slot_bulk(const struct inbox_layout *layout)
{
    return 128 + HEADER_BYTES + 2 * layout->slot_line_data;
}

INLINE u32 inbox_slot(const struct inbox_layout *layout, u32 distance, u32 slot)
{
    return inbox_mailbox(layout, layout->channels, 0) +
           (distance * layout->slots + slot) * (slot_bulk(layout) + layout->slot_chunk);
}

INLINE u32 inbox_bytes(const struct inbox_layout *layout)
{
    return inbox_slot(layout, layout->size, 0);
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
    u32 blocks_done, unused;
};

struct device_channel {
    u64 steps; /* of bulk data */
    u64 tag;   /* of its last call */
};

/* What a block needs first. It never changes, but for `failed`. */
struct device_table {
    struct inbox_layout layout;
    u32 rank, failed;
    struct kernel_log *log;
    const struct host_queue *heads; /* [op queue] */
    const u32 *replay_fences;       /* [op queue] */
    char *inboxes[KERNEL_MAX_RANKS];
};

struct device_comm {
    struct device_table table;
    u64 records;
    u32 has_mismatch, unused;
    u64 latency_bounds[KERNEL_BUCKETS];
    struct device_channel channels[MAX_CHANNELS];
    struct device_queue queues[KERNEL_OP_QUEUES];
    struct kernel_totals totals[KERNEL_COLLECTIVES + KERNEL_OP_QUEUES - 1];
};
