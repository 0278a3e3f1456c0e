#include "tests/support/simulated_gpu/emulated_kernels.h"

#include "base/util.h"
#include "kernels/cpu/float_mode.h"
#include <string.h>

static _Thread_local unsigned block_index, thread_index;

#define KERNEL static
#define BLOCK_INDEX block_index
#define THREAD_INDEX thread_index
#define FLAG_PAUSE() usleep(50)
#include "kernels/gpu/kernels.c" // NOLINT(bugprone-suspicious-include)

#define LIST_KERNEL(name, function, format) {#name, name},
static const struct kernel {
    const char *name;
    void (*run)(struct gpu_job job);
} kernels[] = {FOR_EACH_KERNEL(LIST_KERNEL)};

static void grid_run(const struct kernel *kernel, unsigned blocks, unsigned threads,
                     const void *argument)
{
    struct gpu_job job;
    memcpy(&job, argument, sizeof job);

    /* A GPU does not inherit the floating-point mode of the thread that launches. */
    float_mode saved;
    bool changed = float_mode_reset(&saved);
    for (block_index = 0; block_index < blocks; block_index++)
        for (thread_index = 0; thread_index < threads; thread_index++)
            kernel->run(job);
    if (changed)
        float_mode_restore(&saved);
}

bool kernel_emulate(const char *name, unsigned blocks, unsigned threads, const void *argument)
{
    for (size_t i = 0; i < ARRAY_SIZE(kernels); i++) {
        if (strcmp(kernels[i].name, name) == 0) {
            grid_run(&kernels[i], blocks, threads, argument);
            return true;
        }
    }
    return false;
}
