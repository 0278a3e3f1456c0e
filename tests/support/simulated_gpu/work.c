/* Copies, fills and stream flags. Addresses are looked up when the work runs, as a GPU's are. */
#include "base/backoff.h"
#include "tests/support/simulated_gpu/simulator.h"

#include <string.h>

/* A copy also takes registered memory by its host address. */
static char *copy_operand(const void *address, size_t bytes)
{
    const struct region *region = region_find_any(address);
    size_t offset = region ? (uintptr_t)address - (uintptr_t)region->backing : 0;
    if (region && region->kind == REGION_REGISTERED && offset < region->bytes)
        address = region->address + offset;
    return region_translate(address, bytes, ANY_DEVICE);
}

/* -1 for host memory. */
static int operand_device(const void *address)
{
    const struct region *region = region_find(address);
    return region && region->access != UINT32_MAX ? region->device : -1;
}

static void copy_log(const struct work *work)
{
    int from = operand_device(work->from), to = operand_device(work->to);
    if (from >= 0 && to >= 0 && from != to)
        simulator_log("copies between GPUs %s peer access",
                      machine.enabled_peers[from] >> to & 1 ? "with" : "without");
}

static void copy_run(const struct work *work)
{
    char *to = work->to_pageable ? work->to : copy_operand(work->to, work->bytes);
    const char *from = work->from;
    if (work->kind == WORK_COPY && !work->from_pageable)
        from = copy_operand(from, work->bytes);
    if (!to || (work->kind == WORK_COPY && !from)) {
        simulator_trap("a copy or fill of %zu bytes at %p outlived its memory", work->bytes,
                       to ? work->from : work->to);
        return;
    }
    copy_log(work);
    pthread_mutex_unlock(&simulator_lock);
    if (work->kind == WORK_COPY)
        memmove(to, from, work->bytes);
    else
        memset(to, (int)work->value, work->bytes);
    pthread_mutex_lock(&simulator_lock);
}

static void *flag_find(const struct work *work, int device)
{
    void *flag = region_translate(work->to, work->bytes, device);
    if (flag && region_find(work->to)->kind != REGION_MANAGED)
        return flag;
    simulator_trap("the stream flag at %p is not in device or mapped host memory", work->to);
    return NULL;
}

static void write_run(const struct work *work, int device)
{
    uint32_t *flag = flag_find(work, device);
    if (flag)
        __atomic_store_n(flag, (uint32_t)work->value, __ATOMIC_SEQ_CST);
}

static void wait_run(const struct work *work, int device)
{
    struct backoff backoff = {0};
    const uint64_t *flag = NULL;
    while (!sticky_error && (flag = flag_find(work, device)) &&
           (int64_t)(__atomic_load_n(flag, __ATOMIC_SEQ_CST) - work->value) < 0) {
        pthread_mutex_unlock(&simulator_lock);
        if (!backoff_pause(&backoff))
            usleep(100);
        pthread_mutex_lock(&simulator_lock);
    }
}

void work_run(struct work *work, int device)
{
    if (work->kind == WORK_CALL) {
        pthread_mutex_unlock(&simulator_lock);
        work->function(work->to);
        pthread_mutex_lock(&simulator_lock);
    } else if (work->kind == WORK_AFTER) {
        mark_wait(work->after);
    } else if (sticky_error) {
        return;
    } else if (work->kind == WORK_WRITE) {
        write_run(work, device);
    } else if (work->kind == WORK_WAIT) {
        wait_run(work, device);
    } else if (work->kind == WORK_KERNEL) {
        kernel_run(work, device);
    } else {
        copy_run(work);
    }
}

static int submit(api_stream handle, const struct work *work, bool wait)
{
    struct stream *stream = NULL;
    int error = stream_resolve(handle, &stream);
    if (!error)
        error = stream_submit(stream, work);
    return error || !wait || stream->capture ? error : mark_wait(stream_mark(stream));
}

static bool is_pageable(const void *address)
{
    return address && !arena_contains(address) && !region_find_any(address);
}

/* With pageable memory on either side, the caller waits for the stream. */
static int copy_submit(api_stream stream, void *to, const void *from, size_t bytes, bool wait)
{
    struct work work = {.kind = WORK_COPY, .to = to, .from = from, .bytes = bytes};
    work.to_pageable = is_pageable(to);
    work.from_pageable = is_pageable(from);
    work.leaves_gpu = operand_device(to) < 0 || operand_device(from) < 0;
    if (!bytes)
        return 0;
    if ((!work.to_pageable && !copy_operand(to, bytes)) ||
        (!work.from_pageable && !copy_operand(from, bytes)))
        return API_INVALID_VALUE;
    return submit(stream, &work, wait || work.to_pageable || work.from_pageable);
}

/* PyTorch's allocator says that only a peer copy takes virtual memory without peer access. */
static bool virtual_is_out_of_reach(const void *address, const void *other)
{
    const struct region *region = region_find(address);
    return region && region->kind == REGION_MAPPED && operand_device(other) >= 0 &&
           !(region->access >> operand_device(other) & 1);
}

int cuMemcpyPeerAsync(api_address to, api_context to_context, api_address from,
                      api_context from_context, size_t bytes, api_stream stream)
{
    ENTER(NEEDS_CONTEXT);
    return to_context && from_context ? copy_submit(stream, to, from, bytes, false)
                                      : CUDA_INVALID_CONTEXT;
}

int cuMemcpyAsync(api_address to, api_address from, size_t bytes, api_stream stream)
{
    ENTER(NEEDS_CONTEXT);
    if (virtual_is_out_of_reach(to, from) || virtual_is_out_of_reach(from, to))
        return API_INVALID_VALUE;
    return copy_submit(stream, to, from, bytes, false);
}

int cuMemcpy2DAsync_v2(const api_rows *rows, api_stream stream)
{
    ENTER(NEEDS_CONTEXT);
    const struct cuda_rows_end *from = &rows->from, *to = &rows->to;
    if (from->type != CUDA_MEMORY_ANY || to->type != CUDA_MEMORY_ANY || from->pitch < rows->width ||
        to->pitch < rows->width)
        return API_INVALID_VALUE;
    int error = 0;
    for (size_t row = 0; !error && row < rows->height; row++)
        error = copy_submit(stream, (char *)to->address + row * to->pitch,
                            (const char *)from->address + row * from->pitch, rows->width, false);
    return error;
}

int cuMemcpy(api_address to, api_address from, size_t bytes)
{
    ENTER(NEEDS_CONTEXT | NEEDS_NO_CAPTURE);
    return copy_submit(NULL, to, from, bytes, true);
}

int cuMemcpyHtoD_v2(api_address to, const void *from, size_t bytes)
{
    return cuMemcpy(to, (void *)from, bytes);
}

int cuMemcpyDtoH_v2(void *to, api_address from, size_t bytes)
{
    return cuMemcpy(to, from, bytes);
}

int cuMemsetD8Async(api_address address, unsigned char value, size_t bytes, api_stream stream)
{
    ENTER(NEEDS_CONTEXT);
    struct work work = {.kind = WORK_FILL, .to = address, .value = value, .bytes = bytes};
    if (!bytes)
        return 0;
    return region_translate(address, bytes, ANY_DEVICE) ? submit(stream, &work, false)
                                                        : API_INVALID_VALUE;
}

/* Despite its name, the real one does not wait for device memory to be filled either. */
int cuMemsetD8_v2(api_address address, unsigned char value, size_t bytes)
{
    return cuMemsetD8Async(address, value, bytes, NULL);
}

static int flag_submit(api_stream stream, const struct work *work, unsigned flags)
{
    ENTER(NEEDS_CONTEXT);
    return flags || (uintptr_t)work->to % work->bytes ? API_INVALID_VALUE
                                                      : submit(stream, work, false);
}

int cuStreamWriteValue32_v2(api_stream stream, api_address address, uint32_t value, unsigned flags)
{
    struct work work = {.kind = WORK_WRITE, .to = address, .value = value, .bytes = sizeof value};
    return flag_submit(stream, &work, flags);
}

int cuStreamWaitValue64_v2(api_stream stream, api_address address, uint64_t value, unsigned flags)
{
    struct work work = {.kind = WORK_WAIT, .to = address, .value = value, .bytes = sizeof value};
    return flag_submit(stream, &work, flags);
}

int cuLaunchHostFunc(api_stream stream, void (*function)(void *), void *argument)
{
    ENTER(NEEDS_CONTEXT);
    struct work work = {.kind = WORK_CALL, .function = function, .to = argument};
    return submit(stream, &work, false);
}
