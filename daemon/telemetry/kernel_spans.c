#include "daemon/telemetry/kernel_spans.h"

#include "proto/recorder.h"

void kernel_spans_init(struct kernel_spans *spans, const struct shm *shm, uint32_t member)
{
    *spans = (struct kernel_spans){.first = shm_kernel_records(shm, member) + 1};
}

static void offset_note(struct kernel_spans *spans, uint64_t offset)
{
    if (!spans->has_offset || (int64_t)(offset - spans->offset) < 0)
        spans->offset = offset;
    spans->has_offset = true;
}

/* A record's words arrive in any order, so its times count only once its op queue has moved on. */
static bool record_read(struct kernel_spans *spans, const struct shm *shm, uint32_t member,
                        uint64_t number, struct span *span)
{
    struct kernel_record whole;
    if (!shm_kernel_record(shm, member, number, &span->record, &whole))
        return false;
    offset_note(spans, clock_now() - whole.started);
    uint64_t under_way = shm_seq_under_way(shm, member, span->record.op_queue);
    if ((under_way && span->record.seq >= under_way) ||
        !shm_kernel_record(shm, member, number, &span->record, &whole) || !whole.ran)
        return false;
    uint64_t now = clock_now(), ran = whole.ran;
    /* A record's times stop at 4.3 s. A longer call has ended since the last look. */
    if (whole.ran < UINT32_MAX)
        offset_note(spans, now - whole.started - ran);
    else
        ran = max_u64(ran, now - spans->offset - whole.started);
    span->timing =
        (struct timing){whole.started, whole.started + (whole.met < whole.ran ? whole.met : ran)};
    span->ended = whole.started + ran;
    return true;
}

static bool is_taken(const struct kernel_spans *spans, uint64_t number)
{
    return spans->taken[number % KERNEL_RECORDS] == number;
}

/* Op queues end their calls in any order, so each pass starts at the oldest that is missing. */
size_t kernel_spans_take(struct kernel_spans *spans, const struct shm *shm, uint32_t member,
                         struct span taken[KERNEL_RECORDS], uint64_t *missed)
{
    uint64_t end = max_u64(shm_kernel_records(shm, member) + 1, spans->first);
    uint64_t lost = end - spans->first - min_u64(end - spans->first, KERNEL_RECORDS);
    *missed += lost;
    for (uint64_t i = 0; i < min_u64(lost, KERNEL_RECORDS); i++)
        *missed -= is_taken(spans, spans->first + i);
    spans->first += lost;
    size_t count = 0;
    for (uint64_t number = spans->first; number < end; number++) {
        if (!is_taken(spans, number) && record_read(spans, shm, member, number, &taken[count])) {
            spans->taken[number % KERNEL_RECORDS] = number;
            count++;
        }
        spans->first += number == spans->first && is_taken(spans, number);
    }
    return count;
}
