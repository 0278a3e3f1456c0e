/*
 * The gpu-direct lane's kernel. Each block finds its batch in the parameter, runs its share of the
 * calls, and reports. The last block of a batch to finish moves the op queue on, and poisons the
 * outputs if any block has failed.
 */
#include "kernels/direct/log.h"
#include "kernels/direct/transfer.h"
#include "kernels/gpu/poison.h"

/* Added to blocks_done by a block that has failed. */
#define FAILED_BLOCK 0x10000U

typedef __attribute__((may_alias)) u64 word;

#define WORDS_OF(type) ((u32)(sizeof(type) / (sizeof(word))))

/* All of these loads are under way at once. */
INLINE void state_load(const struct device_comm *comm, u32 op_queue, u32 threads)
{
    struct block_state *s = state();
    u32 table = WORDS_OF(s->table), queue = table + WORDS_OF(s->queue);
    u32 end = queue + (op_queue ? 0 : WORDS_OF(s->channels));
    NOT_UNROLLED
    for (u32 i = THREAD_INDEX; i < end; i += threads) {
        const word *from = i < table   ? (const word *)&comm->table + i
                           : i < queue ? (const word *)&comm->queues[op_queue] + (i - table)
                                       : (const word *)comm->channels + (i - queue);
        word *to = i < table   ? (word *)&s->table + i
                   : i < queue ? (word *)&s->queue + (i - table)
                               : (word *)s->channels + (i - queue);
        *to = RELAXED_LOAD(from);
    }
}

/*
 * Waits for the op queue's earlier calls in other lanes, and reads how many those were. One of them
 * may have launched this kernel itself, so all state is read again.
 */
OUT_OF_LINE void batch_follow_host(void)
{
    struct block_state *s = state();
    const struct host_queue *head = &s->table.heads[s->batch.op_queue];
    u32 flags = s->batch.flags;
    if (THREAD_INDEX == 0 && !(flags & BATCH_OF_HOST)) {
        u32 ticket = flags & BATCH_CAPTURED
                         ? RELAXED_LOAD(&s->table.replay_fences[s->batch.op_queue])
                         : s->batch.ticket;
        for (u32 polls = 0; (int)((u32)load_acquire(&head->retired, 0) - ticket) < 0 &&
                            wait_goes_on(&polls, LOOK_OFTEN);)
            continue;
    }
    BLOCK_BARRIER();
    state_load(s->batch.comm, s->batch.op_queue, s->threads);
    BLOCK_BARRIER();
    if (THREAD_INDEX == 0) {
        struct line line = line_load((const char *)head);
        s->queue.refused = (u32)(line.words[0] >> 32);
        s->queue.host_calls = line.words[1];
        s->started = s->met = clock_read();
        s->table.failed |= s->failed;
    }
    BLOCK_BARRIER();
}

OUT_OF_LINE void batch_poison(void)
{
    const struct block_state *s = state();
    NOT_UNROLLED
    for (u32 index = 0; index < s->batch.call_count; index++) {
        const struct device_call *call = batch_call(index);
        u32 blocks = call->flags & CALL_OUTPUT_PER_RANK ? s->table.layout.size : 1;
        NOT_UNROLLED
        for (u32 block = 0; call->receivers >> s->table.rank & 1 && block < blocks; block++) {
            struct segment output = call_block(call, 1, block);
            if (block != call->kept)
                bytes_poison(output.start, output.bytes, THREAD_INDEX, s->threads);
        }
    }
}

/* Returns whether this block is the last, and one has failed. */
OUT_OF_LINE _Bool batch_finish(u32 chunks)
{
    struct block_state *s = state();
    struct device_queue *queue = &s->batch.comm->queues[s->batch.op_queue];
    u32 others = 0;
    fence(1); /* Poison, or a later call, must not be overtaken by this block's output. */
    if (s->batch.blocks > 1)
        others = RELAXED_ADD(&queue->blocks_done, s->failed ? FAILED_BLOCK + 1 : 1);
    if (others % FAILED_BLOCK != s->batch.blocks - 1U)
        return 0;
    _Bool failed = s->failed || others >= FAILED_BLOCK;
    if (failed)
        RELAXED_STORE(&s->batch.comm->table.failed, 1);
    queue->calls = s->queue.calls + s->batch.call_count;
    queue->chunks = s->queue.chunks + chunks;
    queue->host_calls = s->queue.host_calls;
    queue->refused = s->queue.refused;
    queue->blocks_done = 0;
    if (!(s->batch.flags & BATCH_OF_HOST))
        queue->stale = 0;
    struct kernel_progress *progress = &s->table.log->progress[s->batch.op_queue];
    if (!failed && s->batch.serial)
        log_write(&progress->finished, queue->calls, s->batch.serial);
    else if (!failed)
        RELAXED_STORE(&progress->finished, queue->calls);
    return failed;
}

OUT_OF_LINE void batch_run(void)
{
    struct block_state *s = state();
    u32 chunks = 0;
    if (s->batch.flags & (BATCH_FOLLOWS_HOST | BATCH_OF_HOST) || s->queue.stale)
        batch_follow_host();
    if (s->table.failed) {
        if (THREAD_INDEX == 0)
            wait_for_release();
    } else {
        if (s->block == 0)
            log_start();
        if (s->batch.op_queue)
            chunks = batch_run_transfers();
        else
            batch_run_collectives();
    }
    if (block_goes_on() && s->block == 0)
        log_end();
    _Bool poisons = THREAD_INDEX == 0 && batch_finish(chunks) && s->batch.flags & BATCH_POISONS;
    if (THREAD_INDEX == 0)
        s->poisons = poisons;
    BLOCK_BARRIER();
    if (s->poisons)
        batch_poison();
}

/* Only the kernel itself can read its parameter without a copy of all of it. */
#define DEFINE_KERNEL(name, most_batches, most_words)                                              \
    KERNEL void name(struct name##_work work)                                                      \
    {                                                                                              \
        struct block_state *s = state();                                                           \
        u32 which = 0;                                                                             \
        while (which + 1 < work.batch_count && work.batches[which + 1].first_block <= BLOCK_INDEX) \
            which++;                                                                               \
        struct device_comm *comm = work.batches[which].comm;                                       \
        u32 block = BLOCK_INDEX - work.batches[which].first_block;                                 \
        u32 last = work.threads - 1 - THREAD_INDEX;                                                \
        if (last == 0 && block == 0)                                                               \
            s->first_record = RELAXED_ADD(&comm->records, work.batches[which].call_count);         \
        state_load(comm, work.batches[which].op_queue, work.threads);                              \
        NOT_UNROLLED                                                                               \
        for (u32 i = (THREAD_INDEX + 64) % work.threads; i < work.batches[which].word_count;       \
             i += work.threads)                                                                    \
            s->words[i] = work.words[work.batches[which].first_word + i];                          \
        if (THREAD_INDEX == work.threads * 3 / 4) {                                                \
            s->batch = (struct device_batch){comm,                                                 \
                                             work.batches[which].serial,                           \
                                             work.batches[which].ticket,                           \
                                             .blocks = work.batches[which].blocks,                 \
                                             .op_queue = work.batches[which].op_queue,             \
                                             .call_count = work.batches[which].call_count,         \
                                             .flags = work.batches[which].flags};                  \
            s->threads = work.threads;                                                             \
            s->block = block;                                                                      \
            s->failed = 0;                                                                         \
            s->started = s->met = clock_read();                                                    \
        }                                                                                          \
        BLOCK_BARRIER();                                                                           \
        batch_run();                                                                               \
    }
FOR_EACH_DIRECT_KERNEL(DEFINE_KERNEL)
