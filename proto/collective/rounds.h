/*
 * A large call moves its data in rounds, each of which covers one chunk of every block. This is
 * what the planners, the ranks and the daemon must agree on about rounds.
 */
#pragma once

/* Memory that others cannot reach is staged: each block passes through a ring of so many slots. */
#define RING_SLOTS 2

/* The counters that a plan signals and waits for. Each tells how many rounds have got this far. */
enum counter {
    COUNTER_FILLED,  /* the input is where the others can read it */
    COUNTER_REDUCED, /* so is the part that this rank reduces */
    COUNTER_DONE,    /* it has finished with the others' buffers */
    COUNTER_COUNT
};
