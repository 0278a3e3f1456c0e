#include "plan/gpu/network.h"

static struct device_plan device_plan_header(const struct plan *plan)
{
    struct device_plan header = {.layout = plan->layout};
    uint32_t waves = plan->layout.waves;
    header.stages_at =
        (uint32_t)round_up(offsetof(struct device_plan, waves) + (waves + 1) * sizeof(u32), 16);
    header.steps_at =
        header.stages_at + waves * plan->layout.stages * (uint32_t)sizeof(struct device_stage);
    header.refs_at = header.steps_at + plan->step_count * (uint32_t)sizeof(struct step);
    return header;
}

size_t device_plan_bytes(const struct plan *plan)
{
    return round_up(device_plan_header(plan).refs_at + plan->ref_count * sizeof(struct ref), 16);
}

static bool step_is_transfer(const struct step *step)
{
    return step->kind == STEP_SEND || step->kind == STEP_RECEIVE;
}

static bool step_is_move(const struct step *step)
{
    return step->kind == STEP_COPY || step->kind == STEP_REDUCE;
}

/* Appends those of a stage's steps that pass the test. Returns how many. */
static uint32_t steps_append(struct step **to, const struct step *first, const struct step *end,
                             bool (*test)(const struct step *))
{
    const struct step *start = *to;
    for (; first < end; first++)
        if (test(first))
            *(*to)++ = *first;
    return (uint32_t)(*to - start);
}

/*
 * A wave also gets the stages in which it has no steps, but transfers are due. Eager data needs no
 * receive to leave, so its receives are posted with the first sends, behind one fence.
 */
static void wave_fill(struct device_stage **stage, struct step **to, const struct step *start,
                      const struct plan *plan, uint32_t wave, bool eager)
{
    const struct step *first = plan->steps + wave_start(plan->steps, plan->step_count, wave);
    const struct step *last = plan->steps + wave_start(plan->steps, plan->step_count, wave + 1);
    const struct step *unposted = first;
    bool due[PLAN_MAX_STAGES] = {false};
    for (uint32_t number = 0; number < plan->layout.stages; number++) {
        const struct step *end = first;
        struct device_stage added = {.first = (uint32_t)(*to - start), .number = (uint16_t)number};
        bool posts = !eager;
        for (; end < last && end->stage == number; end++) {
            due[end->due] |= step_is_transfer(end);
            posts |= end->kind == STEP_SEND;
            added.flags |= end->kind == STEP_WAIT ? STAGE_MEETS : 0;
        }
        if (posts || due[number]) {
            added.transfers = steps_append(to, unposted, end, step_is_transfer);
            unposted = end;
        }
        added.moves = steps_append(to, first, end, step_is_move);
        added.flags |= due[number] ? STAGE_AWAITS : 0;
        added.flags |= added.flags || added.moves ? STAGE_BARRIER : 0;
        if (added.flags || added.transfers)
            *(*stage)++ = added;
        first = end;
    }
}

void device_plan_fill(struct device_plan *device, const struct plan *plan, bool eager)
{
    *device = device_plan_header(plan);
    device->eager = eager;
    char *base = (char *)device;
    struct device_stage *stages = (struct device_stage *)(base + device->stages_at),
                        *stage = stages;
    struct step *steps = (struct step *)(base + device->steps_at), *step = steps;
    for (uint32_t wave = 0; wave < plan->layout.waves; wave++) {
        wave_fill(&stage, &step, steps, plan, wave, eager);
        device->waves[wave + 1] = (uint32_t)(stage - stages);
    }
    if (plan->ref_count)
        memcpy(base + device->refs_at, plan->refs, plan->ref_count * sizeof *plan->refs);
}

uint32_t device_arithmetic(const struct arithmetic *arithmetic)
{
    static const uint64_t some_factor;
    struct arithmetic with_factors = *arithmetic;
    with_factors.factors = &some_factor;
    uint32_t all = 0;
    for (unsigned flags = 0; flags <= (STEP_FROM_PARTIALS | STEP_TO_PARTIAL); flags++) {
        struct reduce_job job = {0};
        job_set_arithmetic(&job, &with_factors, flags);
        all |= (uint32_t)((job.wide_inputs ? ARITHMETIC_WIDE_INPUTS : 0) |
                          (job.wide_outputs ? ARITHMETIC_WIDE_OUTPUTS : 0) |
                          (job.factors ? ARITHMETIC_FACTORS : 0) |
                          (job.divisor ? ARITHMETIC_DIVIDES : 0) |
                          (job.saturate ? ARITHMETIC_SATURATES : 0))
               << 8 * flags;
    }
    return all;
}
