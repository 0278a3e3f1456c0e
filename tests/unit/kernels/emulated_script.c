/* A script's threads meet at barriers, so each is a real thread. Its blocks run one after another.
 */
#include "tests/unit/kernels/emulated.h"

#include "base/util.h"
#include "kernels/cpu/float_mode.h"
#include <pthread.h>
#include <string.h>

struct grid {
    void (*kernel)(struct gpu_script script);
    const struct gpu_script *script;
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
        grid->kernel(*grid->script);
        BLOCK_BARRIER();
    }
    if (changed)
        float_mode_restore(&saved);
    own_grid = NULL;
    return NULL;
}

void script_emulate(enum format format, unsigned blocks, const struct gpu_script *script)
{
#define LIST_KERNEL(name, format) [format] = (name),
    static void (*const kernels[])(struct gpu_script) = {FOR_EACH_SCRIPT_KERNEL(LIST_KERNEL)};
    struct block_state shared;
    struct grid grid = {kernels[format], script, .blocks = blocks, .shared = &shared};
    pthread_t threads[SCRIPT_THREADS];
    pthread_barrier_init(&grid.barrier, NULL, script->threads);
    for (unsigned i = 1; i < script->threads; i++)
        if (pthread_create(&threads[i], NULL, thread_run, &grid))
            abort();
    thread_run(&grid);
    for (unsigned i = 1; i < script->threads; i++)
        pthread_join(threads[i], NULL);
    pthread_barrier_destroy(&grid.barrier);
}
