/* The gpu-direct lane's kernel, on fewer threads than the launch asks for. */
#include "tests/support/simulated_gpu/emulated_kernels.h"
#include "tests/support/simulated_gpu/simulator.h"

#include <string.h>

/* A launch with more blocks gets one thread for each. */
#define MOST_THREADED_BLOCKS 4

static _Atomic unsigned launches, imports_read;

/* For tests. */
__attribute__((visibility("default"))) unsigned simulated_direct_launches(void);
unsigned simulated_direct_launches(void)
{
    return launches;
}

__attribute__((visibility("default"))) unsigned simulated_imports_read(void);
unsigned simulated_imports_read(void)
{
    return imports_read;
}

static void *direct_translate(const void *address, size_t bytes, int device)
{
    void *backing = bytes ? region_translate(address, bytes, device) : NULL;
    if (bytes && !backing)
        simulator_trap("a kernel on device %d cannot reach %zu bytes at %p", device, bytes,
                       address);
    return backing;
}

/* The first launch turns the table's addresses into the simulator's, for good. */
static void table_translate(struct device_table *table, int device)
{
    for (uint32_t rank = 0; rank < table->layout.size; rank++)
        if (!table->inboxes[rank] || region_find(table->inboxes[rank]))
            table->inboxes[rank] =
                direct_translate(table->inboxes[rank], inbox_bytes(&table->layout), device);
    if (!arena_contains(table->log))
        return;
    uint32_t op_queues = 1 + 2 * table->layout.size;
    table->log = direct_translate(table->log, sizeof *table->log, device);
    table->heads = direct_translate(table->heads, op_queues * sizeof *table->heads, device);
    table->replay_fences = direct_translate(table->replay_fences, op_queues * sizeof(u32), device);
}

static uint64_t call_span(const struct device_call *call, const u64 *words,
                          const struct device_table *table, int side)
{
    bool per_rank = call->flags & (side ? CALL_OUTPUT_PER_RANK : CALL_INPUT_PER_RANK);
    uint64_t span =
        call->extents[side] ? 0 : call->bytes[side] * (per_rank ? table->layout.size : 1);
    for (uint32_t rank = 0; call->extents[side] && rank < table->layout.size; rank++) {
        const u64 *extent = &words[call->extents[side] + 2 * rank];
        span = max_u64(span, extent[1] ? extent[0] + extent[1] : 0);
    }
    return (side ? call->receivers : call->senders) >> table->rank & 1 ? span : 0;
}

static void batch_translate(struct device_batch *batch, u64 *words, int device)
{
    if (!(batch->comm = direct_translate(batch->comm, sizeof *batch->comm, device)))
        return;
    table_translate(&batch->comm->table, device);
    for (uint32_t index = 0; index < batch->call_count; index++) {
        struct device_call call;
        memcpy(&call, &words[index * CALL_WORDS], sizeof call);
        call.input =
            direct_translate(call.input, call_span(&call, words, &batch->comm->table, 0), device);
        call.output =
            direct_translate(call.output, call_span(&call, words, &batch->comm->table, 1), device);
        if (call.flags & CALL_FACTOR_IS_ADDRESS)
            call.header[HEADER_EXTRA] = (uintptr_t)direct_translate(
                (void *)(uintptr_t)call.header[HEADER_EXTRA], format_size(call.format), device);
        memcpy(&words[index * CALL_WORDS], &call, sizeof call);
    }
}

/* An empty segment may start at the end of its allocation, and is never read. */
static char *import_translate(void *device, u64 address)
{
    pthread_mutex_lock(&simulator_lock);
    char *backing = region_translate((void *)(uintptr_t)address, 1, *(int *)device);
    pthread_mutex_unlock(&simulator_lock);
    imports_read++;
    return backing;
}

void direct_run(struct work *work, int device)
{
    struct direct_work argument;
    memset(&argument, 0xa5, sizeof argument);
    memcpy(&argument, work->launch.argument, work->launch.argument_bytes);
    if (work->launch.threads != DIRECT_THREADS || work->launch.blocks != argument.batch_count
                                                                             << argument.shift)
        simulator_trap("a kernel has %u blocks of %u threads", work->launch.blocks,
                       work->launch.threads);
    for (uint32_t i = 0; i < argument.batch_count; i++)
        batch_translate(&argument.batches[i], &argument.words[argument.batches[i].first_word],
                        device);
    if (sticky_error)
        return;
    pthread_mutex_unlock(&simulator_lock);
    launches++;
    direct_emulate(&argument, &(struct emulation){work->launch.blocks <= MOST_THREADED_BLOCKS
                                                      ? machine.direct_threads
                                                      : 1,
                                                  NULL, import_translate, &device});
    pthread_mutex_lock(&simulator_lock);
}
