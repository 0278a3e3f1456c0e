/*
 * A plan is the list of steps that one actor, a rank or a node's daemon, takes in one round of a
 * collective. Round k covers the k-th chunk of every block, so a plan does not grow with the
 * message. It names buffers symbolically, and knows nothing of pointers, drivers or the network.
 * The planners (direct.h, node/node.h) are pure functions that fill in their caller's plan.
 * executor/executor.h runs it on a host thread, and kernels/direct/network.h on a GPU.
 *
 * Steps start in order. Copies and reductions on a GPU, sends and receives may finish later. So
 * each step has a *stage* at which it starts, and one in which it is *due*. A step starts only when
 * all that are due in earlier stages have finished.
 *
 * If a chunk of every block is too much to hold at once, it takes several rounds, called *waves*.
 */
#pragma once

#include "proto/collective/collective.h"
#include "proto/collective/rounds.h"
#include "proto/collective/step.h"

/* Parts usually start at multiples of this many elements, so that two never share a cache line. */
#define PLAN_PART_ALIGNMENT 64
/* A planner may leave gaps between its stages, and number them up to this. */
#define PLAN_LAST_STAGE 1279

_Static_assert((int)BUFFER_OUTPUT == SIDE_OUTPUT, "a rank's own buffers are numbered by side");

struct plan {
    struct step *steps;
    struct ref *refs;
    uint32_t step_count, step_room, ref_count, ref_room;
    struct plan_layout layout;
    uint32_t units[2]; /* of BUFFER_SCRATCH and BUFFER_INBOX: the most that any member uses */
    uint8_t most_lag;
    bool crosses_nodes; /* so it has a first round even if the call has no data */
    bool out_of_memory;
    void *workspace;
    uint32_t workspace_room;
};

/* Empties a plan, zeroed or used, and keeps its memory. */
void plan_reset(struct plan *plan);
void plan_clear(struct plan *plan);

/* Appends a step, whose input_count and output_count are set. Waves are added in order. */
void plan_add(struct plan *plan, const struct step *step, const struct ref *inputs,
              const struct ref *outputs);

/* Memory for the planner's own use, until it asks again. NULL if there is none. */
void *plan_workspace(struct plan *plan, uint32_t bytes);

/*
 * Orders each wave's steps by stage, and closes the gaps between stages. Returns false if memory
 * ran out at any point since the reset.
 */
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
    return (struct ref){.buffer = (uint8_t)buffer, .member = (uint8_t)member, .block = block};
}

static inline struct ref ref_part(struct ref ref, uint32_t part)
{
    ref.part = (uint16_t)part;
    return ref;
}

static inline struct measure measure_whole(struct ref ref)
{
    return (struct measure){.ref = ref, .part = PLAN_WHOLE, .span = 1};
}

static inline struct measure measure_parts(struct ref ref, uint32_t first, uint32_t count)
{
    return (struct measure){.ref = ref, .part = (uint16_t)first, .span = count};
}

/* The bytes of scratch or inbox that a round needs, in a call whose longest block has `count`. */
static inline uint64_t plan_round_bytes(const struct plan *plan, enum plan_buffer buffer,
                                        coll_dtype dtype, uint64_t count, uint64_t chunk_bytes)
{
    uint64_t units = plan->units[buffer - BUFFER_SCRATCH];
    if (!units)
        return 0;
    size_t element = dtype_size(dtype);
    struct round first = round_of(&plan->layout, count, chunk_bytes / element, 0);
    return round_up(max_u64(units * first.unit * element, 1), 128);
}

/* The bytes of each block that a round covers, if all of a buffer's blocks share round_bytes. */
static inline uint64_t plan_chunk_bytes(const struct signature *signature, uint32_t size,
                                        uint64_t round_bytes)
{
    uint32_t blocks = signature_most_blocks(signature, size);
    return power_of_two_floor(blocks <= 1 ? round_bytes : round_bytes / blocks);
}
