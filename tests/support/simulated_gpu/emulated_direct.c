/* Blocks wait for each other, and a block's threads meet at barriers, so each is a real thread. */
#include "base/util.h"
#include "kernels/arithmetic/vector.h"
#include "kernels/cpu/float_mode.h"
#include "tests/support/simulated_gpu/emulated_kernels.h"

#include <pthread.h>
#include <string.h>

#define STACK_BYTES (256 * KIB)

struct grid {
    const struct colld_direct_large_work *work;
    void (*written)(void *context, const char *address, unsigned bytes);
    void *context;
};

struct thread {
    pthread_t handle;
    const struct grid *grid;
    unsigned block, index;
    pthread_barrier_t *barrier; /* NULL if it is its block's only one */
    void *shared;
    unsigned pauses; /* since its last barrier */
};

static _Thread_local struct thread *running;

static void thread_meet(void)
{
    running->pauses = 0;
    if (running->barrier)
        pthread_barrier_wait(running->barrier);
}

/* Hundreds of threads may be waiting, on a few cores. */
static void thread_pause(void)
{
    usleep((useconds_t)min_u64(20 + 10 * (uint64_t)running->pauses++, 500));
}

#define KERNEL static UNUSED
#define BLOCK_INDEX (running->block)
#define THREAD_INDEX (running->index)
#define BLOCK_SHARED(type) ((type *)running->shared)
#define BLOCK_BARRIER() thread_meet()
#define BLOCK_PAUSE() thread_pause()
#define CLOCK_READ() clock_now()
#define LOOK_OFTEN 4
#define LOOK_SELDOM 256
#define INBOX_WRITTEN(address, bytes)                                                              \
    (running->grid->written ? running->grid->written(running->grid->context, address, bytes)       \
                            : (void)0)

/* GCC warns of loops that it cannot annotate. */
#undef NOT_UNROLLED
#define NOT_UNROLLED

// NOLINTNEXTLINE(bugprone-suspicious-include): the point is to run that very source
#include "kernels/direct/kernel.c"

static void *thread_run(void *argument)
{
    running = argument;
    float_mode saved;
    bool changed = float_mode_reset(&saved);
    colld_direct_large(*running->grid->work);
    if (changed)
        float_mode_restore(&saved);
    running = NULL;
    return NULL;
}

void direct_emulate(const struct colld_direct_large_work *work, unsigned blocks,
                    void (*written)(void *context, const char *address, unsigned bytes),
                    void *context)
{
    struct grid grid = {work, written, context};
    unsigned count = blocks * work->threads;
    struct thread *threads = calloc(count, sizeof *threads);
    struct block_state *shared = malloc(blocks * sizeof *shared);
    pthread_barrier_t *barriers = calloc(blocks, sizeof *barriers);
    pthread_attr_t attributes;
    if (!threads || !shared || !barriers)
        abort();
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    memset(shared, 0xa5, blocks * sizeof *shared);
    for (unsigned block = 0; block < blocks; block++)
        pthread_barrier_init(&barriers[block], NULL, work->threads);
    for (unsigned i = 0; i < count; i++) {
        unsigned block = i / work->threads;
        threads[i] = (struct thread){.grid = &grid,
                                     .block = block,
                                     .index = i % work->threads,
                                     .barrier = work->threads > 1 ? &barriers[block] : NULL,
                                     .shared = &shared[block]};
        if (i && pthread_create(&threads[i].handle, &attributes, thread_run, &threads[i]))
            abort();
    }
    thread_run(threads);
    for (unsigned i = 1; i < count; i++)
        pthread_join(threads[i].handle, NULL);
    for (unsigned block = 0; block < blocks; block++)
        pthread_barrier_destroy(&barriers[block]);
    pthread_attr_destroy(&attributes);
    free(barriers);
    free(shared);
    free(threads);
}
