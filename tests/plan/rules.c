/* What a plan may say, and what each kind of hardware may be asked to do. */
#include "tests/plan/memory.h"

static bool ref_is_valid(const struct actor *actor, const struct ref *ref)
{
    const struct node *node = actor->node;
    if (ref->part >= actor->plan.layout.parts || ref->buffer >= BUFFER_COUNT ||
        ref->member >= (actor->role == ROLE_STAGER ? 1 : node->members))
        return false;
    if (ref->buffer >= BUFFER_SCRATCH)
        return ref->block < actor->plan.units[ref->buffer - BUFFER_SCRATCH] &&
               !(node->daemon && ref->member) &&
               (ref->buffer == BUFFER_SCRATCH || node->kind == NODE_GPU_RANK);
    struct signature signature = {.collective = (uint8_t)node->call->collective,
                                  .root = node->call->root};
    uint32_t rank = actor->role == ROLE_STAGER ? actor->index : node->ranks[ref->member].number;
    return ref->block <
           signature_blocks(&signature, ref->buffer % SIDE_COUNT, rank, node->call->size);
}

/* A rank does not know the counts of its peers' blocks. */
static bool measure_is_valid(const struct actor *actor, const struct ref *ref)
{
    if (ref->buffer >= BUFFER_SCRATCH)
        return ref->buffer >= BUFFER_COUNT;
    return ref_is_valid(actor, ref) &&
           (actor->role != ROLE_RANK || actor->node->ranks[ref->member].number == actor->index);
}

static bool transfer_is_valid(const struct actor *actor, const struct step *step)
{
    const struct world *world = actor->world;
    return step->member < actor->node->members && step->peer < world->placement.size &&
           world_actor_of(world, actor->node->ranks[step->member].number) == actor &&
           world_actor_of(world, step->peer)->node != actor->node;
}

static bool step_suits_kind(const struct actor *actor, const struct step *step)
{
    uint32_t inputs = step->input_count, outputs = step->output_count;
    switch (step->kind) {
    case STEP_COPY:
        return inputs == 1 && outputs && outputs <= REDUCE_MAX_OPERANDS + 1;
    case STEP_REDUCE:
        return inputs && outputs && inputs <= REDUCE_MAX_OPERANDS &&
               outputs <= REDUCE_MAX_OPERANDS + 1;
    case STEP_SEND:
        return inputs == 1 && !outputs && transfer_is_valid(actor, step);
    case STEP_RECEIVE:
        return !inputs && outputs == 1 && transfer_is_valid(actor, step);
    default:
        return !inputs && !outputs && step->tag < COUNTER_COUNT &&
               (step->peer < actor->node->members || step->peer == PLAN_EVERY_MEMBER);
    }
}

static const char *step_flaw(const struct actor *actor, const struct step *step)
{
    const struct plan *plan = &actor->plan;
    if (plan->layout.stages > PLAN_MAX_STAGES || step->due >= plan->layout.stages ||
        step->stage > step->due)
        return "is due before its stage, or after the last";
    if (step > plan->steps &&
        (step->wave == step[-1].wave ? step->stage < step[-1].stage : step->wave < step[-1].wave))
        return "comes after a later stage";
    if (step->lag > plan->most_lag || !step_suits_kind(actor, step))
        return "has fields that do not suit its kind";
    for (uint32_t i = 0; i < step->input_count + step->output_count; i++)
        if (!ref_is_valid(actor, &plan->refs[step->first_ref + i]))
            return "names a block that does not exist";
    if (!(step->flags & STEP_EVERY_ROUND) && !measure_is_valid(actor, &step->measure.ref))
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

static int label_compare(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(uint32_t[4]));
}

void rules_check_labels(const struct actor *actor)
{
    const struct plan *plan = &actor->plan;
    uint32_t(*labels)[4] = world_allocate(actor->world, plan->step_count, sizeof *labels);
    size_t count = 0;
    for (const struct step *step = plan->steps; step < plan->steps + plan->step_count; step++)
        if (step->kind == STEP_SEND || step->kind == STEP_RECEIVE)
            memcpy(labels[count++],
                   (uint32_t[]){step->peer, step->tag, step->wave, step->member << 8 | step->kind},
                   sizeof *labels);
    qsort(labels, count, sizeof *labels, label_compare);
    for (size_t i = 1; i < count; i++)
        if (!label_compare(labels[i - 1], labels[i]))
            world_fail(actor->world, VERDICT_LABEL, "two transfers with rank %u have tag %u",
                       labels[i][0], labels[i][1]);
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
        sharers += node->views[member].of[SIDE_INPUT].device == work->step->device ||
                   node->views[member].of[SIDE_OUTPUT].device == work->step->device;
    if (sharers < 2 && actor->world->scenario->size > 1)
        work_fail(actor, work, VERDICT_KERNEL, "is a kernel on a GPU that one rank has to itself");
    actor->world->outcome->tallies[TALLY_KERNELS]++;
}

static bool is_hip(const struct actor *actor, int device)
{
    return device < 64 && scenario_hip_gpus(actor->node->call) >> device & 1;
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
    if (foreign && (kernel || !own || scenario_lacks_peer_access(actor->node->call, actor->index)))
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

/* Even an empty transfer names a place in the actor's own scratch. */
static void check_transfer(const struct actor *actor, const struct work *work)
{
    uint32_t member = actor->role == ROLE_DAEMON ? 0 : work->step->member;
    const char *scratch = actor->node->views[member].of[BUFFER_SCRATCH].base;
    const char *data = work->job.input_count ? work->job.inputs[0] : work->job.outputs[0];
    if (!range_fits((uintptr_t)data - (uintptr_t)scratch, work->bytes,
                    executor_bytes(&actor->executor, BUFFER_SCRATCH)))
        work_fail(actor, work, VERDICT_UNREACHABLE, "names memory that the network does not reach");
}

void rules_check_work(const struct actor *actor, const struct work *work)
{
    const struct step *step = work->step;
    if (step->kind == STEP_SEND || step->kind == STEP_RECEIVE)
        check_transfer(actor, work);
    else if (actor->role == ROLE_DAEMON)
        (step->device == PLAN_HOST ? check_on_host : check_on_gpu)(actor, work);
}
