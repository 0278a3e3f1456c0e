/*
 * A rank's plan for calls across nodes (plan/node/node.h), laid out for its kernel. The host writes
 * it once, to pinned memory, and calls name it by its address.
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

/* Counts for each rank travel in the kernel's parameter, which has room for so many. */
#define MOST_COUNTED_RANKS 96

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
