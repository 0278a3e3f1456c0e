#include "cli/bench/background_load.h"

#include "base/program.h"

#define FILL_BYTES (256 * MIB)
#define FILLS_IN_A_BATCH 8

/* One stream has a batch queued while this thread waits for the other, so there is no gap. */
static void *background_load_run(void *argument)
{
    struct background_load *load = argument;
    const struct rank *rank = load->buffer.rank;
    struct gpu_scope scope;
    if ((load->error = rank->gpu->enter(rank->device, &scope)))
        return NULL;
    for (unsigned batch = 0; !load->stopping && !load->error; batch++) {
        void *stream = load->streams[batch % 2];
        load->error = rank->gpu->stream_synchronize(stream);
        for (int i = 0; i < FILLS_IN_A_BATCH && !load->error; i++)
            load->error = rank->gpu->memory_fill(load->buffer.data, 1, FILL_BYTES, stream);
    }
    rank->gpu->leave(&scope);
    return NULL;
}

bool background_load_start(struct background_load *load, const struct rank *rank)
{
    if (!bench_buffer_alloc(&load->buffer, rank, MEMORY_GPU, FILL_BYTES))
        return false;
    for (size_t i = 0; i < ARRAY_SIZE(load->streams); i++)
        if (!rank_check_gpu(rank, rank->gpu->stream_create(&load->streams[i]), "create a stream"))
            return false;
    load->running = !pthread_create(&load->thread, NULL, background_load_run, load);
    return load->running || program_fail("rank %d: cannot start a thread", rank->index);
}

bool background_load_stop(struct background_load *load)
{
    const struct rank *rank = load->buffer.rank;
    if (!rank)
        return true;
    load->stopping = true;
    if (load->running)
        pthread_join(load->thread, NULL);
    for (size_t i = 0; i < ARRAY_SIZE(load->streams); i++)
        rank->gpu->stream_destroy(load->streams[i]);
    bench_buffer_release(&load->buffer);
    return rank_check_gpu(rank, load->error, "keep the GPU busy");
}
