/* The gpu-direct lane's kernel, on fewer threads than the launch asks for, and those of dispatch
 * and combine. */
#include "tests/support/simulated_gpu/emulated_kernels.h"
#include "tests/support/simulated_gpu/simulator.h"

#include <string.h>

/* A launch with more blocks gets one thread for each. */
#define MOST_THREADED_BLOCKS 4

static _Atomic unsigned launches, imports_read, scripted_batches;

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

__attribute__((visibility("default"))) unsigned simulated_scripted_batches(void);
unsigned simulated_scripted_batches(void)
{
    return scripted_batches;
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
    uint32_t op_queues = 1 + 2 * table->layout.ranks;
    table->log = direct_translate(table->log, sizeof *table->log, device);
    table->heads = direct_translate(table->heads, op_queues * sizeof *table->heads, device);
    table->replay_fences = direct_translate(table->replay_fences, op_queues * sizeof(u32), device);
}

static uint64_t call_span(const struct device_call *call, const u64 *words, const u64 *list,
                          const struct device_table *table, int op_queue, int side)
{
    bool per_rank = call->flags & (side ? CALL_OUTPUT_PER_RANK : CALL_INPUT_PER_RANK);
    uint64_t span =
        call->extents[side] ? 0 : call->bytes[side] * (per_rank ? table->layout.ranks : 1);
    for (uint32_t rank = 0; call->extents[side] && rank < table->layout.ranks; rank++) {
        const u64 *extent = call_extents(call, (u32)side, words, list) + 2 * (u64)rank;
        span = max_u64(span, extent[1] ? extent[0] + extent[1] : 0);
    }
    if (op_queue)
        return op_queue % 2 != side ? span : 0;
    return (side ? call->receivers : call->senders) >> table->rank & 1 ? span : 0;
}

/* Calls share words, so it reads `given` and writes its copy `list`. */
static void call_translate(const struct device_batch *batch, uint32_t batches, uint32_t index,
                           const u64 *given, u64 *list, int device)
{
    const u64 *words = given + (batch->first_word - CALL_WORDS);
    struct call_entry entry = entry_unpack(words[batch_entries(batch) + index / 2], index);
    size_t places[CALL_WORDS];
    struct device_call call;
    for (uint32_t word = 0; word < CALL_WORDS; word++) {
        places[word] = list_word(batch, batches, entry_word(entry, word));
        memcpy((u64 *)&call + word, &given[places[word]], sizeof *given);
    }
    for (int side = 0; side < 2; side++) {
        uint64_t span = call_span(&call, words, given, &batch->comm->table, batch->op_queue, side);
        if (span)
            list[places[offsetof(struct device_call, input) / sizeof *list + side]] =
                (uintptr_t)direct_translate(side ? call.output : call.input, span, device);
    }
    if (call.flags & CALL_FACTOR_IS_ADDRESS)
        list[places[HEADER_EXTRA]] = (uintptr_t)direct_translate(
            (void *)(uintptr_t)call.header[HEADER_EXTRA], format_size(call.format), device);
}

static void batch_translate(struct device_batch *batch, uint32_t batches, const u64 *given,
                            u64 *list, int device)
{
    while ((batch->comm = direct_translate(batch->comm, sizeof *batch->comm, device))) {
        table_translate(&batch->comm->table, device);
        scripted_batches += (batch->flags & BATCH_IS_SCRIPTED) != 0;
        for (uint32_t index = 0; index < batch->call_count; index++)
            call_translate(batch, batches, index, given, list, device);
        if (!(batch->flags & BATCH_CONTINUES))
            return;
        batch = (struct device_batch *)(list + batch->first_word + batch->word_count);
    }
}

/* Returns the translated copy of the list, which is to be freed. */
static u64 *work_translate(struct direct_work *work, int device)
{
    size_t bytes = work->word_count * sizeof *work->words;
    if (work->list && !(work->list = direct_translate(work->list, bytes, device)))
        return NULL;
    if (!work->batch_count)
        return NULL;
    const u64 *given = work->list ? work->list : work->words;
    u64 *list = memcpy(simulator_alloc(bytes), given, bytes);
    for (uint32_t i = 0; i < work->batch_count; i++)
        batch_translate((struct device_batch *)list + i, work->batch_count, given, list, device);
    if (work->list)
        work->list = list;
    else
        memcpy(work->words, list, bytes);
    return list;
}

static char *host_translate(void *device, uint64_t address)
{
    pthread_mutex_lock(&simulator_lock);
    char *backing = region_translate((void *)(uintptr_t)address, 1, *(int *)device);
    pthread_mutex_unlock(&simulator_lock);
    return backing;
}

/* An empty segment may start at the end of its allocation, and is never read. */
static char *import_translate(void *device, u64 address)
{
    imports_read++;
    return host_translate(device, address);
}

void direct_run(struct work *work, int device)
{
    struct direct_work argument;
    memset(&argument, 0xa5, sizeof argument);
    memcpy(&argument, work->launch.argument, work->launch.argument_bytes);
    if (work->launch.threads != DIRECT_THREADS || work->launch.blocks != direct_blocks(&argument))
        simulator_trap("a kernel has %u blocks of %u threads", work->launch.blocks,
                       work->launch.threads);
    CLEANUP(free_pointer) UNUSED u64 *list = work_translate(&argument, device);
    if (sticky_error)
        return;
    pthread_mutex_unlock(&simulator_lock);
    launches += argument.batch_count > 0;
    direct_emulate(&argument, &(struct emulation){work->launch.blocks <= MOST_THREADED_BLOCKS
                                                      ? machine.direct_threads
                                                      : 1,
                                                  NULL, import_translate, &device, host_translate});
    pthread_mutex_lock(&simulator_lock);
}

void experts_run(const char *name, struct work *work, int device)
{
    struct experts_job job;
    memcpy(&job, work->launch.argument, sizeof job);
    if (work->launch.blocks * work->launch.threads != job.threads)
        simulator_trap("%s has %u blocks of %u threads", name, work->launch.blocks,
                       work->launch.threads);
    for (size_t i = 0; i < EXPERTS_BUFFERS; i++)
        if (job.at[i])
            job.at[i] = direct_translate(
                job.at[i], max_u64(i < CALLER_BUFFERS ? job.result_bytes[i] : 0, 1), device);
    if (sticky_error)
        return;
    pthread_mutex_unlock(&simulator_lock);
    experts_emulate(name, &job,
                    &(struct emulation){.import_translate = import_translate, .context = &device});
    pthread_mutex_lock(&simulator_lock);
}
