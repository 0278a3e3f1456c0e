/*
 * The direct lane on GPUs. Each rank has a window that the others map, and runs its part of a plan
 * on its own stream; the daemon only checks that the calls agree, and lets them start. That pays
 * wherever the ranks' kernels need not take turns, and is the only way where the daemon cannot use
 * the GPU.
 */
#pragma once

#include "libclient/call.h"

struct window {
    char *bases[KERNEL_MAX_OPERANDS];                    /* [member] */
    struct window_memory *memories[KERNEL_MAX_OPERANDS]; /* of the members in this process */
    uint32_t opened;                                     /* a bit for each that came through IPC */
    struct counters *mapped_counters;
    uint64_t most_bytes; /* larger calls are faster in the daemon's one kernel */
};

/* Every member does this as it joins. It leaves comm->window NULL on all of them, or on none. */
coll_status window_set_up(struct coll_comm *comm, struct fault *fault);
void window_clear(struct coll_comm *comm);

/* Depends only on what the ranks must agree on. */
bool window_suits(const struct call *call);

/* Completes runner->executor.run. Returns false if memory runs out. */
bool window_plan(struct call *call, struct runner *runner);
