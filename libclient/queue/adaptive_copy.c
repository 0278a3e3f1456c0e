#include "libclient/queue/adaptive_copy.h"

#include "kernels/cpu/cpu.h"

/* Below this, the fence that ends streaming costs more than it can save. */
#define LEAST_BYTES (16 * KIB)
/* One copy in so many tries the kind that seems slower. */
#define TRIAL_PERIOD 128
/* The reader of streamed lines pays too, since it finds them in no cache. */
#define STREAMING_HANDICAP 3

bool adaptive_copy_streams(const struct adaptive_copy *copier)
{
    bool streaming_wins =
        copier->costs[true] && copier->costs[true] * STREAMING_HANDICAP < copier->costs[false];
    return streaming_wins != (copier->copies % TRIAL_PERIOD == TRIAL_PERIOD - 1);
}

void adaptive_copy_learn(struct adaptive_copy *copier, uint64_t bytes, uint64_t nanoseconds)
{
    uint64_t *cost = &copier->costs[adaptive_copy_streams(copier)];
    uint64_t seen = nanoseconds * 1000 / bytes + 1;
    /* Interrupts only ever add time, so a fast copy is believed at once and a slow one slowly. */
    *cost = *cost ? min_u64(seen, *cost + *cost / 4 + 1) : seen;
    copier->copies++;
}

void adaptive_copy_run(struct adaptive_copy *copier, void *to, const void *from, size_t bytes)
{
    if (bytes < LEAST_BYTES) {
        copy_on_cpu(&to, 1, from, bytes, false);
        return;
    }
    uint64_t start = clock_now();
    copy_on_cpu(&to, 1, from, bytes, adaptive_copy_streams(copier));
    adaptive_copy_learn(copier, bytes, clock_now() - start);
}
