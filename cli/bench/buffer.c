#include "cli/bench/buffer.h"

#include "base/program.h"
#include "proto/limits.h"

#define PAGE 4096

bool bench_buffer_alloc(struct bench_buffer *buffer, const struct rank *rank, enum memory_kind kind,
                        size_t bytes)
{
    *buffer = (struct bench_buffer){.rank = rank, .kind = kind};
    bytes = round_up(max_u64(bytes, 1), PAGE);
    if (kind == MEMORY_GPU) /* as a framework's allocator would */
        bytes = gpu_allocation_size(bytes);
    if (kind != MEMORY_SHARED && !(buffer->view = aligned_alloc(PAGE, bytes)))
        return program_fail("rank %d: cannot allocate %zu bytes", rank->index, bytes);
    void *data = kind == MEMORY_MALLOC ? buffer->view : NULL;
    bool allocated = true;
    if (kind == MEMORY_GPU)
        allocated = rank_check_gpu(rank, rank->gpu->memory_alloc(bytes, &data), "allocate memory");
    else if (kind != MEMORY_MALLOC)
        allocated = rank_check(rank, coll_mem_alloc(rank->client, bytes, rank->device, &data));
    buffer->data = data;
    if (kind == MEMORY_SHARED)
        buffer->view = data;
    return allocated;
}

void bench_buffer_release(struct bench_buffer *buffer)
{
    if (buffer->data && buffer->kind == MEMORY_GPU)
        buffer->rank->gpu->memory_free(buffer->data);
    else if (buffer->data && buffer->kind != MEMORY_MALLOC)
        coll_mem_free(buffer->rank->client, buffer->data);
    if (buffer->kind != MEMORY_SHARED)
        free(buffer->view);
    *buffer = (struct bench_buffer){0};
}

static bool bench_buffer_copy(const struct bench_buffer *buffer, void *to, const void *from,
                              size_t bytes)
{
    const struct rank *rank = buffer->rank;
    if (to == from || !bytes)
        return true;
    return rank_check_gpu(rank, rank->gpu->stream_copy(rank->stream, to, from, bytes), "copy") &&
           rank_synchronize(rank);
}

bool bench_buffer_publish(const struct bench_buffer *buffer, size_t bytes)
{
    return bench_buffer_copy(buffer, buffer->data, buffer->view, bytes);
}

bool bench_buffer_fetch(const struct bench_buffer *buffer, size_t bytes)
{
    return bench_buffer_copy(buffer, buffer->view, buffer->data, bytes);
}
