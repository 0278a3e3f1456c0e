/* A peer of one rank, for which every collective is a copy. DEFECT names what it gets wrong. */
#include "base/util.h"
#include "benchmarks/peers/backend.h"
#include <string.h>

static struct backend_call prepared;
static uint64_t calls_made;

static bool has_defect(const char *name)
{
    const char *defect = getenv("DEFECT");
    return defect && strcmp(defect, name) == 0;
}

void backend_start(UNUSED const char *folder, int *rank, int *ranks)
{
    *rank = 0;
    *ranks = 1;
}

void backend_stop(void)
{
}

void backend_prepare(const struct backend_call *call)
{
    prepared = *call;
    calls_made = 0;
}

void backend_run(uint64_t calls)
{
    size_t count = prepared.count - has_defect("short");
    if (!has_defect("idle") || calls_made == 0)
        for (uint64_t i = 0; i < calls; i++)
            memmove(prepared.recv, prepared.send, count * sizeof(float));
    if (has_defect("input"))
        prepared.send[0] = 0.5f;
    calls_made += calls;
}

void backend_barrier(void)
{
}

// NOLINTNEXTLINE(readability-non-const-parameter): other back ends write them
void backend_combine(UNUSED double *values, UNUSED size_t count, UNUSED bool maximum)
{
}
