#include "plan/plan.h"

void plan_reset(struct plan *plan)
{
    plan->step_count = plan->ref_count = plan->units[0] = plan->units[1] = 0;
    plan->layout = (struct plan_layout){.waves = 1, .parts = 1, .alignment = PLAN_PART_ALIGNMENT};
    plan->most_lag = 0;
    plan->crosses_nodes = plan->out_of_memory = false;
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

/* A step that is due in a stage without steps is due in the last before it that has some. */
static void plan_close_gaps(struct plan *plan)
{
    uint16_t numbers[PLAN_LAST_STAGE + 1], last = 0, count = 0;
    struct step *end = plan->steps + plan->step_count;
    for (const struct step *step = plan->steps; step < end; step++)
        last = step->stage > last ? step->stage : last;
    memset(numbers, 0, (last + 1U) * sizeof *numbers);
    for (const struct step *step = plan->steps; step < end; step++)
        numbers[step->stage] = 1;
    for (uint32_t stage = 0; stage <= last; stage++)
        numbers[stage] = (uint16_t)((count += numbers[stage]) - 1);
    for (struct step *step = plan->steps; step < end; step++) {
        step->stage = numbers[step->stage];
        step->due = numbers[min_u64(step->due, last)];
    }
    plan->layout.stages = count;
}

static void steps_sort(struct step *steps, uint32_t count, uint32_t stages, struct step *spare)
{
    uint32_t starts[PLAN_MAX_STAGES + 1] = {0};
    for (uint32_t i = 0; i < count; i++)
        starts[steps[i].stage + 1]++;
    for (uint32_t stage = 1; stage < stages; stage++)
        starts[stage] += starts[stage - 1];
    for (uint32_t i = 0; i < count; i++)
        spare[starts[steps[i].stage]++] = steps[i];
    memcpy(steps, spare, count * sizeof *spare);
}

bool plan_finish(struct plan *plan)
{
    if (plan->out_of_memory || !plan->step_count)
        return !plan->out_of_memory;
    plan_close_gaps(plan);
    for (uint32_t wave = 0, first = 0; wave < plan->layout.waves; wave++) {
        uint32_t end = wave_start(plan->steps, plan->step_count, wave + 1);
        steps_sort(plan->steps + first, end - first, plan->layout.stages,
                   plan->steps + plan->step_count);
        first = end;
    }
    return true;
}
