/*
 * Runs a plan over real buffers, round after round, without ever blocking. The daemon, a rank's
 * thread and a rank's GPU stream differ only in the back end that carries out the steps. The caller
 * owns the executor, and advances it from one thread at a time.
 */
#pragma once

#include "kernels/reduce.h"
#include "plan/plan.h"

#define EXECUTOR_MAX_DEPTH 8

/* Where a symbolic buffer lies. */
struct view {
    char *base;
    struct shape shape;
    uint64_t ring_bytes; /* of each block, a power of two; 0 if base is the buffer itself */
    int16_t device;
};

/* One member's, by enum plan_buffer. Scratch and an inbox have only a base. */
struct views {
    struct view of[BUFFER_COUNT];
};

struct arithmetic {
    coll_dtype dtype;
    coll_op op;
    uint32_t ranks;
    bool narrow_partials;    /* the communicator lets nodes round their partial results */
    const uint64_t *factors; /* [member], for COLL_PREMUL_SUM */
};

/* A step of one round, with its operands found. */
struct work {
    const struct step *step;
    uint64_t round;
    uint64_t block_count;  /* of the measure's block */
    struct reduce_job job; /* for all but reductions, only the operands are set */
    size_t bytes;          /* of a copy or a transfer */
    /* A backend that finishes the work later makes this differ from 0 until then. */
    uint32_t *pending;
};

/* Starts the work. Returns false to be asked again later, as for a wait that is not over. */
typedef bool executor_backend(void *context, const struct work *work);

#define EXECUTOR_MAX_COUNTERS (EXECUTOR_MAX_DEPTH * PLAN_MAX_STAGES)

/* What to run, and on what. */
struct execution {
    const struct plan *plan;
    const struct views *views; /* [member] */
    struct arithmetic arithmetic;
    uint64_t count;       /* elements in the longest block */
    uint64_t chunk_bytes; /* a power of two */
    bool streaming;       /* see reduce_job */
    /*
     * The most rounds in flight, a power of two. If 0, they run one at a time, and the backend
     * must keep work in order.
     */
    uint32_t depth;
    /*
     * With a depth, executor_counters() zeroes, which are zeroes again after a run. These and the
     * bases of scratch may be set after executor_start().
     */
    uint32_t *pending;
    executor_backend *backend;
    void *context;
};

struct executor {
    struct execution execution;
    uint64_t chunk;          /* elements */
    uint64_t rounds;         /* that have data, or check the call */
    uint64_t round_bytes[2]; /* of scratch, and of an inbox */
    uint64_t oldest, fresh;  /* rounds in flight; those after `rounds` serve lagging steps */
    uint32_t depth;
    uint32_t most_in_flight; /* rounds; may be set between 1 and depth at any time */
    struct cursor {
        uint32_t step, end;
        uint32_t settled; /* all earlier stages have finished */
    } cursors[EXECUTOR_MAX_DEPTH];
};

/* Fill in executor->execution first. */
void executor_start(struct executor *executor);

/* What each member needs of BUFFER_SCRATCH or BUFFER_INBOX. */
static inline size_t executor_bytes(const struct executor *executor, enum plan_buffer buffer)
{
    return min_u64(executor->rounds, executor->depth) *
           executor->round_bytes[buffer - BUFFER_SCRATCH];
}

static inline size_t executor_counters(const struct executor *executor)
{
    return min_u64(executor->rounds, executor->depth) * executor->execution.plan->layout.stages;
}

/* Does what it can, but opens at most one round. Returns whether anything moved. */
bool executor_advance(struct executor *executor);

static inline bool executor_done(const struct executor *executor)
{
    return !executor->rounds ||
           executor->oldest == executor->rounds + executor->execution.plan->most_lag;
}

/* Fills in how the job computes, for a step with these flags. */
void job_set_arithmetic(struct reduce_job *job, const struct arithmetic *arithmetic,
                        unsigned flags);

/* How many elements a partial result is wide: more than 1 if it holds float32 in their place. */
uint32_t arithmetic_widening(const struct arithmetic *arithmetic);

/* Whether a node multiplies or divides its ranks' inputs before it passes them on. */
bool arithmetic_scales_inputs(const struct arithmetic *arithmetic);

/* Carries out a copy or a reduction whose operands lie in host memory. */
void work_run_on_cpu(const struct work *work);
