#include "plan/executor/executor.h"

#include "kernels/cpu/cpu.h"

/* A minimum or a maximum is one of the inputs, so their type holds it. */
static bool arithmetic_widens_partials(const struct arithmetic *arithmetic)
{
    return !arithmetic->narrow_partials && dtype_is_narrow(arithmetic->dtype) &&
           arithmetic->op != COLL_MIN && arithmetic->op != COLL_MAX;
}

uint32_t arithmetic_widening(const struct arithmetic *arithmetic)
{
    return arithmetic_widens_partials(arithmetic)
               ? (uint32_t)(sizeof(float) / dtype_size(arithmetic->dtype))
               : 1;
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
    const struct plan *plan = execution->plan;
    coll_dtype dtype = execution->arithmetic.dtype;
    executor->chunk = execution->chunk_bytes >> __builtin_ctzll(dtype_size(dtype));
    uint64_t chunks = (execution->count + executor->chunk - 1) >> __builtin_ctzll(executor->chunk);
    executor->rounds = max_u64(chunks, plan->crosses_nodes) * plan->layout.waves;
    executor->oldest = executor->fresh = 0;
    executor->most_in_flight = executor->depth = (uint32_t)max_u64(execution->depth, 1);
    for (int buffer = BUFFER_SCRATCH; buffer < BUFFER_COUNT; buffer++)
        executor->round_bytes[buffer - BUFFER_SCRATCH] =
            plan_round_bytes(plan, buffer, dtype, execution->count, execution->chunk_bytes);
}

static char *ref_address(const struct executor *executor, const struct ref *ref,
                         const struct round *round, uint64_t number)
{
    const struct execution *execution = &executor->execution;
    const struct view *view = &execution->views[ref->member].of[ref->buffer];
    size_t element = dtype_size(execution->arithmetic.dtype);
    uint64_t position = ref_start(ref, round) * element;
    if (ref->buffer >= BUFFER_SCRATCH)
        return view->base + position +
               (number & (executor->depth - 1)) *
                   executor->round_bytes[ref->buffer - BUFFER_SCRATCH];
    if (view->ring_bytes)
        return view->base + ref->block * view->ring_bytes + (position & (view->ring_bytes - 1));
    return view->base + shape_offset(&view->shape, ref->block) * element + position;
}

static bool step_move_data(const struct executor *executor, struct work *work,
                           const struct round *round)
{
    const struct execution *execution = &executor->execution;
    const struct step *step = work->step;
    const struct ref *from = step_inputs(execution->plan, step),
                     *to = step_outputs(execution->plan, step);
    struct reduce_job *job = &work->job;
    job_set_arithmetic(job, &execution->arithmetic, step->flags);

    const void *inputs[REDUCE_MAX_OPERANDS];
    void *outputs[REDUCE_MAX_OPERANDS + 1];
    for (uint32_t i = 0; i < step->input_count; i++)
        inputs[job->input_count++] = ref_address(executor, &from[i], round, work->round);
    const void *copied = step->kind == STEP_COPY && job->input_count ? inputs[0] : NULL;
    job->streaming = execution->streaming;
    for (uint32_t i = 0; i < step->output_count; i++) {
        /* Two names may be one place: in place, or where a buffer is shown as it is. */
        void *output = ref_address(executor, &to[i], round, work->round);
        if (output == copied || (job->output_count && output == outputs[0]))
            continue;
        outputs[job->output_count++] = output;
        if (to[i].buffer >= BUFFER_SCRATCH ||
            execution->views[to[i].member].of[to[i].buffer].ring_bytes)
            job->streaming = false;
    }
    if (copied && !job->output_count)
        return true;
    job->inputs = inputs;
    job->outputs = outputs;
    work->bytes = job->count * (job->wide_outputs ? sizeof(float) : dtype_size(job->dtype));
    bool started = execution->backend(execution->context, work);
    job->inputs = NULL;
    job->outputs = NULL;
    return started;
}

static uint64_t measure_block_count(const struct execution *execution, const struct ref *ref)
{
    if (ref->buffer >= BUFFER_COUNT)
        return ref->buffer == BUFFER_LONGEST ? execution->count : 0;
    return shape_count(&execution->views[ref->member].of[ref->buffer].shape, ref->block);
}

static bool step_start(const struct executor *executor, const struct step *step, uint64_t number,
                       uint32_t *pending) // NOLINT(readability-non-const-parameter)
{
    const struct execution *execution = &executor->execution;
    const struct plan_layout *layout = &execution->plan->layout;
    if (number < step->lag || number - step->lag >= executor->rounds)
        return true;
    struct work work = {.step = step, .round = number - step->lag, .pending = pending};
    if (!(step->flags & STEP_EVERY_ROUND)) {
        struct round round = round_of(layout, execution->count, executor->chunk,
                                      layout->waves > 1 ? work.round / layout->waves : work.round);
        work.block_count = measure_block_count(execution, &step->measure.ref);
        work.job.count = measure_count(&step->measure, &round, work.block_count);
        if (!work.job.count && !step_runs_empty(step, &round))
            return true;
        if (step->kind != STEP_WAIT)
            return step_move_data(executor, &work, &round);
    }
    return execution->backend(execution->context, &work);
}

/* Whether all of a round's work that is due before the stage has finished. */
static bool round_settle(struct cursor *cursor, const uint32_t *pending, uint32_t stage)
{
    while (pending && cursor->settled < stage) {
        if (__atomic_load_n(&pending[cursor->settled], __ATOMIC_ACQUIRE))
            return false;
        cursor->settled++;
    }
    return true;
}

/* Waves have different steps, so they keep their order by stages. */
static bool round_has_passed(const struct plan *plan, const struct cursor *cursor, uint32_t step)
{
    if (cursor->step == cursor->end)
        return true;
    return plan->layout.waves == 1 ? step < cursor->step
                                   : plan->steps[step].stage < plan->steps[cursor->step].stage;
}

/* No round starts a step before the round ahead of it has, so signals rise in order. */
static bool round_advance(struct executor *executor, uint64_t round)
{
    const struct plan *plan = executor->execution.plan;
    uint32_t mask = executor->depth - 1, slot = round & mask;
    struct cursor *cursor = &executor->cursors[slot];
    const struct cursor *ahead =
        round == executor->oldest ? NULL : &executor->cursors[(round - 1) & mask];
    uint32_t *pending = executor->execution.depth
                            ? &executor->execution.pending[(size_t)slot * plan->layout.stages]
                            : NULL;
    uint32_t before = cursor->step;
    for (; cursor->step < cursor->end; cursor->step++) {
        const struct step *step = &plan->steps[cursor->step];
        if ((ahead && !round_has_passed(plan, ahead, cursor->step)) ||
            !round_settle(cursor, pending, step->stage) ||
            !step_start(executor, step, round, pending ? &pending[step->due] : NULL))
            break;
    }
    if (!ahead && cursor->step == cursor->end &&
        round_settle(cursor, pending, plan->layout.stages)) {
        executor->oldest++;
        return true;
    }
    return cursor->step != before;
}

static void round_open(struct executor *executor)
{
    const struct plan *plan = executor->execution.plan;
    struct cursor cursor = {.end = plan->step_count};
    if (plan->layout.waves > 1) {
        uint32_t wave = (uint32_t)(executor->fresh % plan->layout.waves);
        cursor.step = wave_start(plan->steps, plan->step_count, wave);
        cursor.end = wave_start(plan->steps, plan->step_count, wave + 1);
    }
    executor->cursors[executor->fresh++ & (executor->depth - 1)] = cursor;
}

bool executor_advance(struct executor *executor)
{
    if (executor_done(executor))
        return false;
    bool moved = executor->fresh < executor->rounds + executor->execution.plan->most_lag &&
                 executor->fresh - executor->oldest < executor->most_in_flight;
    if (moved)
        round_open(executor);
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
        copy_on_cpu(job->outputs, job->output_count, job->inputs[0], work->bytes,
                    job->streaming ? COPY_STREAMING : COPY_PLAIN);
}
