/*
 * What the host and the device plan kernels agree on. A device plan is one rank's plan for a whole
 * call, which one launch carries out, waits included. Each block is a *channel*: it runs the plan
 * on every n-th chunk, with rings and counters of its own, and talks only to the same channel of
 * the other ranks.
 */
#pragma once

#include "kernels/arithmetic/recipe.h"

/* The build reads these two, and has the assembler keep to the registers that they leave. */
#define DEVICE_PLAN_THREADS 384
#define DEVICE_PLAN_BLOCKS_PER_PROCESSOR 2

#define DEVICE_PLAN_MAX_MEMBERS 8
#define DEVICE_PLAN_MAX_STEPS 32
#define DEVICE_PLAN_MAX_REFS 44
#define DEVICE_PLAN_WHOLE 0xff
#define DEVICE_PLAN_OWN_BUFFER 0xff

/* X(name, format), in the order of the formats. The build reads the names from here. */
#define FOR_EACH_DEVICE_PLAN_KERNEL(X)                                                             \
    X(colld_device_plan_int8, FORMAT_INT8)                                                         \
    X(colld_device_plan_int16, FORMAT_INT16)                                                       \
    X(colld_device_plan_int32, FORMAT_INT32)                                                       \
    X(colld_device_plan_int64, FORMAT_INT64)                                                       \
    X(colld_device_plan_float64, FORMAT_FLOAT64)                                                   \
    X(colld_device_plan_float32, FORMAT_FLOAT32)                                                   \
    X(colld_device_plan_float16, FORMAT_FLOAT16)                                                   \
    X(colld_device_plan_bfloat16, FORMAT_BFLOAT16)                                                 \
    X(colld_device_plan_e4m3, FORMAT_E4M3)                                                         \
    X(colld_device_plan_e5m2, FORMAT_E5M2)

enum device_plan_action {
    DEVICE_PLAN_COPY,
    DEVICE_PLAN_REDUCE,
    DEVICE_PLAN_WAIT,
    DEVICE_PLAN_SIGNAL
};

/* As struct step. Between two signals, no copy or reduction depends on another. */
struct device_plan_step {
    u64 count; /* of the block that measures it */
    u8 action, lag;
    u8 part;         /* of the chunk, or DEVICE_PLAN_WHOLE */
    u8 peer, tag;    /* whose counter, and which */
    u8 first_ref;    /* inputs, then outputs */
    u8 output_count; /* a copy has one input, and a reduction those of the recipe */
};

struct device_plan_ref {
    u8 ring; /* the block's number, or DEVICE_PLAN_OWN_BUFFER if the base is the block itself */
    u8 part;
};

/* What one launch does of a call: arrive at the sync point, wait for its release, run the plan. A
 * launch that does not run the plan has a single block. */
enum device_plan_duty { DEVICE_PLAN_ARRIVES = 1, DEVICE_PLAN_AWAITS = 2, DEVICE_PLAN_RUNS = 4 };

/* One channel's counters in one rank's p2p buffer. They are never reset, but rise from call to
 * call. */
struct device_plan_counters {
    struct {
        _Alignas(128) u64 value;
    } of[3];
    _Alignas(128) u64 calls;
    u32 blocks_done; /* only the first channel's counts */
};

/* How the channels divide the data and the p2p buffers. */
struct device_plan_layout {
    struct device_plan_counters *counters[DEVICE_PLAN_MAX_MEMBERS]; /* [member][channel] */
    u32 channels;
    u32 slots; /* of a ring, 1 or 2 */
    u32 chunk; /* elements */
    u32 first; /* bytes: where its rings start in a side of the p2p buffer */
    _Bool one_gpu;
};

struct device_plan {
    u32 *arrived; /* the sync point's words */
    u64 *go;
    u64 *intact;        /* the member's flag in the shm segment */
    u64 *go_copy;       /* in the p2p buffer, where it is quick to read; 0 between calls */
    u32 id;             /* to arrive with */
    u32 go_least;       /* from this value on, the sync point is released */
    u32 go_device_plan; /* and with this one, all ranks run device plans */
    u32 threads;        /* of a block */

    /*
     * If another rank has no device plan, the first block does all the work, in that rank's manner:
     * with the host executor's layout, and 32-bit counters that start from zero.
     */
    struct device_plan_layout layouts[2]; /* by whether all have device plans */

    struct recipe recipe;
    u8 duty, self, step_count, ref_count, most_lag;
    u8 rings; /* of a channel, in one side of a p2p buffer */
    u8 parts, part_alignment;
    u64 count; /* of the longest block */
    struct device_plan_step steps[DEVICE_PLAN_MAX_STEPS];
    char *bases[DEVICE_PLAN_MAX_REFS];
    struct device_plan_ref refs[DEVICE_PLAN_MAX_REFS];
};

_Static_assert(sizeof(struct device_plan) == 1216, "the parameter's size");
