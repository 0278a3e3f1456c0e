/* What a batch's first block tells the host at its start, and its last at its end. Neither waits.
 */
#pragma once

#include "kernels/direct/header.h"

INLINE struct kernel_record *batch_record(u32 index)
{
    return &state()->table.log->records[(state()->first_record + index) % KERNEL_RECORDS];
}

/* One write for both words. */
INLINE void log_write(void *address, u64 first, u64 second)
{
    *(volatile u64s *)address = (u64s){first, second};
}

INLINE void log_start(void)
{
    const struct block_state *s = state();
    u32 count = s->batch.call_count;
    FOR_EACH_LOGGER(i, 4 * count + 1) {
        u32 index = i / 4, piece = i % 4;
        if (index == count) {
            log_write(&s->table.log->progress[s->batch.op_queue], s->queue.calls + count,
                      s->first_record + count);
            continue;
        }
        const struct device_call *call = batch_call(index);
        u64 first = piece == 0   ? call->header[0]
                    : piece == 1 ? call->header[2]
                    : piece == 2 ? s->batch.op_queue | (u64)call->timeout_ms << 32
                                 : s->started;
        u64 second = piece == 0   ? header_word(call, HEADER_REFUSED)
                     : piece == 1 ? call_seq(index)
                     : piece == 2 ? s->first_record + index + 1
                                  : 0;
        log_write((char *)batch_record(index) + 16 * (u64)piece, first, second);
    }
}

/* Four loggers keep a word of the totals each: a bucket of the calls, and the three sums. */
#define TOTAL_WORDS 4

struct batch_timing {
    u64 waited, ran;
    u32 bucket;
};

INLINE u32 total_place(u32 word, struct batch_timing timing)
{
    return word ? KERNEL_BUCKETS + word - 1 : timing.bucket;
}

INLINE u64 *call_totals(const struct device_call *call)
{
    return (u64 *)&state()->totals[state()->batch.op_queue ? 0 : call->totals];
}

/* Every block adds the batch to its own copy, while it finds out whether it is the last. */
INLINE struct batch_timing log_count(void)
{
    const struct block_state *s = state();
    struct batch_timing timing = {0};
    FOR_EACH_LOGGER(each, LOGGERS) {
        timing = (struct batch_timing){s->met - s->started, clock_read() - s->started + 1, 0};
        NOT_UNROLLED
        while (timing.ran > s->table.latency_bounds[timing.bucket])
            timing.bucket++;
    }
    FOR_EACH_LOGGER(word, TOTAL_WORDS) {
        u64 amount = word == 0 ? 1 : word == 2 ? timing.ran : timing.waited;
        NOT_UNROLLED
        for (u32 index = 0; index < s->batch.call_count; index++)
            call_totals(batch_call(index))[total_place(word, timing)] +=
                word == 1 ? batch_call(index)->logged_bytes : amount;
    }
    return timing;
}

INLINE void log_end(struct batch_timing timing)
{
    const struct block_state *s = state();
    u64 limit = ~0U; /* over 4 s */
    FOR_EACH_LOGGER(index, s->batch.call_count)
        RELAXED_STORE((u64 *)&batch_record(index)->met,
                      (timing.waited < limit ? timing.waited : limit) |
                          (timing.ran < limit ? timing.ran : limit) << 32);
    FOR_EACH_LOGGER(word, TOTAL_WORDS) {
        u32 at = total_place(word, timing);
        NOT_UNROLLED
        for (u32 index = 0; index < s->batch.call_count; index++) {
            const struct device_call *call = batch_call(index);
            if (index + 1 < s->batch.call_count && batch_call(index + 1)->totals == call->totals)
                continue;
            ((u64 *)&s->batch.comm->totals[call->totals])[at] = call_totals(call)[at];
            RELAXED_STORE((u64 *)&s->table.log->totals[call->totals] + at, call_totals(call)[at]);
        }
    }
}
