/* Carries out the executor's work on symbolic memory. */
#include "tests/plan/memory.h"

/* A real backend may turn any work away for now; this one does so once in as many times. */
#define REFUSAL_PERIOD 32

/* Which of the peer's rounds is the last to hold the last element of the actor's. */
static uint64_t round_covering(const struct actor *actor, uint64_t round, const struct actor *peer)
{
    if (actor->role == ROLE_RANK)
        return round;
    uint64_t last = (round / actor->plan.layout.waves + 1) * actor->executor.chunk - 1;
    return min_u64((last / peer->executor.chunk + 1) * peer->plan.layout.waves,
                   peer->executor.rounds) -
           1;
}

/* A rank waits for the peers that the step names, a daemon for all its stagers, and they for it. */
static bool start_wait(struct actor *actor, const struct work *work)
{
    const struct node *node = actor->node;
    bool every = work->step->peer == PLAN_EVERY_MEMBER;
    const struct actor *first = &node->actors[every ? 0 : work->step->peer];
    const struct actor *end = every ? node->actors + node->actor_count : first + 1;
    for (int pass = 0; pass < 2; pass++) {
        for (const struct actor *peer = first; peer < end; peer++) {
            if (peer == actor || (peer->role == ROLE_STAGER && !peer->executor.rounds))
                continue;
            uint64_t round = round_covering(actor, work->round, peer);
            if (peer->signal_count[work->step->tag] <= round)
                return false;
            if (pass) {
                order_acquire(actor, work, peer, round);
                arrival_wait(actor, work, peer);
            }
        }
    }
    return true;
}

static void start_signal(struct actor *actor, const struct work *work)
{
    order_signal(actor, work);
    arrival_signal(actor, work);
    uint32_t listeners = actor->role == ROLE_STAGER ? 1 : actor->node->actor_count;
    for (uint32_t i = 0; i < listeners; i++)
        actor_wake(&actor->node->actors[i]);
}

static uint32_t element_bytes(const struct reduce_job *job, bool wide)
{
    return (uint32_t)(wide ? sizeof(float) : dtype_size(job->dtype));
}

static struct term read_and_reduce(const struct event *event, const struct reduce_job *job,
                                   uint64_t offset, uint64_t bytes)
{
    struct term inputs[REDUCE_MAX_OPERANDS];
    uint32_t width = element_bytes(job, job->wide_inputs);
    for (uint32_t i = 0; i < job->input_count; i++) {
        inputs[i] = memory_read(event, (const char *)job->inputs[i] + offset, bytes);
        if (inputs[i].width != width)
            world_fail(event->actor->world, VERDICT_WIDTH, "%s takes elements of %u bytes for %u",
                       event_name(event).text, inputs[i].width, width);
        if (inputs[i].position != inputs[0].position || inputs[i].position % width)
            world_fail(event->actor->world, VERDICT_MISPLACED, "%s combines different elements",
                       event_name(event).text);
    }
    struct formula formula = {.dtype = job->dtype,
                              .op = job->op,
                              .factors = job->factors,
                              .divisor = job->divisor,
                              .width = element_bytes(job, job->wide_outputs),
                              .saturate = job->saturate};
    return term_reduce(inputs, job->input_count, &formula);
}

/* Only a reduction's output may overlap an input, and only as the very same range. */
static void check_overlaps(const struct event *event, const struct work *work, uint64_t input_bytes,
                           uint64_t output_bytes)
{
    const struct reduce_job *job = &work->job;
    bool may_coincide = work->step->kind == STEP_REDUCE && input_bytes == output_bytes;
    for (uint32_t o = 0; o < job->output_count; o++) {
        uintptr_t to = (uintptr_t)job->outputs[o];
        for (uint32_t i = 0; i < job->input_count + o; i++) {
            bool input = i < job->input_count;
            uintptr_t at = (uintptr_t)(input ? job->inputs[i] : job->outputs[i - job->input_count]);
            bool overlaps =
                at < to + output_bytes && to < at + (input ? input_bytes : output_bytes);
            if (overlaps && !(input && may_coincide && at == to))
                world_fail(event->actor->world, VERDICT_RACE, "the operands of %s overlap",
                           event_name(event).text);
        }
    }
}

/* The effect is immediate even if the work ends later: whoever could tell is in a race with it. */
static void start_computation(struct actor *actor, const struct work *work)
{
    const struct reduce_job *job = &work->job;
    bool reduces = work->step->kind == STEP_REDUCE;
    /* A GPU rank's kernel may run the steps of a stage side by side. */
    bool on_gpu = actor->role == ROLE_DAEMON ? work->step->device != PLAN_HOST
                                             : actor->node->kind == NODE_GPU_RANK;
    struct event *event = order_begin(actor, work, on_gpu);
    uint64_t read = reduces ? job->count * element_bytes(job, job->wide_inputs) : work->bytes;
    uint64_t written = reduces ? job->count * element_bytes(job, job->wide_outputs) : work->bytes;
    check_overlaps(event, work, read, written);
    uint32_t blocks = step_blocks(work->step);
    for (uint64_t block = 0, from = read / blocks, to = written / blocks; block < blocks; block++) {
        struct term term =
            reduces ? read_and_reduce(event, job, block * from, from)
                    : memory_read(event, (const char *)job->inputs[0] + block * from, from);
        for (uint32_t i = 0; i < job->output_count; i++)
            memory_write(event, (char *)job->outputs[i] + block * to, to, term);
    }
    if (on_gpu)
        world_schedule(actor->world, actor, event);
}

bool backend_start(void *context, const struct work *work)
{
    struct actor *actor = context;
    unsigned kind = work->step->kind;
    if (!world_random(actor->world, REFUSAL_PERIOD)) {
        actor_wake(actor);
        return false;
    }
    if (kind == STEP_WAIT)
        return start_wait(actor, work);
    if (kind == STEP_SIGNAL) {
        start_signal(actor, work);
        return true;
    }
    rules_check_work(actor, work);
    actor->world->outcome->tallies[TALLY_PIPELINE_LAPS] +=
        work->pending && work->round >= actor->executor.depth;
    actor->world->outcome->tallies[TALLY_WAVES] += work->step->wave > 0;
    if (kind == STEP_SEND || kind == STEP_RECEIVE)
        network_post(order_begin(actor, work, true), work);
    else
        start_computation(actor, work);
    return true;
}
