#include "tests/support/simulated_gpu/emulated_kernels.h"

#include "base/util.h"
#include "kernels/cpu/float_mode.h"
#include <string.h>

static _Thread_local unsigned grid_index;
static _Thread_local const struct emulation *current;

#define KERNEL static
#define BLOCK_INDEX (grid_index / EXPERTS_BLOCK_THREADS)
#define THREAD_INDEX (grid_index % EXPERTS_BLOCK_THREADS)
#define FLAG_PAUSE() usleep(500)
#define PEER_ADDRESS(address) current->import_translate(current->context, address)
#include "kernels/experts/gpu.c" // NOLINT(bugprone-suspicious-include)

void experts_emulate(const char *name, const struct experts_job *job,
                     const struct emulation *emulation)
{
    float_mode saved;
    bool changed = float_mode_reset(&saved);
    current = emulation;
#define RUN_IF(kernel, function)                                                                   \
    if (strcmp(name, #kernel) == 0)                                                                \
        for (grid_index = 0; grid_index < job->threads; grid_index++)                              \
            kernel(*job);
    FOR_EACH_EXPERTS_KERNEL(RUN_IF)
    if (changed)
        float_mode_restore(&saved);
}
