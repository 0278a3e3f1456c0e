#include "plan/executor/executor.h"

#include "kernels/cpu/cpu.h"

/* A minimum or a maximum is one of the inputs, so their type holds it. */
bool arithmetic_widens_partials(const struct arithmetic *arithmetic)
{
    return !arithmetic->narrow_partials && dtype_is_narrow(arithmetic->dtype) &&
           arithmetic->op != COLL_MIN && arithmetic->op != COLL_MAX;
}

/* A sum in these types could overflow on its way to an average, so each node divides its share. */
static bool divides_early(const struct arithmetic *arithmetic)
{
    return arithmetic->op == COLL_AVG && dtype_is_narrow(arithmetic->dtype) &&
           arithmetic->dtype != COLL_BFLOAT16 && arithmetic->narrow_partials;
}

bool arithmetic_scales_inputs(const struct arithmetic *arithmetic)
{
    return arithmetic->op == COLL_PREMUL_SUM || divides_early(arithmetic);
}

void job_set_arithmetic(struct reduce_job *job, const struct arithmetic *arithmetic, unsigned flags)
{
    bool first = !(flags & STEP_FROM_PARTIALS), last = !(flags & STEP_TO_PARTIAL);
    job->dtype = arithmetic->dtype;
    job->op = arithmetic->op;
    job->wide_inputs = !first && arithmetic_widens_partials(arithmetic);
    job->wide_outputs = !last && arithmetic_widens_partials(arithmetic);
    if (arithmetic->op == COLL_PREMUL_SUM) {
        job->op = COLL_SUM;
        job->factors = first ? arithmetic->factors : NULL;
    } else if (arithmetic->op == COLL_AVG) {
        job->op = COLL_SUM;
        job->divisor = (divides_early(arithmetic) ? first : last) ? arithmetic->ranks : 0;
        job->saturate = arithmetic->dtype == COLL_FLOAT16 && !job->wide_outputs;
    }
}

void executor_start(struct executor *executor)
{
    const struct execution *execution = &executor->execution;
    unsigned element_shift = (unsigned)__builtin_ctzll(dtype_size(execution->arithmetic.dtype));
    executor->chunk = execution->chunk_bytes >> element_shift;
    executor->rounds = (execution->count + executor->chunk - 1) >> __builtin_ctzll(executor->chunk);
    executor->oldest = executor->fresh = 0;
    executor->most_in_flight = executor->depth = execution->pipeline ? EXECUTOR_MAX_DEPTH : 1;
}

static size_t scratch_block_bytes(const struct executor *executor)
{
    const struct execution *execution = &executor->execution;
    /* Any part may lie in the last position, and parts are rounded up. */
    uint64_t count = round_up(
        min_u64(execution->count, executor->chunk),
        execution->plan->packed ? 1 : (uint64_t)execution->plan->parts * PLAN_PART_ALIGNMENT);
    return count * (execution->plan->wide_scratch ? sizeof(float)
                                                  : dtype_size(execution->arithmetic.dtype));
}

size_t executor_scratch_bytes(const struct executor *executor)
{
    return min_u64(executor->rounds, executor->depth) * executor->execution.plan->scratch_blocks *
           scratch_block_bytes(executor);
}

/* The elements that a step covers in one round. */
struct step_range {
    uint64_t round, start; /* where the round's chunk starts in a block */
    uint64_t part_count;   /* the distance between parts */
    uint64_t count;
};

static struct step_range step_range(const struct executor *executor, const struct step *step,
                                    uint64_t round)
{
    const struct measure *measure = &step->measure;
    const struct view *view =
        &executor->execution.views[measure->ref.member].of[measure->ref.buffer];
    uint64_t total = shape_count(&view->shape, measure->ref.block);
    struct step_range range = {.round = round, .start = round * executor->chunk};
    range.count = total > range.start ? min_u64(total - range.start, executor->chunk) : 0;
    if (measure->part != PLAN_WHOLE) {
        range.part_count =
            round_up(divide_up(range.count, executor->execution.plan->parts), PLAN_PART_ALIGNMENT);
        uint64_t before = measure->part * range.part_count;
        range.count = range.count > before ? min_u64(range.count - before, range.part_count) : 0;
    }
    return range;
}

static char *ref_address(const struct executor *executor, const struct ref *ref,
                         const struct step_range *range, size_t element)
{
    const struct execution *execution = &executor->execution;
    uint64_t within = ref->part * range->part_count * element;
    if (ref->buffer == BUFFER_SCRATCH) {
        size_t block = scratch_block_bytes(executor);
        size_t slot = range->round % executor->depth * execution->plan->scratch_blocks * block;
        size_t stride = execution->plan->packed ? range->count * element : block;
        return execution->scratch + slot + ref->block * stride + within;
    }
    const struct view *view = &execution->views[ref->member].of[ref->buffer];
    uint64_t position = range->start * element + within;
    if (view->ring_bytes)
        return view->base + ref->block * view->ring_bytes + (position & (view->ring_bytes - 1));
    return view->base + shape_offset(&view->shape, ref->block) * element + position;
}

static bool step_move_data(const struct executor *executor, struct work *work,
                           const struct step_range *range)
{
    const struct execution *execution = &executor->execution;
    const struct step *step = work->step;
    const struct ref *from = step_inputs(execution->plan, step),
                     *to = step_outputs(execution->plan, step);
    struct reduce_job *job = &work->job;
    job_set_arithmetic(job, &execution->arithmetic, step->flags);
    size_t element = dtype_size(job->dtype);
    size_t output_element = job->wide_outputs ? sizeof(float) : element;
    size_t input_element = job->wide_inputs ? sizeof(float) : element;
    if (step->kind == STEP_SEND)
        input_element = output_element;

    const void *inputs[REDUCE_MAX_OPERANDS];
    void *outputs[REDUCE_MAX_OPERANDS + 1];
    for (uint32_t i = 0; i < step->input_count; i++)
        inputs[job->input_count++] = ref_address(executor, &from[i], range, input_element);
    const void *copied = step->kind == STEP_COPY && job->input_count ? inputs[0] : NULL;
    job->streaming = execution->streaming;
    for (uint32_t i = 0; i < step->output_count; i++) {
        /* Two names may be one place: in place, or where a buffer is shown as it is. */
        void *output = ref_address(executor, &to[i], range, output_element);
        if (output == copied || (job->output_count && output == outputs[0]))
            continue;
        outputs[job->output_count++] = output;
        if (to[i].buffer == BUFFER_SCRATCH ||
            execution->views[to[i].member].of[to[i].buffer].ring_bytes)
            job->streaming = false;
    }
    if (copied && !job->output_count)
        return true;
    job->inputs = inputs;
    job->outputs = outputs;
    job->count = range->count;
    work->bytes = range->count * output_element * max_u64(step->bundle, 1);
    bool started = execution->backend(execution->context, work);
    job->inputs = NULL;
    job->outputs = NULL;
    return started;
}

static bool step_start(const struct executor *executor, const struct step *step, uint64_t round,
                       uint32_t *pending) // NOLINT(readability-non-const-parameter)
{
    if (round < step->lag || round - step->lag >= executor->rounds)
        return true;
    struct work work = {.step = step, .round = round - step->lag, .pending = pending};
    if (!(step->flags & STEP_EVERY_ROUND)) {
        struct step_range range = step_range(executor, step, work.round);
        if (!range.count)
            return true;
        if (step->kind != STEP_WAIT)
            return step_move_data(executor, &work, &range);
    }
    return executor->execution.backend(executor->execution.context, &work);
}

/* Whether all of a round's work that is due before the stage has finished. */
static bool round_settle(struct cursor *cursor, const uint32_t *pending, uint32_t stage)
{
    while (pending && cursor->settled < stage) {
        if (pending[cursor->settled])
            return false;
        cursor->settled++;
    }
    return true;
}

/* No round starts a step before the round ahead of it has, so signals rise in order. */
static bool round_advance(struct executor *executor, uint64_t round)
{
    const struct plan *plan = executor->execution.plan;
    uint32_t mask = executor->depth - 1, slot = round & mask;
    struct cursor *cursor = &executor->cursors[slot];
    uint32_t *pending =
        executor->execution.pipeline ? executor->execution.pipeline->pending[slot] : NULL;
    uint32_t before = cursor->step;
    uint32_t limit =
        round == executor->oldest ? plan->step_count : executor->cursors[(round - 1) & mask].step;
    for (; cursor->step < limit; cursor->step++) {
        const struct step *step = &plan->steps[cursor->step];
        if (!round_settle(cursor, pending, step->stage) ||
            !step_start(executor, step, round, pending ? &pending[step->due] : NULL))
            break;
    }
    if (round == executor->oldest && cursor->step == plan->step_count &&
        round_settle(cursor, pending, PLAN_MAX_STAGES)) {
        executor->oldest++;
        return true;
    }
    return cursor->step != before;
}

bool executor_advance(struct executor *executor)
{
    if (executor_done(executor))
        return false;
    bool moved = false;
    if (executor->fresh < executor->rounds + executor->execution.plan->most_lag &&
        executor->fresh - executor->oldest < executor->most_in_flight) {
        executor->cursors[executor->fresh++ & (executor->depth - 1)] = (struct cursor){0};
        moved = true;
    }
    for (uint64_t round = executor->oldest; round < executor->fresh; round++)
        moved |= round_advance(executor, round);
    return moved;
}

void work_run_on_cpu(const struct work *work)
{
    const struct reduce_job *job = &work->job;
    if (work->step->kind == STEP_REDUCE)
        reduce_on_cpu(job);
    else
        copy_on_cpu(job->outputs, job->output_count, job->inputs[0], work->bytes, job->streaming);
}
