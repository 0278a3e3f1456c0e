/*
 * What the host and the script kernels agree on. A script is one rank's plan for a whole call,
 * which one launch carries out, waits included. Each block is a *channel*: it runs the plan on
 * every n-th chunk, with rings and counters of its own, and talks only to the same channel of the
 * other ranks.
 */
#pragma once

#include "kernels/arithmetic/recipe.h"

/* The build reads these two, and has the assembler keep to the registers that they leave. */
#define SCRIPT_THREADS 384
#define SCRIPT_BLOCKS_PER_PROCESSOR 2

#define SCRIPT_MAX_MEMBERS 8
#define SCRIPT_MAX_STEPS 32
#define SCRIPT_MAX_REFS 44
#define SCRIPT_WHOLE 0xff
#define SCRIPT_OWN_BUFFER 0xff

/* X(name, format), in the order of the formats. The build reads the names from here. */
#define FOR_EACH_SCRIPT_KERNEL(X)                                                                  \
    X(colld_script_int8, FORMAT_INT8)                                                              \
    X(colld_script_int16, FORMAT_INT16)                                                            \
    X(colld_script_int32, FORMAT_INT32)                                                            \
    X(colld_script_int64, FORMAT_INT64)                                                            \
    X(colld_script_float64, FORMAT_FLOAT64)                                                        \
    X(colld_script_float32, FORMAT_FLOAT32)                                                        \
    X(colld_script_float16, FORMAT_FLOAT16)                                                        \
    X(colld_script_bfloat16, FORMAT_BFLOAT16)                                                      \
    X(colld_script_e4m3, FORMAT_E4M3)                                                              \
    X(colld_script_e5m2, FORMAT_E5M2)

enum script_action { SCRIPT_COPY, SCRIPT_REDUCE, SCRIPT_WAIT, SCRIPT_SIGNAL };

/* As struct step. Between two signals, no copy or reduction depends on another. */
struct script_step {
    u64 count; /* of the block that measures it */
    u8 action, lag;
    u8 part;         /* of the chunk, or SCRIPT_WHOLE */
    u8 peer, tag;    /* whose counter, and which */
    u8 first_ref;    /* inputs, then outputs */
    u8 output_count; /* a copy has one input, and a reduction those of the recipe */
};

struct script_ref {
    u8 ring; /* the block's number, or SCRIPT_OWN_BUFFER if the base is the block itself */
    u8 part;
};

/* What one launch does of a call. One that does not run the script has a single block. */
enum script_duty { SCRIPT_ARRIVES = 1, SCRIPT_OPENS = 2, SCRIPT_RUNS = 4 };

/* One channel's counters in one rank's window. They are never reset, but rise from call to call. */
struct script_counters {
    struct {
        _Alignas(128) u64 value;
    } of[3];
    _Alignas(128) u64 calls;
    u32 blocks_done; /* only the first channel's counts */
};

/* How the channels divide the data and the windows. */
struct script_layout {
    struct script_counters *counters[SCRIPT_MAX_MEMBERS]; /* [member][channel] */
    u32 channels;
    u32 slots; /* of a ring, 1 or 2 */
    u32 chunk; /* elements */
    u32 first; /* bytes: where its rings start in a side of the window */
    _Bool one_gpu;
};

struct gpu_script {
    u32 *arrived; /* the gate's words */
    u64 *go;
    u64 *intact;     /* the member's flag on the board */
    u64 *echo;       /* of go, in the window; 0 between calls */
    u32 id;          /* to arrive with */
    u32 go_least;    /* from this value on, the gate is open */
    u32 go_scripted; /* and with this one, all ranks run scripts */
    u32 threads;     /* of a block */

    /*
     * If another rank has no script, the first block alone goes its way: it uses the layout of the
     * plain executor, and 32-bit counters that start from zero.
     */
    struct script_layout layouts[2]; /* by whether all have scripts */

    struct recipe recipe;
    u8 duty, self, step_count, ref_count, most_lag;
    u8 rings; /* of a channel, in one side of a window */
    u8 parts, part_alignment;
    u64 count; /* of the longest block */
    struct script_step steps[SCRIPT_MAX_STEPS];
    char *bases[SCRIPT_MAX_REFS];
    struct script_ref refs[SCRIPT_MAX_REFS];
};

_Static_assert(sizeof(struct gpu_script) == 1216, "the parameter's size");
