/* The state of one simulation, and what its parts call in each other. */
#pragma once

#include "plan/executor/executor.h"
#include "tests/plan/simulator.h"
#include "tests/plan/term.h"

#include <setjmp.h>

struct event;
struct label;
struct region;
struct thread;

struct rank {
    uint32_t number;
    struct node *node;
    struct views *views;
    struct actor *keeper; /* when it finishes, the call returns */
    bool staged[SIDE_COUNT];
};

struct node {
    const struct scenario *call; /* the world's, or its dissent */
    enum node_actor kind;        /* unless the subject is the direct lane */
    uint32_t members;
    uint32_t thread_count;
    struct rank *ranks;   /* [member] */
    struct views *views;  /* [member] */
    uint64_t *factors;    /* [member] */
    struct actor *daemon; /* NULL if the ranks act */
    struct actor *actors; /* the daemon comes first */
    uint32_t actor_count;
};

struct actor {
    struct world *world;
    struct node *node;
    enum role role;
    uint32_t index; /* the node of a daemon, or else the rank */
    struct plan plan;
    struct executor executor;
    bool ready, finished;
    struct region *regions; /* those that are given up when it finishes */

    struct thread *threads;                  /* [executor.depth] */
    const uint32_t **signals[COUNTER_COUNT]; /* [round]: what the signal makes known */
    uint64_t signal_count[COUNTER_COUNT];
    uint64_t heard[PLAN_MAX_STAGES + 1], told[COUNTER_COUNT]; /* see arrival.c */

    struct label **labels; /* a hash table of the transfers to this actor */
    uint64_t label_mask;
    struct event *transfers; /* its own, latest first */
};

/* Something that the scheduler may do next: advance an actor, or complete its work. */
struct task {
    struct actor *actor;
    struct event *event;
};

struct world {
    const struct scenario *scenario;
    struct outcome *outcome;
    jmp_buf escape;
    struct slab *slabs;
    uint64_t random;

    struct placement placement;
    struct node *nodes;
    struct actor *actors;
    uint32_t actor_count;
    struct region **regions;
    uint32_t region_count;
    struct term total; /* the reduction of all first blocks, once it is needed */
    bool mismatch_seen;

    struct task *tasks;
    size_t task_count, task_room;
};

/* world.c */

/* Zeroed, and freed with the world. */
void *world_allocate(struct world *world, size_t count, size_t size);
void *world_grow(struct world *world, const void *items, size_t *room, size_t size);
void world_clear(struct world *world);
uint64_t world_random(struct world *world, uint64_t limit);
void world_schedule(struct world *world, struct actor *actor, struct event *event);
void actor_wake(struct actor *actor);
const char *actor_role_name(const struct actor *actor);

/* Ends the simulation. */
_Noreturn void world_fail(struct world *world, enum verdict verdict, const char *format, ...)
    PRINTF_LIKE(3);

/* setup.c */

void world_place(struct world *world);
void world_populate(struct world *world);
void actor_make_plan(struct actor *actor);
struct actor *world_actor_of(const struct world *world, uint32_t rank); /* who sends for it */

/* buffers.c */

/* Gives the rank's buffers their memory and contents, and fills in its views. */
void rank_make_buffers(struct world *world, struct rank *rank, uint64_t slot_bytes);
uint64_t rank_longest_block(const struct rank *rank);
/* The block of its output that is its input too, and must not be written; or NO_BLOCK. */
uint32_t rank_kept_block(const struct world *world, const struct rank *rank);

/* contract.c */

uint64_t contract_factor(uint32_t rank);
void contract_check_output(struct world *world, const struct rank *rank);

/* rules.c */

void rules_check_plan(const struct actor *actor);
void rules_check_labels(const struct actor *actor);
void rules_check_work(const struct actor *actor, const struct work *work);

/* network.c */

void network_post(struct event *event, const struct work *work);
/* Fails if a transfer is pending that the other node's plan has no counterpart for. */
void network_check_stalled(const struct actor *actor);

/* arrival.c */

void arrival_start(struct actor *actor);
void arrival_signal(struct actor *actor, const struct work *work);
void arrival_wait(struct actor *actor, const struct work *work, const struct actor *peer);
void arrival_deliver(const struct event *send, const struct event *receive);
void arrival_check_finish(const struct actor *actor);

/* backend.c */

executor_backend backend_start;
