/* The state of one simulation, and what its parts call in each other. */
#pragma once

#include "plan/executor/executor.h"
#include "proto/shm.h"
#include "tests/plan/simulator.h"
#include "tests/plan/term.h"

#include <setjmp.h>

struct event;
struct label;
struct region;
struct thread;

struct rank {
    uint32_t number;
    struct views *views;
    struct actor *keeper; /* when it finishes, the call returns */
    bool staged[SIDE_COUNT];
};

struct node {
    uint32_t members;
    uint32_t thread_count;
    struct rank *ranks;           /* [member] */
    struct views *views;          /* [member] */
    uint64_t *factors;            /* [member] */
    int16_t *devices[SIDE_COUNT]; /* [member] */
    struct actor *daemon;         /* NULL in the direct lane */
    struct actor *actors;         /* the daemon comes first */
    uint32_t actor_count;
};

struct actor {
    struct world *world;
    struct node *node;
    enum role role;
    uint32_t index; /* the node of a daemon, or else the rank */
    struct plan plan;
    struct executor executor;
    struct pipeline pipeline;
    bool ready, finished;
    struct region *regions; /* those that are given up when it finishes */

    struct thread *threads;                  /* [executor.depth] */
    uint32_t first_after[PLAN_MAX_STAGES];   /* the first step of a later stage */
    const uint32_t **signals[COUNTER_COUNT]; /* [round]: what the signal makes known */
    uint64_t signal_count[COUNTER_COUNT];

    struct label **labels; /* a hash table of the transfers to this node */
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

/* buffers.c */

/* Gives the rank's buffers their memory and contents, and fills in its views. */
void rank_make_buffers(struct world *world, struct rank *rank, uint64_t slot_bytes);
uint64_t rank_longest_block(const struct rank *rank);

/* contract.c */

uint64_t contract_factor(uint32_t rank);
void contract_check_output(struct world *world, const struct rank *rank);

/* rules.c */

void rules_check_plan(const struct actor *actor);
void rules_check_work(const struct actor *actor, const struct work *work);

/* network.c */

void network_post(struct event *event, const struct work *work);
/* Fails if a transfer is pending that the other node's plan has no counterpart for. */
void network_check_stalled(const struct actor *actor);

/* backend.c */

executor_backend backend_start;
