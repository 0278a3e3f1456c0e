/*
 * A block's shared memory, and its waits. A wait ends when the host releases a failed
 * communicator's kernels. The block then sets `failed`, skips its remaining work and poisons.
 */
#pragma once

#include "kernels/direct/block.h"
#include "kernels/direct/work.h"

/* Polls before a wait starts to pause. */
#define EAGER_POLLS 64
/* Reading host memory is slow, so one kind of wait does that often, and the many others seldom. */
#ifndef LOOK_OFTEN
#define LOOK_OFTEN 128
#define LOOK_SELDOM 65536
#endif

struct segment {
    char *start;
    u64 bytes;
};

struct copy {
    const char *from;
    char *to;
    u32 bytes;
    _Bool to_inbox;
};

/* What block_reduce() does, to the block's inputs and outputs. */
struct reduction {
    u32 bytes;
    u8 first_warp;
    u8 outputs;
    _Bool has_own_output; /* as the first; the others are in inboxes */
    _Bool is_bulk;
};

struct block_state {
    struct device_batch batch;
    struct device_table table;
    struct device_queue queue;
    struct device_channel channels[MAX_CHANNELS];
    u32 threads, block; /* its index within the batch */
    u32 failed, poisons;
    u64 started, met, first_record;
    u64 words[WORK_WORDS];

    /* The current call. */
    struct segment sends[KERNEL_MAX_RANKS], receives[KERNEL_MAX_RANKS]; /* [rank] */
    u64 extras[KERNEL_MAX_RANKS]; /* [rank]: its factor, or with private counts its longest block */

    /* The current step. */
    struct copy copies[3 * KERNEL_MAX_RANKS];
    u32 copy_count;
    struct reduction reduction;
    const void *inputs[KERNEL_MAX_RANKS];
    void *outputs[KERNEL_MAX_RANKS];
    _Alignas(16) char line_buffer[LINE_BUFFER_BYTES];
};

INLINE struct block_state *state(void)
{
    return BLOCK_SHARED(struct block_state);
}

#define FOR_EACH_THREAD(index, count)                                                              \
    NOT_UNROLLED for (u32 index = THREAD_INDEX; index < (count); index += state()->threads)

/* The same from the last thread down, for work that runs beside the first threads' waits. */
#define FOR_EACH_LAST_THREAD(index, count)                                                         \
    NOT_UNROLLED for (u32 index = state()->threads - 1 - THREAD_INDEX; index < (count);            \
                      index += state()->threads)

INLINE const struct device_call *batch_call(u32 index)
{
    return (const struct device_call *)&state()->words[index * CALL_WORDS];
}

INLINE _Bool block_has_failed(void)
{
    return RELAXED_LOAD(&state()->failed);
}

/* A barrier after waits. All threads get the same answer, if none waits before the next barrier. */
INLINE _Bool block_goes_on(void)
{
    BLOCK_BARRIER();
    return !block_has_failed();
}

INLINE _Bool wait_pause(u32 polls, u32 look_every)
{
    struct block_state *s = state();
    const struct kernel_log *log = s->table.log;
    BLOCK_PAUSE();
    if ((polls & (look_every - 1)) == 0 &&
        RELAXED_LOAD(s->batch.flags & BATCH_OF_HOST ? &log->host_calls_released
                                                    : &log->streams_released))
        RELAXED_STORE(&s->failed, 1);
    return !block_has_failed();
}

/* Call it after each poll in vain. Returns false if the wait is to be given up. */
INLINE _Bool wait_goes_on(u32 *polls, u32 look_every)
{
    return ++*polls < EAGER_POLLS || wait_pause(*polls, look_every);
}

INLINE void wait_for_release(void)
{
    for (u32 polls = 2 * EAGER_POLLS - 1; wait_goes_on(&polls, LOOK_OFTEN);)
        continue;
}

/* What the counter's writer had written before is visible after the block's next barrier. */
INLINE void wait_for_counter(const char *counter, u64 least)
{
    u32 polls = 0;
    while (load_acquire((const u64 *)counter, state()->table.layout.one_gpu) < least &&
           wait_goes_on(&polls, LOOK_OFTEN))
        continue;
}
