#include "libclient/queue/adaptive_copy.h"

#include "kernels/cpu/cpu.h"

/* Below this, the fence that ends streaming costs more than it can save. */
#define LEAST_BYTES (16 * KIB)

/* The reader of streamed lines pays too, since it finds them in no cache. */
static const struct choice_rules rules = {
    .period = 128, .trial = 1, .first_period = 128, .handicap = 300};

void adaptive_copy_run(struct choice *streaming, void *to, const void *from, size_t bytes)
{
    if (bytes < LEAST_BYTES) {
        copy_on_cpu(&to, 1, from, bytes, COPY_TO_SHARED);
        return;
    }
    bool streams = choice_make(streaming, rules);
    uint64_t start = clock_now();
    copy_on_cpu(&to, 1, from, bytes, streams ? COPY_STREAMING : COPY_TO_SHARED);
    choice_learn(streaming, streams, bytes, clock_now() - start);
}
