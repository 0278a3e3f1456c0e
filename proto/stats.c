#include "proto/stats.h"

_Static_assert(sizeof(struct ledger) == 133120, "a new layout needs a new CLIENT_PROTOCOL");

const uint64_t latency_bounds[LATENCY_BUCKETS] = {
    10 * MICROSECOND, 30 * MICROSECOND, 100 * MICROSECOND, 300 * MICROSECOND, 1 * MILLISECOND,
    3 * MILLISECOND,  10 * MILLISECOND, 30 * MILLISECOND,  100 * MILLISECOND, 300 * MILLISECOND,
    1 * SECOND,       10 * SECOND,      UINT64_MAX};

/* With one writer, no locked instruction is needed. */
static void counter_add(_Atomic uint64_t *counter, uint64_t amount)
{
    uint64_t sum = atomic_load_explicit(counter, memory_order_relaxed) + amount;
    atomic_store_explicit(counter, sum, memory_order_release);
}

void ledger_enter(const struct board *board, uint32_t member, const struct record *record,
                  uint64_t bytes, struct timing timing)
{
    struct ledger *ledger =
        board_ledger(board, member, record->lane == LANE_DIRECT ? KEPT_BY_RANK : KEPT_BY_DAEMON);
    struct tally *tally = &ledger->tallies[record->signature.collective];
    counter_add(&tally->bytes, bytes);
    if (!timing.started) {
        counter_add(&tally->calls[0], 1);
        return;
    }
    uint64_t now = clock_now(), bucket = 0;
    timing.met = max_u64(timing.met, timing.started);
    while (now - timing.started > latency_bounds[bucket])
        bucket++;
    counter_add(&tally->calls[bucket], 1);
    counter_add(&tally->nanoseconds, now - timing.started);
    counter_add(&tally->nanoseconds_waited, timing.met - timing.started);
    if (!board_is_traced(board))
        return;
    uint64_t index = atomic_load_explicit(&ledger->span_count, memory_order_relaxed);
    ledger->spans[index % LEDGER_SPANS] = (struct span){*record, timing, now};
    counter_add(&ledger->span_count, 1);
}
