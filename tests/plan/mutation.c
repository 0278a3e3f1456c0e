#include "tests/plan/mutation.h"

static void change_operands(const struct mutation *mutation, struct plan *plan, struct step *step)
{
    struct ref *inputs = &plan->refs[step->first_ref], *outputs = inputs + step->input_count;
    struct ref first = inputs[0];
    switch (mutation->change) {
    case CHANGE_SWAP_INPUTS:
        inputs[0] = outputs[-1];
        outputs[-1] = first;
        break;
    case CHANGE_REPEAT_INPUT:
        outputs[-1] = first;
        break;
    case CHANGE_DROP_INPUT:
        step->first_ref++;
        step->input_count--;
        break;
    case CHANGE_INPUT_BUFFER:
        inputs->buffer = (uint8_t)mutation->value;
        break;
    case CHANGE_INPUT_PART:
        inputs->part = (uint16_t)mutation->value;
        break;
    case CHANGE_INPUT_BLOCK:
        inputs->block = (uint32_t)mutation->value;
        break;
    case CHANGE_INPUT_MEMBER:
        inputs->member = (uint8_t)mutation->value;
        break;
    case CHANGE_OUTPUT_MEMBER:
        outputs->member = (uint8_t)mutation->value;
        break;
    case CHANGE_OUTPUT_BUFFER:
        outputs->buffer = (uint8_t)mutation->value;
        break;
    default:
        outputs->block = (uint32_t)mutation->value;
    }
}

static void change_step(const struct mutation *mutation, struct plan *plan, struct step *step)
{
    switch (mutation->change) {
    case CHANGE_STAGE:
        step->stage = step->due = (uint8_t)mutation->value;
        break;
    case CHANGE_DUE:
        step->due = (uint8_t)mutation->value;
        break;
    case CHANGE_LAG:
        step->lag = (uint8_t)mutation->value;
        break;
    case CHANGE_FLAGS:
        step->flags = (uint8_t)mutation->value;
        break;
    case CHANGE_DEVICE:
        step->device = (int16_t)mutation->value;
        break;
    case CHANGE_TAG:
        step->tag = (uint32_t)mutation->value;
        break;
    default:
        change_operands(mutation, plan, step);
    }
}

bool mutation_apply(const struct mutation *mutation, struct plan *plan)
{
    struct plan mutant = {.layout = plan->layout,
                          .units = {plan->units[0], plan->units[1]},
                          .crosses_nodes = plan->crosses_nodes};
    uint32_t seen = 0;
    for (uint32_t i = 0; i < plan->step_count; i++) {
        struct step *step = &plan->steps[i];
        int copies = 1;
        if (step->kind == mutation->kind && seen++ == mutation->nth) {
            if (mutation->change == CHANGE_DROP || mutation->change == CHANGE_REPEAT)
                copies = mutation->change == CHANGE_DROP ? 0 : 2;
            else
                change_step(mutation, plan, step);
        }
        while (copies--)
            plan_add(&mutant, step, step_inputs(plan, step), step_outputs(plan, step));
    }
    if (!plan_finish(&mutant))
        abort();
    plan_clear(plan);
    *plan = mutant;
    return seen > mutation->nth;
}
