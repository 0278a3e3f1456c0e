/*
 * A rank's plan for calls across nodes (plan/node/node.h), laid out for its kernel. The host writes
 * it once, to pinned memory, and calls name it by its address.
 *
 * A plan serves any count. For a small call the host also writes a *script*: the plan resolved for
 * that count, round by round. It has the same header, with a "wave" for each round.
 */
#pragma once

#include "kernels/arithmetic/recipe.h"
#include "proto/collective/step.h"

/* A round in flight has a *berth*: its share of a pool, and a counter for each stage. */
#define BERTH_COUNTER_BYTES (PLAN_MAX_STAGES * 8)
#define COLLECTIVE_BERTHS 32 /* one for each channel */
/* Of each of four kinds: to send or to receive, large or small. A block takes any that is free. */
#define TRANSFER_BERTHS 64
#define BERTHS (COLLECTIVE_BERTHS + 4 * TRANSFER_BERTHS)

enum device_stage_flag {
    STAGE_MEETS = 1 << 0,
    STAGE_AWAITS = 1 << 1,  /* transfers are due in it */
    STAGE_BARRIER = 1 << 2, /* the next stage may need what it does */
};

struct device_stage {
    u32 first; /* its steps: the transfers, and then the copies and reductions */
    u32 transfers, moves;
    u16 number, flags;
};

struct device_pool {
    u64 address;
    u32 index; /* by which commands name it */
    u32 unused;
};

struct device_plan {
    _Alignas(16) struct plan_layout layout;
    u32 stages_at, steps_at, refs_at; /* bytes from here */
    u32 first_berth, berth_bytes;
    u32 eager;
    u32 transfers_at; /* of a script */
    u64 queue;
    struct device_pool data, counters;
    u32 waves[]; /* the first stage of each, and the end */
};

/* A byte of a call's `arithmetic`, for each value of a step's two flags about partial results. */
enum step_arithmetic {
    ARITHMETIC_WIDE_INPUTS = 1 << 0,
    ARITHMETIC_WIDE_OUTPUTS = 1 << 1,
    ARITHMETIC_FACTORS = 1 << 2,
    ARITHMETIC_DIVIDES = 1 << 3,
    ARITHMETIC_SATURATES = 1 << 4,
};

/* A copy or a reduction, in one register. */
struct move {
    u8 inputs, outputs;
    u8 arithmetic; /* see enum step_arithmetic */
    u8 is_copy;
};

/* A send or a receive in one round. */
struct device_transfer {
    _Alignas(8) u32 round;
    u32 tag;
    u32 offset, bytes; /* in the berth */
    u16 peer;
    u8 due;
    u8 flags; /* of its command */
};

#define MOST_SCRIPT_BYTES 7168 /* a load for each worker */

/* A script's operand is the number of a base, and an offset from that. */
enum script_base { BASE_INPUT, BASE_OUTPUT, BASE_SCRATCH, BASE_INBOXES };
#define BASE_SHIFT 24

/* One warp's share of a move. */
struct script_task {
    _Alignas(16) u32 count;
    struct move move;
    u16 first_ref;
    u8 first_tile, tile_stride;
    u8 is_aligned; /* if the call's buffers are */
};

struct script_stage {
    _Alignas(16) u16 first_task;
    u16 tasks;
    u16 first_draft, awaited;
    u8 posts, drafts; /* transfers: its own, and the next stage's */
    u8 number, flags;
};

INLINE const struct device_stage *device_stage(const struct device_plan *plan, u32 index)
{
    return (const struct device_stage *)((const char *)plan + plan->stages_at) + index;
}

INLINE const struct step *device_step(const struct device_plan *plan, u32 index)
{
    return (const struct step *)((const char *)plan + plan->steps_at) + index;
}

INLINE const struct ref *device_step_ref(const struct device_plan *plan, const struct step *step,
                                         u32 index)
{
    return (const struct ref *)((const char *)plan + plan->refs_at) + step->first_ref + index;
}

/* `arithmetic` is the call's. */
INLINE struct move step_move(const struct step *step, u32 arithmetic)
{
    return (struct move){
        (u8)step->input_count, (u8)step->output_count,
        (u8)(arithmetic >> 8 * (step->flags & (STEP_FROM_PARTIALS | STEP_TO_PARTIAL))),
        step->kind == STEP_COPY};
}
