/*
 * A plan, and the executor that runs it. It keeps the last plan, since the next call usually has
 * the same shape. An op queue owns two: one for calls that the host drives, and one for calls on a
 * stream.
 */
#pragma once

#include "plan/direct.h"
#include "plan/executor/executor.h"

struct runner {
    struct plan plan;
    struct direct_shape planned; /* zero unless the plan is a direct one */
    struct executor executor;
    struct views *views; /* [peer]: where the plan finds each buffer */
    uint64_t *factors;   /* [peer] */
};

/* Takes a zeroed runner. Returns false if memory runs out. */
bool runner_init(struct runner *runner, uint32_t peers);
void runner_clear(struct runner *runner);

/* Plans the shape unless that is the last one planned. Returns false if memory runs out. */
bool runner_plan(struct runner *runner, const struct direct_shape *shape);
