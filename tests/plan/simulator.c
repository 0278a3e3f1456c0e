#include "tests/plan/memory.h"

const char *verdict_name(enum verdict verdict)
{
    static const char *const names[VERDICT_COUNT] = {
        [VERDICT_CORRECT] = "correct",
        [VERDICT_MALFORMED] = "malformed plan",
        [VERDICT_CONTRIBUTIONS] = "wrong contributions",
        [VERDICT_ORDER] = "wrong order",
        [VERDICT_ARITHMETIC] = "wrong arithmetic",
        [VERDICT_MISPLACED] = "misplaced elements",
        [VERDICT_WIDTH] = "wrong width",
        [VERDICT_UNWRITTEN] = "unwritten memory",
        [VERDICT_BOUNDS] = "out of bounds",
        [VERDICT_FORBIDDEN_WRITE] = "forbidden write",
        [VERDICT_RACE] = "race",
        [VERDICT_OUTLIVED] = "use after the call",
        [VERDICT_UNREACHABLE] = "unreachable memory",
        [VERDICT_KERNEL] = "illegal kernel",
        [VERDICT_UNMATCHED] = "unmatched transfer",
        [VERDICT_LABEL] = "repeated label",
        [VERDICT_DEADLOCK] = "deadlock",
        [VERDICT_EARLY] = "early finish",
        [VERDICT_MISMATCH] = "mismatch",
        [VERDICT_EXECUTOR] = "executor out of order",
    };
    return names[verdict];
}

static void actor_finish(struct actor *actor)
{
    actor->finished = true;
    arrival_check_finish(actor);
    memory_release(order_finish(actor));
    for (uint32_t member = 0; member < actor->node->members; member++)
        if (actor->node->ranks[member].keeper == actor)
            contract_check_output(actor->world, &actor->node->ranks[member]);
}

static void actor_advance(struct actor *actor)
{
    actor->ready = false;
    if (actor->finished)
        return;
    bool moved = executor_advance(&actor->executor);
    if (executor_done(&actor->executor))
        actor_finish(actor);
    else if (moved)
        actor_wake(actor);
}

static void world_check_finished(struct world *world)
{
    const struct actor *end = world->actors + world->actor_count;
    if (world->mismatch_seen)
        world_fail(world, VERDICT_MISMATCH, "two nodes compared different calls");
    for (const struct actor *actor = world->actors; actor < end; actor++)
        network_check_stalled(actor);
    for (const struct actor *actor = world->actors; actor < end; actor++) {
        const struct executor *executor = &actor->executor;
        if (!actor->finished)
            world_fail(world, VERDICT_DEADLOCK, "%s %u is stuck before step %u of round %llu",
                       actor_role_name(actor), actor->index,
                       executor->cursors[executor->oldest % executor->depth].step,
                       (unsigned long long)executor->oldest);
    }
}

static void world_run(struct world *world)
{
    world_populate(world);
    for (uint32_t i = 0; i < world->actor_count; i++)
        actor_wake(&world->actors[i]);
    while (world->task_count) {
        struct task *chosen = &world->tasks[world_random(world, world->task_count)];
        struct task task = *chosen;
        *chosen = world->tasks[--world->task_count];
        if (task.event)
            order_complete(task.event);
        else
            actor_advance(task.actor);
    }
    world_check_finished(world);
}

/* Of ranks, the first has a shard and the signature check, and the last may have neither. */
static void node_inspect(struct node *node)
{
    struct actor *ends[] = {node->actors, node->actors + (node->daemon ? 0 : node->members - 1)};
    for (int i = 0; i <= (ends[0] != ends[1]); i++) {
        actor_make_plan(ends[i]);
        rules_check_labels(ends[i]);
    }
}

/* Apart from the owner of the world, whose locals a longjmp() would leave indeterminate. */
static __attribute__((noinline)) void world_try(struct world *world, uint32_t node)
{
    if (setjmp(world->escape))
        return;
    world_place(world);
    if (node == EVERY_ACTOR)
        world_run(world);
    else
        node_inspect(&world->nodes[node]);
}

void inspect_node(const struct scenario *scenario, uint32_t node, struct outcome *outcome)
{
    CLEANUP(world_clear) struct world world = {.scenario = scenario, .outcome = outcome};
    *outcome = (struct outcome){0};
    world_try(&world, node);
}

void simulate(const struct scenario *scenario, struct outcome *outcome)
{
    inspect_node(scenario, EVERY_ACTOR, outcome);
}
