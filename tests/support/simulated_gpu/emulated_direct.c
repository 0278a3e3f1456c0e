/* Blocks wait for each other, and a block's threads meet at barriers, so each is a real thread. */
#include "base/util.h"
#include "kernels/arithmetic/vector.h"
#include "kernels/cpu/float_mode.h"
#include "tests/support/simulated_gpu/emulated_kernels.h"

#include <pthread.h>
#include <string.h>

#define STACK_BYTES (256 * KIB)

struct thread {
    pthread_t handle;
    const struct direct_work *work;
    const struct emulation *emulation;
    unsigned block, index;
    pthread_barrier_t *barrier; /* NULL if it is its block's only one */
    void *shared;
    unsigned pauses; /* since its last barrier */
};

static _Thread_local struct thread *running;

static _Atomic unsigned running_blocks;

/* For tests. */
__attribute__((visibility("default"))) unsigned simulated_running_blocks(void);
unsigned simulated_running_blocks(void)
{
    return running_blocks;
}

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
#define CLOCK_READ() (clock_now() + 86400 * SECOND) /* A GPU's clock is not the host's. */
#define LOOK_OFTEN 4
#define LOOK_SELDOM 256
#define BLOCK_THREADS (running->emulation->threads)
#define MEMORY_TOUCHED(...)                                                                        \
    (running->emulation->touched                                                                   \
         ? running->emulation->touched(running->emulation->context, __VA_ARGS__)                   \
         : (void)0)
#define IMPORT_ADDRESS(address)                                                                    \
    (running->emulation->import_translate                                                          \
         ? running->emulation->import_translate(running->emulation->context, address)              \
         : (char *)(address))
#define HOST_ADDRESS(address)                                                                      \
    (running->emulation->host_translate(running->emulation->context, address))

/* GCC warns of loops that it cannot annotate. */
#undef NOT_UNROLLED
#define NOT_UNROLLED

// NOLINTNEXTLINE(bugprone-suspicious-include): the point is to run that very source
#include "kernels/direct/kernel.c"

__attribute__((visibility("default"))) unsigned simulated_granted_blocks(void);
unsigned simulated_granted_blocks(void)
{
    return RELAXED_LOAD(&granted_blocks);
}

static void *thread_run(void *argument)
{
    running = argument;
    float_mode saved;
    bool changed = float_mode_reset(&saved);
    running_blocks += running->index == 0;
    colld_direct(*running->work);
    running_blocks -= running->index == 0;
    if (changed)
        float_mode_restore(&saved);
    running = NULL;
    return NULL;
}

void direct_emulate(const struct direct_work *work, const struct emulation *emulation)
{
    unsigned blocks = direct_blocks(work), count = blocks * emulation->threads;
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
        pthread_barrier_init(&barriers[block], NULL, emulation->threads);
    for (unsigned i = 0; i < count; i++) {
        unsigned block = i / emulation->threads;
        threads[i] = (struct thread){.work = work,
                                     .emulation = emulation,
                                     .block = block,
                                     .index = i % emulation->threads,
                                     .barrier = emulation->threads > 1 ? &barriers[block] : NULL,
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
