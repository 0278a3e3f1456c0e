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
    FOR_EACH_LOGGER(first, 1)
        log_write(log_progress(s->table.log, s->batch.op_queue), s->queue.calls + count,
                  s->first_record + count);
    FOR_EACH_LOGGER(i, 4 * count) {
        u32 index = i / 4, piece = i % 4; /* All pieces take the same way, with no branch. */
        u64 word = call_word(index, piece < 2 ? 2 * piece : WORD_OF(timeout_ms));
        u64 refused = header_refreshed(s->batch.flags, s->queue.refused, HEADER_REFUSED,
                                       call_word(index, HEADER_REFUSED));
        u64 seq = call_seq(index), number = s->first_record + index + 1, started = s->started;
        u64 timeout = word << 32 | s->batch.op_queue;
        log_write((char *)batch_record(index) + 16 * (u64)piece,
                  piece < 2    ? word
                  : piece == 2 ? timeout
                               : started,
                  piece < 2 ? (piece ? seq : refused) : (piece == 2 ? number : 0));
    }
}

_Static_assert(__builtin_offsetof(struct device_call, timeout_ms) % 8 == 0, "it starts a word");

/* Totals are written whole, since that takes one transaction on the bus. */
#define TOTAL_WORDS (KERNEL_BUCKETS + 3)

INLINE struct tally batch_tally(u32 index)
{
    struct tally tally;
    __builtin_memcpy(&tally, &state()->words[batch_entries(&state()->batch) - 1 - index],
                     sizeof tally);
    return tally;
}

INLINE u64 *tally_totals(struct tally tally)
{
    return (u64 *)&state()->totals[state()->batch.op_queue ? 0 : tally.totals];
}

/* Op queues then share their totals. */
INLINE _Bool totals_are_shared(void)
{
    return SELDOM(state()->table.layout.ranks > KERNEL_MAX_RANKS);
}

/* Every block works out the new totals, while it finds out whether it is the last. */
INLINE void log_prepare(void)
{
    struct block_state *s = state();
    FOR_EACH_LOGGER(each, LOGGERS) {
        u64 waited = s->met - s->started, ran = clock_read() - s->started + 1;
        u64 limit = ~0U; /* over 4 s */
        s->timing = (waited < limit ? waited : limit) | (ran < limit ? ran : limit) << 32;
        FOR_EACH_LOGGER(i, TOTAL_WORDS * s->batch.tally_count) {
            struct tally tally = batch_tally(i / TOTAL_WORDS);
            u32 at = i % TOTAL_WORDS, bucket = min32(at, KERNEL_BUCKETS - 1);
            u64 below = s->table.latency_bounds[bucket - (bucket > 0)];
            _Bool counts = (!bucket | (ran > below)) & (ran <= s->table.latency_bounds[bucket]);
            u64 share = at < KERNEL_BUCKETS ? counts : at == KERNEL_BUCKETS + 1 ? ran : waited;
            u64 *total = tally_totals(tally) + at;
            *total = (at == KERNEL_BUCKETS ? tally.bytes : share * tally.calls) +
                     (totals_are_shared() ? 0 : *total);
        }
    }
}

INLINE void log_end(void)
{
    const struct block_state *s = state();
    FOR_EACH_LOGGER(index, s->batch.call_count)
        RELAXED_STORE((u64 *)&batch_record(index)->met, s->timing);
    FOR_EACH_LOGGER(i, TOTAL_WORDS * s->batch.tally_count) {
        struct tally tally = batch_tally(i / TOTAL_WORDS);
        u32 at = i % TOTAL_WORDS;
        u64 total = tally_totals(tally)[at],
            *kept = (u64 *)&s->batch.comm->totals[tally.totals] + at;
        if (totals_are_shared())
            total += RELAXED_ADD(kept, total);
        else
            *kept = total;
        RELAXED_STORE((u64 *)&s->table.log->totals[tally.totals] + at, total);
    }
}
