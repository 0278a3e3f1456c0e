/*
 * A block's shared memory, and its waits. A wait ends when the host releases a failed
 * communicator's kernels. The block then sets `failed`, skips its remaining work and poisons.
 */
#pragma once

#include "kernels/direct/block.h"

/* Polls before a wait starts to pause. */
#define EAGER_POLLS 64
/*
 * Polls between two looks at the host's word, for signallers and for workers: about 6 and 200 ms.
 * A GPU reads host memory about once a microsecond, so more would delay the end of a wait.
 */
#ifndef LOOK_OFTEN
#define LOOK_OFTEN (1U << 14)
#define LOOK_SELDOM (1U << 19)
#endif

struct segment {
    char *start;
    u64 bytes;
};

/* A series of copies, one chunk in each step from step `lag` on. */
struct route {
    const char *from;
    char *to; /* in a buffer, or NULL */
    u64 bytes;
    u32 targets; /* a bit for each of the block's that gets it too */
    u8 lag;
    _Bool from_own; /* from this rank's buffer */
    _Bool is_aligned;
};

/* A route's copy in one step. */
struct leg {
    _Alignas(16) const char *from;
    char *to;
    u64 offset; /* in the targets */
    u32 targets;
    u32 aligned_bytes, bytes;
    u32 from_own;
};

/* How a block moves a call's bulk data. */
struct schedule {
    u32 index, half; /* the call's */
    u32 chunk, rounds;
    u32 lag;            /* of the last stage */
    u32 stride;         /* from one of the block's chunks to the next, in a buffer */
    u64 first;          /* the number of its first chunk, among all of the channel's */
    u8 stage_ends[3];   /* in the routes */
    _Bool is_zero_copy; /* it uses the peers' buffers, and no inbox */

    /* A reduction of all ranks' inputs. */
    u64 reduced_bytes;
    u8 outputs;
    _Bool sums;           /* in tiles */
    _Bool has_own_output; /* as the first */
};

struct operands {
    const void *inputs[KERNEL_MAX_RANKS];
    void *outputs[KERNEL_MAX_RANKS + 1];
};

/* What the workers do in one step. Others set it out meanwhile, since instructions set the pace. */
struct bulk_step {
    _Alignas(16) u32 tiles;
    u32 leg_count, reciprocal; /* a tile's place in its leg is its number * reciprocal >> 31 */
    u32 reduced_bytes, summed_bytes; /* of the operands; the latter in tiles */
    struct operands operands;
    struct leg legs[2 * KERNEL_MAX_RANKS];
};

#define NO_COMMAND PLAN_MAX_STAGES

/* How a block runs a plan across nodes. */
struct network_state {
    const struct device_plan *plan;
    char *scratch;
    u64 longest;  /* elements of a block */
    u64 meetings; /* of the channel, so far */
    u32 berth, inbox_offset;
    u32 first_command;                             /* of a script's drafts */
    char *bases[BASE_INBOXES + KERNEL_MAX_RANKS];  /* of its operands */
    u32 expected[PLAN_MAX_STAGES];                 /* transfers that are due in each */
    struct operands operands[DIRECT_WORKERS / 32]; /* of each warp's step */
    struct draft {
        u64 words[7];
        u32 flags, due; /* NO_COMMAND if the step is skipped */
    } drafts[32];       /* of each signaller's next command */
    _Alignas(16) char plan_copy[22 * 1024];
};

struct block_state {
    struct device_batch batch;
    struct device_table table;
    struct device_queue queue;
    u32 block; /* its index within the batch */
    u32 grant; /* or 0 if it has needed none */
    u32 failed;
    enum ending { ENDING_NOT_LAST, ENDING_SUCCESS, ENDING_FAILURE } ending;
    u64 started, met, first_record;
    u64 timing;      /* the end of a kernel_record */
    const u64 *list; /* if it was uploaded */
    u64 words[BATCH_MOST_WORDS];
    struct kernel_totals totals[KERNEL_COLLECTIVES];

    /* The current call. */
    struct device_call call;
    u64 heard[HEADER_WORDS - HEADER_EXTRA][KERNEL_MAX_RANKS]; /* the ends of the ranks' headers */
    _Bool is_offered;
    struct schedule schedule;
    struct route routes[2 * KERNEL_MAX_RANKS];
    char *targets[KERNEL_MAX_RANKS]; /* where routes lead in the peers' memory */
    struct operands first_operands;  /* of the first round, or of a small call */
    union {
        struct bulk_step steps[2]; /* in turn */
        _Alignas(16) char line_buffer[LINE_BUFFER_BYTES];
        struct network_state network;
    };
};

INLINE struct block_state *state(void)
{
    return BLOCK_SHARED(struct block_state);
}

typedef __attribute__((may_alias)) u64 any_word;

#define WORD_BYTES 8
#define WORDS_OF(type) ((u32)(sizeof(type) / WORD_BYTES))

/* Member by member, since a memcpy from the parameter would make each thread copy all of that. */
INLINE void state_begin(const struct device_batch *batch, u32 block)
{
    struct block_state *s = state();
    s->batch = (struct device_batch){batch->comm,       batch->serial,      batch->op_queue,
                                     batch->ticket,     batch->first_word,  batch->word_count,
                                     batch->call_count, batch->tally_count, batch->blocks,
                                     batch->width,      batch->peer,        batch->flags};
    s->block = block;
    s->failed = 0;
}

INLINE const struct device_call *current_call(void)
{
    return &state()->call;
}

/* A word of any of the batch's calls. */
INLINE u64 call_word(u32 index, u32 word)
{
    const struct block_state *s = state();
    u64 pair = s->words[batch_entries(&s->batch) + index / 2];
    return s->words[entry_word(entry_unpack(pair, index), word)];
}

#define WORD_OF(field) ((u32) __builtin_offsetof(struct device_call, field) / 8)
#define CALL_FIELD(index, field)                                                                   \
    ((__typeof__(current_call()->field))(call_word(index, WORD_OF(field)) >>                       \
                                         __builtin_offsetof(struct device_call, field) % 8 * 8))

/* Makes it the current call. A batch's only call is that from the start. */
INLINE void call_select(u32 index)
{
    if (state()->batch.call_count == 1)
        return;
    BLOCK_BARRIER();
    FOR_EACH_SIGNALLER(word, CALL_WORDS)
        ((any_word *)&state()->call)[word] = call_word(index, word);
    BLOCK_BARRIER();
}

INLINE _Bool block_has_failed(void)
{
    return RELAXED_LOAD(&state()->failed);
}

/* A barrier after waits. */
INLINE _Bool block_goes_on(void)
{
#ifdef BLOCK_BARRIER_ANY
    return !BLOCK_BARRIER_ANY(block_has_failed());
#else
    BLOCK_BARRIER();
    _Bool failed = block_has_failed();
    BLOCK_BARRIER(); /* A later wait must not change a slow thread's answer. */
    return !failed;
#endif
}

INLINE _Bool wait_pause(u32 polls, u32 look_every)
{
    struct block_state *s = state();
    const struct kernel_log *log = s->table.log;
    BLOCK_PAUSE();
    if ((polls & (look_every - 1)) == 0 &&
        RELAXED_LOAD(s->batch.flags & BATCH_OF_HOST ? &log->host_calls_released
                                                    : &log->streams_released))
        RELAXED_STORE(&s->failed, 1);
    return !block_has_failed();
}

/* Call it after each poll in vain. Returns false if the wait is to be given up. */
INLINE _Bool wait_goes_on(u32 *polls, u32 look_every)
{
    ++*polls;
    return !SELDOM(*polls >= EAGER_POLLS) || wait_pause(*polls, look_every);
}

INLINE void wait_for_release(void)
{
    for (u32 polls = EAGER_POLLS * LOOK_OFTEN - 1; wait_goes_on(&polls, LOOK_OFTEN);)
        continue;
}

/* It orders no later load, so it is enough only for reusing a slot. */
INLINE _Bool wait_for_counter(const char *counter, u64 least, u32 look_every)
{
    for (u32 polls = 0; RELAXED_LOAD((const u64 *)counter) < least;)
        if (!wait_goes_on(&polls, look_every))
            return 0;
    return 1;
}

/* Where this rank has mapped what a peer offers. To itself, it offers an address. */
INLINE char *offer_address(u32 peer, u64 offer)
{
    if (peer == state()->table.rank)
        return IMPORT_ADDRESS(offer & ~OFFER);
    u64 base =
        RELAXED_LOAD(&state()->batch.comm->imports[peer][(offer >> OFFER_SHIFT) % KERNEL_EXPORTS]);
    return IMPORT_ADDRESS(base + offer % ((u64)1 << OFFER_SHIFT));
}

/* The peers have arrived for the batch's call or chunk of that index. */
INLINE void batch_note_meeting(u32 index)
{
    FOR_EACH_LOGGER(each, index ? 0 : LOGGERS) /* Each writes it, to read it without a barrier. */
        state()->met = clock_read();
}
