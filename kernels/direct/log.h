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
            log_write(log_progress(s->table.log, s->batch.op_queue), s->queue.calls + count,
                      s->first_record + count);
            continue;
        }
        u64 first = piece == 0   ? call_word(index, 0)
                    : piece == 1 ? call_word(index, 2)
                    : piece == 2 ? s->batch.op_queue | (u64)CALL_FIELD(index, timeout_ms) << 32
                                 : s->started;
        u64 second = piece == 0   ? header_refresh(HEADER_REFUSED, call_word(index, HEADER_REFUSED))
                     : piece == 1 ? call_seq(index)
                     : piece == 2 ? s->first_record + index + 1
                                  : 0;
        log_write((char *)batch_record(index) + 16 * (u64)piece, first, second);
    }
}

/* Totals are written whole, since that takes one transaction on the bus. */
#define TOTAL_WORDS (KERNEL_BUCKETS + 3)

struct batch_timing {
    u64 waited, ran;
    u32 bucket;
};

/* Every block takes the time, while it finds out whether it is the last. */
INLINE struct batch_timing log_time(void)
{
    const struct block_state *s = state();
    struct batch_timing timing = {0};
    FOR_EACH_LOGGER(each, LOGGERS) {
        timing = (struct batch_timing){s->met - s->started, clock_read() - s->started + 1, 0};
        NOT_UNROLLED
        while (timing.ran > s->table.latency_bounds[timing.bucket])
            timing.bucket++;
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
    FOR_EACH_LOGGER(i, TOTAL_WORDS * s->batch.tally_count) {
        u32 at = i % TOTAL_WORDS;
        struct tally tally;
        __builtin_memcpy(&tally, &s->words[batch_entries(&s->batch) - 1 - i / TOTAL_WORDS],
                         sizeof tally);
        u64 each = at < KERNEL_BUCKETS        ? at == timing.bucket
                   : at == KERNEL_BUCKETS + 1 ? timing.ran
                                              : timing.waited;
        u64 total = at == KERNEL_BUCKETS ? tally.bytes : each * tally.calls;
        u64 *kept = (u64 *)&s->batch.comm->totals[tally.totals] + at;
        if (SELDOM(s->table.layout.ranks > KERNEL_MAX_RANKS)) /* Op queues share their totals. */
            total += RELAXED_ADD(kept, total);
        else
            *kept = total += ((const u64 *)&s->totals[s->batch.op_queue ? 0 : tally.totals])[at];
        RELAXED_STORE((u64 *)&s->table.log->totals[tally.totals] + at, total);
    }
}
