/*
 * What one launch of the gpu-direct lane's kernel does. It has a batch for each op queue that it
 * serves, of any communicator, and all batches run side by side on blocks of their own.
 *
 * The work is a list of words, which plan/gpu/work_list.h writes: the batches, the base call, and
 * each batch's own words. A call lists only the words in which it differs from the base call. So
 * the kernel's parameter holds from 64 to 300 calls. A longer list is uploaded first, by launches
 * that do nothing else, and which a graph therefore repeats.
 */
#pragma once

#include "kernels/direct/layout.h"
#include "proto/net_queue.h"

/* The build reads these two, and has the assembler keep to the registers that they leave. */
#define DIRECT_THREADS 512
#define DIRECT_BLOCKS_PER_PROCESSOR 2
/* These of a block's threads move data. Of the rest, half talk to the peers and half to the host.
 */
#define DIRECT_WORKERS 448

/* The build reads the name from here. */
#define DIRECT_KERNEL "colld_direct"

#define WORK_WORDS 510
/* What a block keeps in its shared memory: the base call, and its batch's own words. */
#define BATCH_MOST_WORDS 512
#define BATCH_MOST_CALLS 128

enum device_algorithm {
    /* Each sender sends each receiver its block, and the receiver copies or reduces those. */
    ALGORITHM_DIRECT,
    /*
     * For one block: workers each combine a part of it, and send that to the receivers. So no link
     * carries more than it must. A root is no worker, since its link has enough to do.
     */
    ALGORITHM_SPLIT,
    ALGORITHM_PLAN, /* across nodes */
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
    CALL_OFFERS = 1 << 11,    /* its peers have mapped the buffers that they would use */
    CALL_MEASURED = 1 << 12,  /* a batch's only send or receive, with a HEADER_LENGTH */
    CALL_HAS_SCRIPT = 1 << 13,
    /* Too many for a block to keep. Where they would begin, a word gives their place in the list.
     */
    CALL_LISTS_EXTENTS = 1 << 14,
};

#define NO_RANK 0xffff
#define REMOTE_PEER 0xff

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
    HEADER_LENGTH = HEADER_OFFERS,     /* instead: where its bytes are found when it runs */
    HEADER_SCRIPT = HEADER_OFFERS + 1, /* instead: its address and its length */
    HEADER_WORDS = HEADER_OFFERS + 2,
};

#define OFFER ((u64)1 << 63)
#define OFFER_SHIFT 48
#define SCRIPT_SHIFT 48

/* Each member's lines get so many workers. A worker's member is its index * reciprocal >> 20. */
struct line_spread {
    u32 reciprocal;
    u16 workers, members;
};

struct device_call {
    u64 header[HEADER_WORDS]; /* the factor may be given by its address */
    char *input, *output;
    u64 bytes[2]; /* of each block, or the longest, of the input and of the output */
    union {
        u64 part;                  /* bytes that each worker combines, if it is split */
        struct line_spread spread; /* of a collective in lines */
        u64 plan;                  /* the address of its struct device_plan */
    };
    u32 senders, receivers; /* of a collective: a bit for each rank with an input, an output */
    u32 timeout_ms;
    /* Across nodes, the first counts elements. */
    u32 chunk, rounds; /* bytes of a block that a channel moves in one step; and such steps */
    union {
        struct {
            u32 offered_chunk, offered_rounds; /* if it is zero-copy; 0 if it cannot be */
        };
        struct {
            u32 plan_bytes, arithmetic; /* see enum step_arithmetic */
        };
    };
    u16 flags;
    u16 extents[2]; /* the word of the batch at which a side's begin, one for each rank; or 0 */
    u8 algorithm, channels;
    u8 format, operation;
    u16 kept; /* the block of the output that is the input in place, or NO_RANK */
};

#define CALL_WORDS (sizeof(struct device_call) / sizeof(u64))

/* Where the block of the input (side 0) or output lies that concerns the peer, without extents. */
INLINE u64 call_block_offset(const struct device_call *call, u32 side, u32 peer)
{
    _Bool per_rank = call->flags & (side ? CALL_OUTPUT_PER_RANK : CALL_INPUT_PER_RANK);
    return per_rank ? peer * call->bytes[side] : 0;
}

/* `words` are those of its batch. */
INLINE const u64 *call_extents(const struct device_call *call, u32 side, const u64 *words,
                               const u64 *list)
{
    const u64 *first = &words[call->extents[side]];
    return call->flags & CALL_LISTS_EXTENTS && call->extents[side] ? &list[*first] : first;
}

/* What the step sends or receives in the round of that number, where it has so many elements. */
INLINE struct device_transfer step_transfer(const struct device_plan *plan,
                                            const struct device_call *call, const struct step *step,
                                            const struct round *round, u32 number, u32 count)
{
    u32 element = format_size(call->format);
    _Bool is_wide = step_move(step, call->arithmetic).arithmetic & ARITHMETIC_WIDE_OUTPUTS;
    _Bool is_eager = plan->eager && !(round->start && call->flags & CALL_PRIVATE_COUNTS);
    return (struct device_transfer){number,
                                    step->tag,
                                    (u32)ref_start(device_step_ref(plan, step, 0), round) * element,
                                    count * (is_wide ? 4 : element),
                                    (u16)step->peer,
                                    (u8)step->due,
                                    (step->kind == STEP_RECEIVE ? NET_RECEIVE : 0) |
                                        (is_eager ? NET_MAY_BE_EAGER : 0)};
}

/* How a batch lists a call. Words of a batch are numbered as a block keeps them. */
struct call_entry {
    u16 differs; /* a bit for each word that is not the base call's */
    u16 first;   /* the word of the batch at which those begin */
};

_Static_assert(CALL_WORDS == 16, "an entry has a bit for each");

INLINE u32 entry_word(struct call_entry entry, u32 word)
{
    u32 before = (u32)__builtin_popcount(entry.differs & ((1U << word) - 1));
    return entry.differs >> word & 1 ? entry.first + before : word;
}

/* What a batch adds to one of the kernel log's totals. */
struct __attribute__((may_alias)) tally {
    u64 totals : 8, calls : 8, bytes : 48;
};

enum device_batch_flag {
    BATCH_CAPTURED = 1 << 0,
    BATCH_FOLLOWS_HOST = 1 << 1, /* calls in other lanes came since the last batch */
    BATCH_OF_HOST = 1 << 2,      /* a host thread drives it, and holds its place in the op queue */
    BATCH_POISONS = 1 << 3,
    BATCH_IS_SIMPLE = 1 << 4, /* small: one call with a block for each chunk, or one-chunk calls */
    BATCH_CONTINUES = 1 << 5, /* another follows its words, and starts when it is done */
    BATCH_IS_QUICK = 1 << 6,  /* see quick.h */
    BATCH_IS_SCRIPTED = 1 << 7, /* it is simple, and has scripts instead of lines */
};

struct __attribute__((may_alias)) device_batch {
    struct device_comm *comm;
    u64 serial : 48; /* or 0 */
    u64 op_queue : 16;
    u32 ticket; /* it follows the calls in other lanes that have a lower one */
    /* Its own words: those of its calls with their extents, then the tallies, then the entries. */
    u32 first_word;
    u16 word_count;
    u8 call_count, tally_count;
    u8 blocks;
    u8 width; /* the blocks that serve the ring; or the most channels of one collective, 0 if narrow
               */
    u8 peer;  /* of sends or receives: a member, or REMOTE_PEER; of collectives, the rank's own */
    u8 flags;
};

#define BATCH_WORDS (sizeof(struct device_batch) / sizeof(u64))

/* The word of the batch at which its entries begin. */
INLINE u32 batch_entries(const struct device_batch *batch)
{
    return CALL_WORDS + batch->word_count - (batch->call_count + 1U) / 2;
}

INLINE struct call_entry entry_unpack(u64 pair, u32 index)
{
    u32 half = (u32)(pair >> index % 2 * 32);
    return (struct call_entry){(u16)half, (u16)(half >> 16)};
}

/* As a shift: the batches' blocks lie end to end. Only for a list in the parameter. */
#define PACKED_BLOCKS 0xf

#define MOST_ROOM 1023

/* See grant.h. A small part of a large room needs none, which spares a trip to memory. */
INLINE _Bool grant_is_needed(u32 blocks, u32 room)
{
    return room && blocks > (room >= 64 ? room / 16 : 1);
}

/*
 * An eighth of the room is kept for the smallest grants, and a batch gets at most two thirds of the
 * rest. A narrow one gets a power of two, so that each channel stays with one block.
 */
INLINE u32 grant_size(u32 blocks, u32 taken, u32 room)
{
    u32 open = room - room / 8, most = open > taken + 1 ? (open - taken) * 2 / 3 : 1;
    return blocks <= most ? blocks : 1U << (31 - __builtin_clz(most));
}

/* The kernel's parameter. A launch passes only the words in use. */
struct direct_work {
    u64 *list;            /* in GPU memory, or NULL if the list is below */
    u32 word_count;       /* of the list, or of the upload */
    u32 batch_count : 18; /* or 0 to upload the words below to `list` */
    u32 room : 10;        /* see grant.h; 0 if the process has the GPU to itself */
    u32 shift : 4; /* each batch gets 1 << shift blocks; those that it cannot use end at once */
    u64 words[WORK_WORDS];
};

/* Where a word of the batch lies in a list of so many batches. */
INLINE u32 list_word(const struct device_batch *batch, u32 batch_count, u32 word)
{
    return word + (word < CALL_WORDS ? batch_count * (u32)BATCH_WORDS
                                     : batch->first_word - (u32)CALL_WORDS);
}

INLINE u32 batches_blocks(const struct device_batch *batches, u32 count)
{
    u32 blocks = 0;
    while (count)
        blocks += batches[--count].blocks;
    return blocks;
}

/* Blocks that end at once leave processors empty, while those that work have to share others. */
INLINE u8 direct_shift(const struct device_batch *batches, u32 count, _Bool may_pack)
{
    u8 shift = 0;
    for (u32 i = 0; i < count; i++)
        while (batches[i].blocks > 1U << shift)
            shift++;
    return may_pack && 3 * batches_blocks(batches, count) <= 2 * count << shift ? PACKED_BLOCKS
                                                                                : shift;
}

INLINE u32 direct_blocks(const struct direct_work *work)
{
    if (work->shift == PACKED_BLOCKS)
        return batches_blocks((const struct device_batch *)work->words, work->batch_count);
    return work->batch_count ? (u32)work->batch_count << work->shift : 1;
}

_Static_assert(sizeof(struct direct_work) <= 4096, "the most that a kernel can be passed");
