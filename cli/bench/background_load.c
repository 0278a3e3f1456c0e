#include "cli/bench/background_load.h"

#include "base/program.h"

#define FILL_BYTES (256 * MIB)
#define FILLS_IN_A_BATCH 8

/* One stream has a batch queued while this thread waits for the other, so there is no gap. */
static void *background_load_run(void *argument)
{
    struct background_load *background_load = argument;
    const struct rank *rank = background_load->buffer.rank;
    struct gpu_scope scope;
    if ((background_load->error = rank->gpu->enter(rank->device, &scope)))
        return NULL;
    for (unsigned turn = 0; !background_load->stopping && !background_load->error; turn++) {
        void *stream = background_load->streams[turn % 2];
        background_load->error = rank->gpu->stream_synchronize(stream);
        for (int i = 0; i < FILLS_IN_A_BATCH && !background_load->error; i++)
            background_load->error =
                rank->gpu->memory_fill(background_load->buffer.data, 1, FILL_BYTES, stream);
    }
    rank->gpu->leave(&scope);
    return NULL;
}

bool background_load_start(struct background_load *background_load, const struct rank *rank)
{
    if (!buffer_alloc(&background_load->buffer, rank, MEMORY_GPU, FILL_BYTES))
        return false;
    for (size_t i = 0; i < ARRAY_SIZE(background_load->streams); i++)
        if (!rank_check_gpu(rank, rank->gpu->stream_create(&background_load->streams[i]),
                            "create a stream"))
            return false;
    background_load->running =
        !pthread_create(&background_load->thread, NULL, background_load_run, background_load);
    return background_load->running || program_fail("rank %d: cannot start a thread", rank->index);
}

bool background_load_stop(struct background_load *background_load)
{
    const struct rank *rank = background_load->buffer.rank;
    if (!rank)
        return true;
    background_load->stopping = true;
    if (background_load->running)
        pthread_join(background_load->thread, NULL);
    for (size_t i = 0; i < ARRAY_SIZE(background_load->streams); i++)
        rank->gpu->stream_destroy(background_load->streams[i]);
    buffer_release(&background_load->buffer);
    return rank_check_gpu(rank, background_load->error, "keep the GPU busy");
}
