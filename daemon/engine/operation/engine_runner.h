/*
 * A runner executes one plan for an operation, which owns it. It is the executor's back end in the
 * daemon: copies and reductions go to a device, sends and receives to the network, and waits and
 * signals to the ranks' staging rings. On the engine's thread.
 */
#pragma once

#include "daemon/engine/operation/private.h"

/*
 * Starts runner->plan, with the execution's views, arithmetic and sizes. Fails the engine comm if
 * memory runs out, or if `planned` is false because it ran out during planning.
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

/* Only when nothing is outstanding. The runner may then start again. */
void engine_runner_stop(struct engine_runner *runner);
