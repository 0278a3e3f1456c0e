#include "cli/bench/background_load.h"

#include "base/program.h"

#define FILL_BYTES (256 * MIB)
#define FILLS_IN_A_BATCH 8

/* One stream has a batch queued while this thread waits for the other, so there is no gap. */
static void *bustle_run(void *argument)
{
    struct bustle *bustle = argument;
    const struct rank *rank = bustle->buffer.rank;
    struct gpu_scope scope;
    if ((bustle->error = rank->gpu->enter(rank->device, &scope)))
        return NULL;
    for (unsigned turn = 0; !bustle->stopping && !bustle->error; turn++) {
        void *stream = bustle->streams[turn % 2];
        bustle->error = rank->gpu->stream_synchronize(stream);
        for (int i = 0; i < FILLS_IN_A_BATCH && !bustle->error; i++)
            bustle->error = rank->gpu->memory_fill(bustle->buffer.data, 1, FILL_BYTES, stream);
    }
    rank->gpu->leave(&scope);
    return NULL;
}

bool bustle_start(struct bustle *bustle, const struct rank *rank)
{
    if (!buffer_alloc(&bustle->buffer, rank, MEMORY_GPU, FILL_BYTES))
        return false;
    for (size_t i = 0; i < ARRAY_SIZE(bustle->streams); i++)
        if (!rank_check_gpu(rank, rank->gpu->stream_create(&bustle->streams[i]), "create a stream"))
            return false;
    bustle->running = !pthread_create(&bustle->thread, NULL, bustle_run, bustle);
    return bustle->running || program_fail("rank %d: cannot start a thread", rank->index);
}

bool bustle_stop(struct bustle *bustle)
{
    const struct rank *rank = bustle->buffer.rank;
    if (!rank)
        return true;
    bustle->stopping = true;
    if (bustle->running)
        pthread_join(bustle->thread, NULL);
    for (size_t i = 0; i < ARRAY_SIZE(bustle->streams); i++)
        rank->gpu->stream_destroy(bustle->streams[i]);
    buffer_release(&bustle->buffer);
    return rank_check_gpu(rank, bustle->error, "keep the GPU busy");
}
