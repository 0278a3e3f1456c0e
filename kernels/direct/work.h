/*
 * What one launch of the gpu-direct lane's kernel does. It has a batch for each op queue that it
 * serves, of any communicator, and all batches run side by side on blocks of their own.
 */
#pragma once

#include "kernels/direct/layout.h"

/* The build reads these two, and has the assembler keep to the registers that they leave. */
#define DIRECT_THREADS 512
#define DIRECT_BLOCKS_PER_PROCESSOR 2
/* These of a block's threads move data. Of the rest, half talk to the peers and half to the host.
 */
#define DIRECT_WORKERS 448

/* The build reads the name from here. */
#define DIRECT_KERNEL "colld_direct"

#define WORK_WORDS 511

enum device_algorithm {
    /* Each sender sends each receiver its block, and the receiver copies or reduces those. */
    ALGORITHM_DIRECT,
    /*
     * For one block: workers each combine a part of it, and send that to the receivers. So no link
     * carries more than it must. A root is no worker, since its link has enough to do.
     */
    ALGORITHM_SPLIT,
};

enum device_call_flag {
    CALL_LINES = 1 << 0, /* not bulk data */
    CALL_REDUCES = 1 << 1,
    CALL_INPUT_PER_RANK = 1 << 2,
    CALL_OUTPUT_PER_RANK = 1 << 3,
    CALL_PRIVATE_COUNTS = 1 << 4,
    CALL_SIGNED = 1 << 5,
    CALL_AVERAGES = 1 << 6,
    CALL_SATURATES = 1 << 7,
    CALL_HAS_FACTOR = 1 << 8,
    CALL_FACTOR_IS_ADDRESS = 1 << 9,
    CALL_PLAIN_SUM = 1 << 10, /* of a format that has loops of its own */
    CALL_OFFERS = 1 << 11,    /* its peers have mapped the buffers that they would read */
};

#define NO_RANK 0xff

/* Bytes within a buffer. */
struct device_extent {
    u64 offset, bytes;
};

/* What ranks tell each other in each call. Small calls stop before the offers. */
enum header_word {
    HEADER_COUNT = 0, /* the first of the signature's three */
    HEADER_REFUSED = 1,
    HEADER_EXTRA = 3,  /* the factor; with private counts, the rank's longest block */
    HEADER_OFFERS = 4, /* for the input and the output: OFFER, an export's number and an offset */
    HEADER_WORDS = HEADER_OFFERS + 2,
};

#define OFFER ((u64)1 << 63)
#define OFFER_SHIFT 48

struct device_call {
    u64 header[HEADER_WORDS]; /* the factor may be given by its address */
    char *input, *output;
    u64 bytes[2];           /* of each block, or the longest, of the input and of the output */
    u64 part;               /* bytes that each worker combines, if it is split */
    u64 logged_bytes;       /* as shapes_bytes() counts them */
    u32 senders, receivers; /* a bit for each rank that has an input, or an output */
    u32 timeout_ms;
    u32 chunk, pulled_chunk;   /* bytes of a block that a channel moves in one step */
    u32 rounds, pulled_rounds; /* such steps; for a send or a receive, its chunks */
    u16 flags;
    u16 extents[2]; /* the word of the batch at which a side's begin, one for each rank; or 0 */
    u8 algorithm, channels;
    u8 format, operation;
    u8 kept; /* the block of the output that is the input in place, or NO_RANK */
    u8 totals;
};

#define CALL_WORDS (sizeof(struct device_call) / sizeof(u64))

enum device_batch_flag {
    BATCH_CAPTURED = 1 << 0,
    BATCH_FOLLOWS_HOST = 1 << 1, /* calls in other lanes came since the last batch */
    BATCH_OF_HOST = 1 << 2,      /* a host thread drives it, and holds its place in the op queue */
    BATCH_POISONS = 1 << 3,
    BATCH_IS_SIMPLE = 1 << 4, /* lines, with a block for each chunk of one call, or each call */
};

struct device_batch {
    struct device_comm *comm;
    u64 serial;                 /* or 0 */
    u32 ticket;                 /* it follows the calls in other lanes that have a lower one */
    u16 first_word, word_count; /* its calls, and then their extents */
    u32 blocks;
    u8 op_queue, call_count, flags, unused;
};

#define BATCH_WORDS (sizeof(struct device_batch) / sizeof(u64))
#define WORK_BATCHES (WORK_WORDS / (BATCH_WORDS + CALL_WORDS))

/* The kernel's parameter. A launch takes longer for each byte, so it passes only the words in use.
 */
struct direct_work {
    u32 batch_count;
    u32 shift; /* each batch gets 1 << shift blocks, of which those that it cannot use end at once
                */
    union {
        struct device_batch batches[WORK_BATCHES];
        u64 words[WORK_WORDS]; /* the batches', and then their calls' */
    };
};

_Static_assert(sizeof(struct direct_work) <= 4096, "the most that a kernel can be passed");
