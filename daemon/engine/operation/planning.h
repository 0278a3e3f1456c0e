/* Plans an operation's work, and starts its runners. On the engine's thread. */
#pragma once

#include "daemon/engine/operation/private.h"

/* Starts to move the data. `longest` is the most elements in a block, on any node. */
void operation_start_data(struct engine_operation *operation, uint64_t longest);

/* Starts the allreduce of operation->own into operation->all. */
void operation_start_signature_check(struct engine_operation *operation);

/* The steps of starting a collective: bind each buffer, plan, and start the runner. */
void operation_bind(struct engine_operation *operation, uint32_t index, enum side side,
                    struct view view);
bool operation_plan(struct engine_operation *operation, enum runner_purpose purpose,
                    const struct signature *signature, const struct execution *execution);
void operation_start_runner(struct engine_operation *operation, enum runner_purpose purpose,
                            bool planned, const struct execution *execution);

static inline struct view host_view(void *base, uint32_t blocks, uint64_t count)
{
    return (struct view){.base = base, .shape = {blocks, count, NULL}, .device = PLAN_HOST};
}
