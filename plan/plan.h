/*
 * A plan is the list of steps that one actor, a rank or a node's daemon, takes in one round of a
 * collective. Round k covers the k-th chunk of every block, so a plan does not grow with the
 * message. It names buffers symbolically, and knows nothing of pointers, drivers or the network.
 * The planners (direct.h, node/node.h) are pure functions that fill in their caller's plan, and
 * executor/executor.h runs it.
 *
 * Steps start in order. Copies and reductions on a GPU, sends and receives may finish later. So
 * each step has a *stage* at which it starts, and one in which it is *due*. A step starts only when
 * all that are due in earlier stages have finished.
 */
#pragma once

#include "proto/collective/collective.h"
#include "proto/collective/rounds.h"

#define PLAN_MAX_STAGES 64
#define PLAN_HOST (-1)
#define PLAN_WHOLE UINT32_MAX
/* Parts start at multiples of this many elements, so that two never share a cache line. */
#define PLAN_PART_ALIGNMENT 64

enum plan_buffer {
    BUFFER_INPUT = SIDE_INPUT,
    BUFFER_OUTPUT,
    /* What a rank shows to other actors: the buffer itself if they can reach it, else its rings. */
    BUFFER_SHOWN_INPUT,
    BUFFER_SHOWN_OUTPUT,
    BUFFER_SCRATCH, /* the daemon's own pinned host memory, fresh in each round */
};

/* An operand: a block of a member's buffer, or of scratch. */
struct ref {
    uint16_t buffer;
    uint16_t member;
    uint32_t block;
    uint32_t part; /* at which part of the chunk it starts; see plan.parts */
};

/* How many elements a step covers: this round's chunk of a block, or one part of that. */
struct measure {
    struct ref ref;
    uint32_t part; /* or PLAN_WHOLE */
};

enum step_kind { STEP_COPY, STEP_REDUCE, STEP_SEND, STEP_RECEIVE, STEP_WAIT, STEP_SIGNAL };

enum step_flag {
    STEP_FROM_PARTIALS = 1 << 0, /* the inputs are nodes' partial results, not ranks' elements */
    STEP_TO_PARTIAL = 1 << 1,    /* so is the output */
    STEP_EVERY_ROUND = 1 << 2,   /* otherwise a step is skipped when its measure is empty */
};

struct step {
    uint8_t kind, flags;
    uint8_t stage, due;
    uint8_t lag;    /* in round k it works on round k - lag */
    int16_t device; /* which runs a copy or a reduction: a GPU's number, or PLAN_HOST */
    uint16_t input_count, output_count;
    uint32_t first_ref; /* inputs, then outputs */
    uint32_t peer;      /* the node to send to or receive from, or the member to wait for */
    uint32_t tag;       /* tells a round's transfers with one node apart; or an enum counter */
    uint32_t bundle;    /* a transfer covers so many blocks of packed scratch, if not 0 */
    struct measure measure;
};

struct plan {
    struct step *steps;
    struct ref *refs;
    uint32_t step_count, step_room, ref_count, ref_room;
    uint32_t parts; /* how many a chunk divides into */
    uint32_t scratch_blocks;
    uint8_t most_lag;
    bool packed; /* blocks of scratch follow each other without gaps, and all have one count */
    bool wide_scratch; /* some of it holds float32 in place of a narrower type */
    bool out_of_memory;
    void *workspace;
    uint32_t workspace_room;
};

/* Empties a plan, zeroed or used, and keeps its memory. */
void plan_reset(struct plan *plan);
void plan_clear(struct plan *plan);

/* Appends a step, whose input_count and output_count are set. */
void plan_add(struct plan *plan, const struct step *step, const struct ref *inputs,
              const struct ref *outputs);

/* Memory for the planner's own use, until it asks again. NULL if there is none. */
void *plan_workspace(struct plan *plan, uint32_t bytes);

/* Orders the steps by stage. Returns false if memory ran out at any point since the reset. */
bool plan_finish(struct plan *plan);

static inline const struct ref *step_inputs(const struct plan *plan, const struct step *step)
{
    return &plan->refs[step->first_ref];
}

static inline const struct ref *step_outputs(const struct plan *plan, const struct step *step)
{
    return &plan->refs[step->first_ref + step->input_count];
}

static inline struct ref ref_to(enum plan_buffer buffer, uint32_t member, uint32_t block)
{
    return (struct ref){.buffer = (uint16_t)buffer, .member = (uint16_t)member, .block = block};
}

static inline struct ref ref_part(struct ref ref, uint32_t part)
{
    ref.part = part;
    return ref;
}

static inline struct measure measure_whole(struct ref ref)
{
    return (struct measure){ref, PLAN_WHOLE};
}

/* The bytes of each block that a round covers, if all of a buffer's blocks share round_bytes. */
static inline uint64_t plan_chunk_bytes(const struct signature *signature, uint32_t size,
                                        uint64_t round_bytes)
{
    uint32_t blocks = signature_most_blocks(signature, size);
    return power_of_two_floor(blocks <= 1 ? round_bytes : round_bytes / blocks);
}
