/*
 * The planner for ranks that move the data themselves, in the direct and gpu-direct lanes. It also
 * plans a rank's staging for the daemon lane.
 */
#pragma once

#include "plan/plan.h"

enum direct_algorithm {
    /* Each rank computes its own output from what the senders show. Not allreduce or reduce. */
    DIRECT_PULL,
    /*
     * Each rank computes one part and writes it to every receiver. allreduce and reduce, which may
     * be in place; and a broadcast with ACCESS_SHARED, whose root does not show its output.
     */
    DIRECT_PUSH,
    /* Each rank reduces one part and the others fetch it, so less is staged. allreduce only. */
    DIRECT_SPLIT,
};

/* What the ranks show each other. A ring is a staging ring, not a ring of ranks. */
enum direct_access {
    ACCESS_SHARED, /* their buffers */
    ACCESS_STAGED, /* a ring or its buffer, as each rank can */
    ACCESS_RINGS,  /* the same, when all use rings */
};

struct direct_shape {
    uint32_t members, self, root;
    uint8_t collective, algorithm, access, reserved;
};

/*
 * With DIRECT_PULL nobody else looks at a rank's BUFFER_SHOWN_OUTPUT, so the rank binds it to its
 * output wherever a reduction can write there.
 */
bool plan_direct(struct plan *plan, const struct direct_shape *shape);

/* Whether a broadcast is pushed instead is up to the caller. */
enum direct_algorithm direct_choose(enum collective collective, enum direct_access access);

/*
 * A rank's part in the daemon lane: fill the input's rings and drain the output's. It signals
 * COUNTER_FILLED and waits for the daemon's COUNTER_DONE. blocks is 0 for a buffer not staged.
 * One block of the output may be `kept`, since it is the rank's input too.
 */
bool plan_staging(struct plan *plan, const uint32_t blocks[SIDE_COUNT], uint32_t kept);
