/*
 * The steps of a plan (plan/plan.h), and which elements a step covers in a round. Host threads and
 * GPU kernels both run plans by these definitions. This header includes no other, since GPU
 * compilers get no system headers.
 */
#pragma once

#define PLAN_MAX_STAGES 128
#define PLAN_HOST (-1)
#define PLAN_WHOLE 0xffffU
#define PLAN_EVERY_MEMBER 0xffffU

enum plan_buffer {
    BUFFER_INPUT,
    BUFFER_OUTPUT,
    /* What a rank shows to other actors: the buffer itself if they can reach it, else its rings. */
    BUFFER_SHOWN_INPUT,
    BUFFER_SHOWN_OUTPUT,
    /* These two are fresh in each round, and each of their blocks is a unit (see struct round). */
    BUFFER_SCRATCH, /* memory that the network reaches */
    BUFFER_INBOX,   /* a rank's GPU memory, which its peers write */
    /* Only in a measure: the call's longest block, and no elements at all. */
    BUFFER_LONGEST,
    BUFFER_NONE,
};

#define BUFFER_COUNT (BUFFER_INBOX + 1)

/* An operand: a block of a member's buffer. */
struct ref {
    __UINT8_TYPE__ buffer, member;
    __UINT16_TYPE__ part; /* at which part of the chunk it starts; see plan.parts */
    __UINT32_TYPE__ block;
};

/* How many elements a step covers: this round's chunk of a block, or parts of that. */
struct measure {
    struct ref ref;
    __UINT16_TYPE__ part; /* the first, or PLAN_WHOLE */
    __UINT16_TYPE__ unused;
    __UINT32_TYPE__ span; /* so many parts, or whole chunks that follow each other in scratch */
};

enum step_kind { STEP_COPY, STEP_REDUCE, STEP_SEND, STEP_RECEIVE, STEP_WAIT, STEP_SIGNAL };

enum step_flag {
    STEP_FROM_PARTIALS = 1 << 0, /* the inputs are nodes' partial results, not ranks' elements */
    STEP_TO_PARTIAL = 1 << 1,    /* so is the output, or what is sent or received */
    /* A step is skipped when its measure is empty, but for these. */
    STEP_EVERY_ROUND = 1 << 2,
    STEP_CHECKS = 1 << 3, /* in the first chunk, where it lets two ranks compare their calls */
};

struct step {
    __UINT8_TYPE__ kind, flags;
    __UINT8_TYPE__ lag;    /* in round k it works on round k - lag */
    __UINT8_TYPE__ member; /* who sends or receives */
    __UINT16_TYPE__ wave, stage, due;
    __INT16_TYPE__ device; /* which runs a copy or a reduction: a GPU's number, or PLAN_HOST */
    __UINT16_TYPE__ input_count, output_count;
    __UINT32_TYPE__ first_ref; /* inputs, then outputs */
    __UINT32_TYPE__ tag;  /* tells a round's transfers with one rank apart; or an enum counter */
    __UINT32_TYPE__ peer; /* the rank to send to or receive from, or the member to wait for */
    __UINT32_TYPE__ unused;
    struct measure measure;
};

/* How a plan divides its work. */
struct plan_layout {
    __UINT32_TYPE__ waves;     /* rounds for each chunk, each with steps of its own */
    __UINT32_TYPE__ parts;     /* how many a chunk divides into */
    __UINT32_TYPE__ alignment; /* a unit is a multiple of so many elements; a power of two */
    __UINT32_TYPE__ stages;
};

/* One round's extent, in elements. */
struct round {
    __UINT64_TYPE__ start; /* of its chunk, in each block */
    __UINT64_TYPE__ chunk; /* the most of a block that it covers */
    __UINT64_TYPE__ unit;  /* one part of the longest block's chunk */
};

#define STEP_INLINE static inline __attribute__((always_inline))

/* The part of [start, start + most) that lies below `count`. */
STEP_INLINE __UINT64_TYPE__ count_within(__UINT64_TYPE__ count, __UINT64_TYPE__ start,
                                         __UINT64_TYPE__ most)
{
    return start >= count ? 0 : count - start < most ? count - start : most;
}

/* The round that covers the chunk of that number. A chunk has fewer than 2^32 elements. */
STEP_INLINE struct round round_of(const struct plan_layout *layout, __UINT64_TYPE__ longest,
                                  __UINT64_TYPE__ chunk, __UINT64_TYPE__ number)
{
    __UINT32_TYPE__ unit = (__UINT32_TYPE__)count_within(longest, number * chunk, chunk);
    if (layout->parts > 1)
        unit = (unit + layout->parts - 1) / layout->parts;
    return (struct round){number * chunk, chunk,
                          (unit + layout->alignment - 1) & ~(layout->alignment - 1)};
}

/* The elements that a measure covers, if its block has so many. */
STEP_INLINE __UINT64_TYPE__ measure_count(const struct measure *measure, const struct round *round,
                                          __UINT64_TYPE__ block_count)
{
    __UINT64_TYPE__ count = count_within(block_count, round->start, round->chunk);
    return measure->part == PLAN_WHOLE
               ? count * measure->span
               : count_within(count, measure->part * round->unit, measure->span * round->unit);
}

/* Where an operand starts, in elements: in its block, or else in the round's scratch or inbox. */
STEP_INLINE __UINT64_TYPE__ ref_start(const struct ref *ref, const struct round *round)
{
    return ref->buffer >= BUFFER_SCRATCH ? ref->block * round->unit
                                         : round->start + ref->part * round->unit;
}

STEP_INLINE _Bool step_runs_empty(const struct step *step, const struct round *round)
{
    return step->flags & STEP_EVERY_ROUND || (step->flags & STEP_CHECKS && !round->start);
}

/* The first of the steps that is in that wave or a later one. */
STEP_INLINE __UINT32_TYPE__ wave_start(const struct step *steps, __UINT32_TYPE__ count,
                                       __UINT32_TYPE__ wave)
{
    __UINT32_TYPE__ first = 0;
    while (wave && first < count) {
        __UINT32_TYPE__ middle = (first + count) / 2;
        if (steps[middle].wave < wave)
            first = middle + 1;
        else
            count = middle;
    }
    return first;
}
