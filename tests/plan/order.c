#include "tests/plan/order.h"

#include "base/text.h"

static uint32_t *clock_copy(const struct actor *actor, const uint32_t *clock)
{
    uint32_t *copy = world_allocate(actor->world, actor->node->thread_count, sizeof *copy);
    return clock ? memcpy(copy, clock, actor->node->thread_count * sizeof *copy) : copy;
}

static void clock_join(const struct actor *actor, uint32_t *clock, const uint32_t *other)
{
    for (uint32_t i = 0, count = actor->node->thread_count; i < count; i++)
        clock[i] = other[i] > clock[i] ? other[i] : clock[i];
}

static uint32_t actor_threads(const struct actor *actor)
{
    return (uint32_t)min_u64(actor->executor.depth, actor->executor.rounds);
}

void order_add_actor(struct actor *actor)
{
    const struct executor *executor = &actor->executor;
    actor->threads = world_allocate(actor->world, actor_threads(actor), sizeof *actor->threads);
    for (uint32_t i = 0; i < actor_threads(actor); i++)
        actor->threads[i].index = actor->node->thread_count++;
    for (int counter = 0; counter < COUNTER_COUNT; counter++)
        actor->signals[counter] = world_allocate(actor->world, executor->rounds, sizeof(void *));
}

void order_start_actor(struct actor *actor)
{
    for (uint32_t i = 0; i < actor_threads(actor); i++)
        actor->threads[i].known = clock_copy(actor, NULL);
}

static uint32_t time_of(const struct actor *actor, const struct work *work, size_t step)
{
    uint64_t round = work->round + work->step->lag;
    return (uint32_t)(round * (actor->plan.step_count + 1) + step + 1);
}

/* The first step that may count on this one's having finished. */
static size_t step_awaited_at(const struct plan *plan, const struct step *step)
{
    size_t first = (size_t)(step - plan->steps);
    for (size_t end = plan->step_count; first < end;) {
        const struct step *middle = &plan->steps[(first + end) / 2];
        if (middle->wave == step->wave && middle->stage <= step->due)
            first = (first + end) / 2 + 1;
        else
            end = (first + end) / 2;
    }
    return first;
}

/* Brings the work's thread up to its step. */
static struct thread *thread_reach(struct actor *actor, const struct work *work)
{
    uint64_t round = work->round + work->step->lag;
    struct thread *thread = &actor->threads[round % actor->executor.depth];
    uint32_t now = time_of(actor, work, (size_t)(work->step - actor->plan.steps));
    if (now < thread->now || (now == thread->now && work->step->kind != STEP_WAIT))
        world_fail(actor->world, VERDICT_EXECUTOR, "%s %u starts a step out of order or twice",
                   actor_role_name(actor), actor->index);
    thread->now = now;
    return thread;
}

struct event *order_begin(struct actor *actor, const struct work *work, bool asynchronous)
{
    struct thread *thread = thread_reach(actor, work);
    struct event *event = world_allocate(actor->world, 1, sizeof *event);
    *event = (struct event){.actor = actor,
                            .step = work->step,
                            .round = work->round,
                            .thread = thread,
                            .start = thread->now,
                            .end = thread->now,
                            .known = thread->known};
    if (asynchronous) {
        if (!thread->snapshot)
            thread->snapshot = clock_copy(actor, thread->known);
        event->known = thread->snapshot;
        event->end = time_of(actor, work, step_awaited_at(&actor->plan, work->step));
        event->pending = work->pending;
        ++*event->pending;
    }
    return event;
}

void order_complete(struct event *event)
{
    if (event->thread->now >= event->end || event->actor->finished)
        world_fail(event->actor->world, VERDICT_EXECUTOR, "%s was not waited for",
                   event_name(event).text);
    --*event->pending;
    actor_wake(event->actor);
}

struct event *order_finish(struct actor *actor)
{
    uint32_t *known = clock_copy(actor, NULL);
    for (uint32_t i = 0; i < actor_threads(actor); i++) {
        clock_join(actor, known, actor->threads[i].known);
        known[actor->threads[i].index] = UINT32_MAX;
    }
    struct event *event = world_allocate(actor->world, 1, sizeof *event);
    *event = (struct event){.actor = actor, .known = known};
    return event;
}

/* A counter only rises, so it vouches for earlier rounds too. But a kernel has one for each slot.
 */
void order_signal(struct actor *actor, const struct work *work)
{
    const struct thread *thread = thread_reach(actor, work);
    uint32_t counter = work->step->tag;
    if (work->round != actor->signal_count[counter]++)
        world_fail(actor->world, VERDICT_EXECUTOR, "counter %u of %s %u does not rise by one",
                   counter, actor_role_name(actor), actor->index);
    uint32_t *known = clock_copy(actor, thread->known);
    if (work->round && actor->node->kind != NODE_GPU_RANK)
        clock_join(actor, known, actor->signals[counter][work->round - 1]);
    known[thread->index] = thread->now;
    actor->signals[counter][work->round] = known;
}

void order_acquire(struct actor *actor, const struct work *work, const struct actor *peer,
                   uint64_t round)
{
    struct thread *thread = thread_reach(actor, work);
    clock_join(actor, thread->known, peer->signals[work->step->tag][round]);
    thread->snapshot = NULL;
    thread->has_waited = true;
}

bool event_precedes(const struct event *earlier, const struct event *later)
{
    if (earlier->thread == later->thread)
        return earlier->end <= later->start;
    return earlier->end <= later->known[earlier->thread->index];
}

struct event_name event_name(const struct event *event)
{
    static const char *const kinds[] = {"copy", "reduction", "send", "receive", "wait", "signal"};
    const struct actor *actor = event->actor;
    struct event_name name = {""};
    text_append(name.text, sizeof name.text, "%s %u's %s", actor_role_name(actor), actor->index,
                event->step ? kinds[event->step->kind] : "end");
    if (event->step)
        text_append(name.text, sizeof name.text, " (step %td, round %llu)",
                    event->step - actor->plan.steps, (unsigned long long)event->round);
    return name;
}
