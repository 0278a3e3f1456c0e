/* What a plan may say, and what each kind of hardware may be asked to do. */
#include "kernels/launch/launch.h"
#include "tests/plan/memory.h"

static bool ref_is_valid(const struct actor *actor, const struct ref *ref)
{
    if (ref->part >= actor->plan.parts)
        return false;
    if (ref->buffer == BUFFER_SCRATCH)
        return actor->role == ROLE_DAEMON && ref->block < actor->plan.scratch_blocks;
    if (ref->buffer > BUFFER_SCRATCH ||
        ref->member >= (actor->role == ROLE_STAGER ? 1 : actor->node->members))
        return false;
    const struct scenario *scenario = actor->world->scenario;
    struct signature signature = {.collective = (uint8_t)scenario->collective,
                                  .root = scenario->root};
    uint32_t rank =
        actor->role == ROLE_STAGER ? actor->index : actor->node->ranks[ref->member].number;
    return ref->block <
           signature_blocks(&signature, ref->buffer % SIDE_COUNT, rank, scenario->size);
}

static bool step_suits_kind(const struct actor *actor, const struct step *step)
{
    uint32_t inputs = step->input_count, outputs = step->output_count;
    bool reaches_peer = actor->role == ROLE_DAEMON && step->peer != actor->index &&
                        step->peer < actor->world->placement.node_count;
    switch (step->kind) {
    case STEP_COPY:
        return inputs == 1 && outputs && outputs <= REDUCE_MAX_OPERANDS;
    case STEP_REDUCE:
        return inputs && outputs && max_u64(inputs, outputs) <= REDUCE_MAX_OPERANDS;
    case STEP_SEND:
        return inputs == 1 && !outputs && reaches_peer;
    case STEP_RECEIVE:
        return !inputs && outputs == 1 && reaches_peer;
    default:
        return !inputs && !outputs && step->tag < COUNTER_COUNT &&
               step->peer < actor->node->members;
    }
}

static const char *step_flaw(const struct actor *actor, const struct step *step)
{
    const struct plan *plan = &actor->plan;
    if (step->due >= PLAN_MAX_STAGES || step->stage > step->due)
        return "is due before its stage, or after the last";
    if (step > plan->steps && step->stage < step[-1].stage)
        return "comes after a later stage";
    if (step->lag > plan->most_lag || !step_suits_kind(actor, step))
        return "has fields that do not suit its kind";
    for (uint32_t i = 0; i < step->input_count + step->output_count; i++)
        if (!ref_is_valid(actor, &plan->refs[step->first_ref + i]))
            return "names a block that does not exist";
    const struct ref *measure = &step->measure.ref;
    if (!(step->flags & STEP_EVERY_ROUND) &&
        (measure->buffer == BUFFER_SCRATCH || !ref_is_valid(actor, measure)))
        return "is measured by a block that does not exist";
    return NULL;
}

void rules_check_plan(const struct actor *actor)
{
    for (uint32_t i = 0; i < actor->plan.step_count; i++) {
        const char *flaw = step_flaw(actor, &actor->plan.steps[i]);
        if (flaw)
            world_fail(actor->world, VERDICT_MALFORMED, "step %u of %s %u %s", i,
                       actor_role_name(actor), actor->index, flaw);
    }
}

static _Noreturn void work_fail(const struct actor *actor, const struct work *work,
                                enum verdict verdict, const char *why)
{
    struct event event = {.actor = (struct actor *)actor, .step = work->step, .round = work->round};
    world_fail(actor->world, verdict, "%s %s", event_name(&event).text, why);
}

static const struct region *operand_region(const struct actor *actor, const struct reduce_job *job,
                                           uint32_t i)
{
    return memory_region(actor->world, i < job->input_count ? job->inputs[i]
                                                            : job->outputs[i - job->input_count]);
}

static void check_kernel(const struct actor *actor, const struct work *work)
{
    const struct node *node = actor->node;
    if (max_u64(work->job.input_count, work->job.output_count) > KERNEL_MAX_OPERANDS)
        work_fail(actor, work, VERDICT_KERNEL, "has too many operands for a kernel");
    uint32_t sharers = 0;
    for (uint32_t member = 0; member < node->members; member++)
        sharers += node->devices[SIDE_INPUT][member] == work->step->device ||
                   node->devices[SIDE_OUTPUT][member] == work->step->device;
    if (sharers < 2 && actor->world->scenario->size > 1)
        work_fail(actor, work, VERDICT_KERNEL, "is a kernel on a GPU that one rank has to itself");
    actor->world->outcome->tallies[TALLY_KERNELS]++;
}

static bool is_hip(const struct actor *actor, int device)
{
    return device < 64 && scenario_hip_gpus(actor->world->scenario) >> device & 1;
}

static void check_on_gpu(const struct actor *actor, const struct work *work)
{
    const struct reduce_job *job = &work->job;
    bool kernel = work->step->kind == STEP_REDUCE || job->output_count > 1;
    uint32_t own = 0, foreign = 0;
    for (uint32_t i = 0; i < job->input_count + job->output_count; i++) {
        const struct region *region = operand_region(actor, job, i);
        if (region->device == PLAN_HOST && !region->pinned)
            work_fail(actor, work, VERDICT_UNREACHABLE, "gives a GPU memory that is not pinned");
        if (region->device != PLAN_HOST &&
            is_hip(actor, region->device) != is_hip(actor, work->step->device))
            work_fail(actor, work, VERDICT_UNREACHABLE, "gives a GPU another vendor's memory");
        own += region->device == work->step->device;
        foreign += region->device != work->step->device && region->device != PLAN_HOST;
    }
    if (foreign && (kernel || !own))
        work_fail(actor, work, VERDICT_UNREACHABLE, "gives a GPU the memory of another");
    actor->world->outcome->tallies[TALLY_PEER_COPIES] += foreign;
    if (kernel)
        check_kernel(actor, work);
}

static void check_on_host(const struct actor *actor, const struct work *work)
{
    for (uint32_t i = 0; i < work->job.input_count + work->job.output_count; i++)
        if (operand_region(actor, &work->job, i)->device != PLAN_HOST)
            work_fail(actor, work, VERDICT_UNREACHABLE, "runs on the host but names GPU memory");
}

static void check_transfer(const struct actor *actor, const struct work *work)
{
    int device = operand_region(actor, &work->job, 0)->device;
    uint64_t reached = scenario_reached_gpus(actor->world->scenario, actor->index);
    if (device != PLAN_HOST && (device >= 64 || !(reached >> device & 1)))
        work_fail(actor, work, VERDICT_UNREACHABLE, "names a GPU that the network does not reach");
}

void rules_check_work(const struct actor *actor, const struct work *work)
{
    const struct step *step = work->step;
    bool transfer = step->kind == STEP_SEND || step->kind == STEP_RECEIVE;
    if (actor->role == ROLE_DAEMON && transfer)
        check_transfer(actor, work);
    else if (actor->role == ROLE_DAEMON)
        (step->device == PLAN_HOST ? check_on_host : check_on_gpu)(actor, work);
}
