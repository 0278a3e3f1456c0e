/* What a batch's first block tells the host, in the kernel log. It waits for none of it. */
#pragma once

#include "kernels/direct/collective.h"

INLINE struct kernel_record *batch_record(u32 index)
{
    return &state()->table.log->records[(state()->first_record + index) % KERNEL_RECORDS];
}

/* One write for both words. */
INLINE void log_write(void *address, u64 first, u64 second)
{
    *(volatile u64s *)address = (u64s){first, second};
}

OUT_OF_LINE void log_start(void)
{
    const struct block_state *s = state();
    u32 count = s->batch.call_count;
    FOR_EACH_LAST_THREAD(i, 4 * count + 1) {
        u32 index = i / 4, piece = i % 4;
        if (index == count) {
            log_write(&s->table.log->progress[s->batch.op_queue], s->queue.calls + count,
                      s->first_record + count);
            continue;
        }
        const struct device_call *call = batch_call(index);
        u64 first = piece == 0   ? call->signature[0]
                    : piece == 1 ? call->signature[2]
                    : piece == 2 ? s->batch.op_queue | (u64)call->timeout_ms << 32
                                 : s->started;
        u64 second = piece == 0   ? signature_word(call, 1)
                     : piece == 1 ? call_seq(index)
                     : piece == 2 ? s->first_record + index + 1
                                  : 0;
        log_write((char *)batch_record(index) + 16 * (u64)piece, first, second);
    }
}

/* The data in its larger buffer, as shapes_bytes() counts it. */
INLINE u64 call_bytes(const struct device_call *call)
{
    const struct block_state *s = state();
    u64 most = 0;
    NOT_UNROLLED
    for (u32 side = 0; side < 2; side++) {
        u32 has = (side ? call->receivers : call->senders) >> s->table.rank & 1;
        _Bool per_rank = call->flags & (side ? CALL_OUTPUT_PER_RANK : CALL_INPUT_PER_RANK);
        u64 bytes =
            call->extents[side] ? 0 : call->bytes[side] * (per_rank ? s->table.layout.size : 1);
        NOT_UNROLLED
        for (u32 rank = 0; call->extents[side] && rank < s->table.layout.size; rank++)
            bytes += call_block(call, side, rank).bytes;
        most = has && bytes > most ? bytes : most;
    }
    return most;
}

/* Each thread keeps one word of the totals, on the GPU and in the log. */
INLINE void log_total(u32 word, u64 waited, u64 ran)
{
    const struct block_state *s = state();
    struct device_comm *comm = s->batch.comm;
    u32 count = s->batch.call_count, at = KERNEL_BUCKETS + word - 1;
    if (word == 0)
        for (at = 0; ran > comm->latency_bounds[at];)
            at++;
    u64 amount = 0;
    NOT_UNROLLED
    for (u32 index = 0; index < count; index++) {
        const struct device_call *call = batch_call(index);
        amount += word == 0 ? 1 : word == 1 ? call_bytes(call) : word == 2 ? ran : waited;
        if (index + 1 < count && batch_call(index + 1)->totals == call->totals)
            continue;
        u64 *total = (u64 *)&comm->totals[call->totals] + at;
        RELAXED_STORE((u64 *)&s->table.log->totals[call->totals] + at, *total += amount);
        amount = 0;
    }
}

OUT_OF_LINE void log_end(void)
{
    const struct block_state *s = state();
    FOR_EACH_LAST_THREAD(i, 4U + s->batch.call_count) {
        u64 ran = clock_read() - s->started + 1;
        u64 waited = s->met - s->started < ran ? s->met - s->started : ran;
        u64 limit = ~0U; /* over 4 s */
        if (i < 4)
            log_total(i, waited, ran);
        else
            RELAXED_STORE((u64 *)&batch_record(i - 4)->met,
                          (waited < limit ? waited : limit) | (ran < limit ? ran : limit) << 32);
    }
}
