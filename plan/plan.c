#include "plan/plan.h"

void plan_reset(struct plan *plan)
{
    plan->step_count = plan->ref_count = plan->scratch_blocks = 0;
    plan->parts = 1;
    plan->most_lag = 0;
    plan->packed = plan->wide_scratch = plan->out_of_memory = false;
}

void plan_clear(struct plan *plan)
{
    free(plan->steps);
    free(plan->refs);
    free(plan->workspace);
    *plan = (struct plan){0};
}

static void *make_room(struct plan *plan, void *items, uint32_t *room, uint32_t needed, size_t size)
{
    if (items && needed <= *room)
        return items;
    uint32_t larger = 2 * needed + 16;
    void *moved = reallocarray(items, larger, size);
    if (!moved) {
        plan->out_of_memory = true;
        return items;
    }
    *room = larger;
    return moved;
}

void *plan_workspace(struct plan *plan, uint32_t bytes)
{
    plan->workspace = make_room(plan, plan->workspace, &plan->workspace_room, bytes, 1);
    return plan->out_of_memory ? NULL : plan->workspace;
}

void plan_add(struct plan *plan, const struct step *step, const struct ref *inputs,
              const struct ref *outputs)
{
    uint32_t refs = plan->ref_count + step->input_count + step->output_count;
    /* Twice the steps, so that plan_finish() can sort into the spare half. */
    plan->steps = make_room(plan, plan->steps, &plan->step_room, 2 * (plan->step_count + 1),
                            sizeof *plan->steps);
    plan->refs = make_room(plan, plan->refs, &plan->ref_room, refs, sizeof *plan->refs);
    if (plan->out_of_memory)
        return;
    struct step *added = &plan->steps[plan->step_count++];
    *added = *step;
    added->first_ref = plan->ref_count;
    for (uint32_t i = 0; i < step->input_count; i++)
        plan->refs[plan->ref_count++] = inputs[i];
    for (uint32_t i = 0; i < step->output_count; i++)
        plan->refs[plan->ref_count++] = outputs[i];
    if (step->lag > plan->most_lag)
        plan->most_lag = step->lag;
}

bool plan_finish(struct plan *plan)
{
    if (plan->out_of_memory || !plan->step_count)
        return !plan->out_of_memory;
    uint32_t starts[PLAN_MAX_STAGES + 1] = {0};
    for (uint32_t i = 0; i < plan->step_count; i++)
        starts[plan->steps[i].stage + 1]++;
    for (int stage = 1; stage < PLAN_MAX_STAGES; stage++)
        starts[stage] += starts[stage - 1];
    struct step *sorted = plan->steps + plan->step_count;
    for (uint32_t i = 0; i < plan->step_count; i++)
        sorted[starts[plan->steps[i].stage]++] = plan->steps[i];
    memcpy(plan->steps, sorted, plan->step_count * sizeof *sorted);
    return true;
}
