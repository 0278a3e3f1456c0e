/* One plan being executed for an op queue: the executor's backend in the daemon. */
#pragma once

#include "daemon/engine/state/state.h"
#include "plan/node/node.h"

/* An operation may have one run of each, and their transfers never meet. */
enum runner_purpose { PURPOSE_DATA, PURPOSE_SIGNATURE_CHECK, PURPOSE_AUDIT, PURPOSE_COUNT };

struct engine_runner {
    struct engine_queue *queue;
    enum runner_purpose purpose;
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
void engine_runner_start(struct engine_runner *runner, struct engine_queue *queue,
                         enum runner_purpose purpose, bool planned,
                         const struct execution *execution);

static inline bool engine_runner_advance(struct engine_runner *runner)
{
    return runner->started && executor_advance(&runner->executor);
}

static inline bool engine_runner_done(const struct engine_runner *runner)
{
    return runner->started && !runner->broken && executor_done(&runner->executor);
}

/* For node_shape.reached_gpus, given the rest of the shape. */
uint64_t nic_affinity_reached_gpus(const struct node_shape *shape,
                                   const struct signature *signature,
                                   const struct execution *execution);

/* Nothing is outstanding. The run may then start again. */
void engine_runner_stop(struct engine_runner *runner);

/* Frees the transfers that are kept for reuse. */
void transfers_clear(void);
