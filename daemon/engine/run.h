/* One plan being executed for an op queue: the executor's backend in the daemon. */
#pragma once

#include "daemon/engine/internal.h"
#include "plan/node/node.h"

/* An operation may have one run of each, and their transfers never meet. */
enum purpose { PURPOSE_DATA, PURPOSE_SIGNATURE_CHECK, PURPOSE_AUDIT, PURPOSE_COUNT };

struct run {
    struct engine_queue *op_queue;
    enum purpose purpose;
    bool started;
    bool is_incast;       /* it may take a transfer for each pair of ranks */
    bool broken;          /* a transfer was not delivered */
    uint32_t outstanding; /* transfers and device work */
    struct plan plan;
    struct pipeline pipeline;
    struct executor executor;
    struct device_user user;
};

/*
 * Starts run->plan, if planning it succeeded, with the execution's views, arithmetic and sizes.
 * Fails the engine comm if memory runs out.
 */
void run_start(struct run *run, struct engine_queue *op_queue, enum purpose purpose, bool planned,
               const struct execution *execution);

static inline bool run_advance(struct run *run)
{
    return run->started && executor_advance(&run->executor);
}

static inline bool run_done(const struct run *run)
{
    return run->started && !run->broken && executor_done(&run->executor);
}

/* For node_shape.reached_gpus, given the rest of the shape. */
uint64_t run_reached_gpus(const struct node_shape *shape, const struct signature *signature,
                          const struct execution *execution);

/* Nothing is outstanding. The run may then start again. */
void run_stop(struct run *run);

/* Frees the transfers that are kept for reuse. */
void runs_clear(void);
