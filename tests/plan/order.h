/*
 * Happens-before, from the rules in plan.h rather than from what the executor did in this run.
 *
 * The rounds that share a slot of an actor's pipeline form a thread, whose time counts steps.
 * Asynchronous work ends, as far as anyone may assume, at the first step of a stage after the one
 * it is due in. Threads learn of each other through signals and waits, with a vector clock per
 * node. Whatever else might order two accesses is left out, which can only find more races.
 */
#pragma once

#include "tests/plan/world.h"

struct thread {
    uint32_t index; /* in its node's clocks */
    uint32_t now;
    bool has_waited;
    uint32_t *known;          /* [thread]: the time that it has certainly reached */
    const uint32_t *snapshot; /* of known, or NULL if that has changed since */
};

/* One step of one round, or without a step the end of an actor. */
struct event {
    struct actor *actor;
    const struct step *step;
    uint64_t round;
    struct thread *thread;
    uint32_t start, end;
    const uint32_t *known;
    uint32_t *pending; /* NULL if it ends at once */

    /* Transfers only. */
    struct event *match, *next;
    const void *data;
    size_t bytes;
    struct term *terms; /* one for each block */
};

void order_add_actor(struct actor *actor);
/* Once all of the node's actors are added. */
void order_start_actor(struct actor *actor);

struct event *order_begin(struct actor *actor, const struct work *work, bool asynchronous);
void order_complete(struct event *event);
struct event *order_finish(struct actor *actor);

void order_signal(struct actor *actor, const struct work *work);
/* Takes in the peer's signal of that round, which it must have given. */
void order_acquire(struct actor *actor, const struct work *work, const struct actor *peer,
                   uint64_t round);

/* How many blocks a step covers, each of which has a term of its own. */
static inline uint32_t step_blocks(const struct step *step)
{
    return step->measure.part == PLAN_WHOLE ? step->measure.span : 1;
}

bool event_precedes(const struct event *earlier, const struct event *later);

/* "node 2's send (step 5, round 1)" */
struct event_name {
    char text[64];
};
struct event_name event_name(const struct event *event);
