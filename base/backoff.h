/*
 * How a thread waits for memory that another process writes: spin briefly, yield while yields
 * return quickly, then sleep. Pure spinning costs a time slice per call when processes outnumber
 * cores; pure yielding costs one beside a busy process. Both use up a cgroup's CPU quota, so a
 * thread that has been throttled sleeps early for a while.
 */
#pragma once

#include "base/util.h"

/* One wait. Zero it to start, and again whenever there was progress. */
struct backoff {
    uint32_t spins;
    uint64_t since; /* when spinning ended */
    uint64_t now;   /* the last clock reading, 0 while still spinning */
};

/* Lets a moment pass. Returns false, at once, when it is time to sleep instead. */
bool backoff_pause(struct backoff *backoff);

/*
 * After waking another thread. Where that takes longer than a backoff lasts, the two would go on to
 * wake each other in every call, so this one stays awake for a while if its core is its own.
 */
void backoff_note_waking(void);

/* Whether this thread's yields have lately let others run. */
bool backoff_core_is_shared(void);

/*
 * Once backoff_pause() has returned false, how long to sleep if nobody will wake this thread: a
 * fraction of the time already waited, so that the delay stays small beside the wait.
 */
uint64_t backoff_nap(const struct backoff *backoff);
