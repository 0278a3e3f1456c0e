/*
 * The direct lane on GPUs. Each rank has a window that the others map, and runs its part of a plan
 * on its own stream; the daemon only checks that the calls agree, and lets them start. That pays
 * wherever the ranks' kernels need not take turns, and is the only way where the daemon cannot use
 * the GPU.
 */
#pragma once

#include "libclient/call/call.h"

/*
 * A window has a side for the inputs' rings, one for the outputs', and then the scripts' counters.
 * Calls that go step by step have a part of each side to themselves: a failure releases their
 * waits, and another rank's script may still be reading.
 */
#define WINDOW_BYTES (22 * MIB)
#define WINDOW_SLOT_BYTES (2 * MIB)
#define WINDOW_STEP_BYTES (RING_SLOTS * WINDOW_SLOT_BYTES)
#define WINDOW_SCRIPT_BYTES (WINDOW_SIDE_BYTES - WINDOW_STEP_BYTES)
#define WINDOW_MOST_CHANNELS 256
#define WINDOW_COUNTERS_BYTES                                                                      \
    (WINDOW_MOST_CHANNELS * sizeof(struct script_counters) + BOARD_GATES * sizeof(uint64_t))
#define WINDOW_SIDE_BYTES ((WINDOW_BYTES - WINDOW_COUNTERS_BYTES) / SIDE_COUNT)

struct window {
    char *bases[KERNEL_MAX_OPERANDS];                    /* [member] */
    struct window_memory *memories[KERNEL_MAX_OPERANDS]; /* of the members in this process */
    uint32_t opened;                                     /* a bit for each that came through IPC */
    struct counters *mapped_counters;
    struct flag *mapped_intact; /* this member's */
    uint64_t most_bytes;        /* larger calls are faster in the daemon's one kernel */
    uint32_t channels;          /* the most that a script has; 0 if there are no scripts */
    uint32_t waiting_channels;  /* the most that may wait at a gate */
    bool one_gpu;
};

static inline char *window_side(const struct window *window, uint32_t member, enum side side)
{
    return window->bases[member] + side * WINDOW_SIDE_BYTES;
}

static inline struct script_counters *window_counters(const struct window *window, uint32_t member)
{
    return (void *)window_side(window, member, SIDE_COUNT);
}

/* [gate] */
static inline uint64_t *window_echoes(const struct window *window, uint32_t member)
{
    return (void *)(window_counters(window, member) + WINDOW_MOST_CHANNELS);
}

/* Every member does this as it joins. It leaves comm->window NULL on all of them, or on none. */
coll_status window_set_up(struct coll_comm *comm, struct fault *fault);
void window_clear(struct coll_comm *comm);

/* A script ends without waiting for those who read its window, so a rank that leaves does. */
void window_await_readers(struct coll_comm *comm);

/* Depends only on what the ranks must agree on. */
bool window_suits(const struct call *call);
enum direct_algorithm window_algorithm(const struct call *call);
uint64_t window_chunk_bytes(const struct call *call); /* unless all ranks have scripts */

/* Completes runner->executor.run. Returns false if memory runs out. */
bool window_plan(struct call *call, struct runner *runner);
