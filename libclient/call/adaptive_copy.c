#include "libclient/call/adaptive_copy.h"

#include "kernels/reduce.h"

/* Below this, the fence that ends streaming costs more than it can save. */
#define LEAST_BYTES (16 * KIB)
/* One fill in so many tries the way that seems slower. */
#define TRIAL_PERIOD 128
/* The reader of streamed lines pays too, since it finds them in no cache. */
#define STREAMING_HANDICAP 3

bool filler_streams(const struct filler *filler)
{
    bool streaming_wins =
        filler->costs[true] && filler->costs[true] * STREAMING_HANDICAP < filler->costs[false];
    return streaming_wins != (filler->fills % TRIAL_PERIOD == TRIAL_PERIOD - 1);
}

void filler_learn(struct filler *filler, uint64_t bytes, uint64_t nanoseconds)
{
    uint64_t *cost = &filler->costs[filler_streams(filler)];
    uint64_t seen = nanoseconds * 1000 / bytes + 1;
    /* Interrupts only ever add time, so a fast fill is believed at once and a slow one slowly. */
    *cost = *cost ? min_u64(seen, *cost + *cost / 4 + 1) : seen;
    filler->fills++;
}

void filler_copy(struct filler *filler, void *to, const void *from, size_t bytes)
{
    if (bytes < LEAST_BYTES) {
        copy_on_cpu(&to, 1, from, bytes, false);
        return;
    }
    uint64_t start = clock_now();
    copy_on_cpu(&to, 1, from, bytes, filler_streams(filler));
    filler_learn(filler, bytes, clock_now() - start);
}
