/* A device plan's threads meet at barriers, so each is a real thread. Its blocks run one after
 * another.
 */
#include "tests/support/simulated_gpu/emulated_kernels.h"

#include "base/util.h"
#include "kernels/cpu/float_mode.h"
#include <pthread.h>
#include <string.h>

struct grid {
    void (*kernel)(struct device_plan device_plan);
    const struct device_plan *device_plan;
    unsigned blocks;
    _Atomic unsigned started;
    pthread_barrier_t barrier;
    void *shared;
};

static _Thread_local struct grid *own_grid;
static _Thread_local unsigned block_index, thread_index;

#define KERNEL static
#define BLOCK_INDEX block_index
#define THREAD_INDEX thread_index
#define BLOCK_SHARED(type) ((type *)own_grid->shared)
#define BLOCK_BARRIER() pthread_barrier_wait(&own_grid->barrier)
#define FLAG_PAUSE() usleep(50)
#include "kernels/gpu/plan_kernels.c" // NOLINT(bugprone-suspicious-include)

static void *thread_run(void *argument)
{
    struct grid *grid = own_grid = argument;
    float_mode saved;
    bool changed = float_mode_reset(&saved);
    thread_index = grid->started++;
    for (block_index = 0; block_index < grid->blocks; block_index++) {
        if (thread_index == 0)
            memset(grid->shared, 0xa5, sizeof(struct block_state));
        BLOCK_BARRIER();
        grid->kernel(*grid->device_plan);
        BLOCK_BARRIER();
    }
    if (changed)
        float_mode_restore(&saved);
    own_grid = NULL;
    return NULL;
}

void device_plan_emulate(enum format format, unsigned blocks, const struct device_plan *device_plan)
{
#define LIST_KERNEL(name, format) [format] = (name),
    static void (*const kernels[])(struct device_plan) = {FOR_EACH_DEVICE_PLAN_KERNEL(LIST_KERNEL)};
    struct block_state shared;
    struct grid grid = {kernels[format], device_plan, .blocks = blocks, .shared = &shared};
    pthread_t threads[DEVICE_PLAN_THREADS];
    pthread_barrier_init(&grid.barrier, NULL, device_plan->threads);
    for (unsigned i = 1; i < device_plan->threads; i++)
        if (pthread_create(&threads[i], NULL, thread_run, &grid))
            abort();
    thread_run(&grid);
    for (unsigned i = 1; i < device_plan->threads; i++)
        pthread_join(threads[i], NULL);
    pthread_barrier_destroy(&grid.barrier);
}
