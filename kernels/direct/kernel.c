/*
 * The gpu-direct lane's kernel. Each block finds its batch in the parameter, runs its share of the
 * calls, and reports. The last block of a batch to finish moves the op queue on, and poisons the
 * outputs if any block has failed.
 */
#include "kernels/direct/collectives.h"
#include "kernels/direct/early_exit.h"
#include "kernels/direct/log.h"
#include "kernels/direct/quick.h"
#include "kernels/direct/script.h"
#include "kernels/gpu/poison.h"

/* In blocks_done: a count, a count of failed blocks, and from the first block its first record. */
#define FAILED_BLOCK 0x10000U
#define RECORD_SHIFT 32
/* In meetings: a count of blocks, and one of meetings. */
#define MEETING 0x10000U

#define WORDS_LOAD(first, size, to, from, count)                                                   \
    FOR_EACH_IN(first, size, i, count)                                                             \
    ((any_word *)(to))[i] = RELAXED_LOAD((const any_word *)(from) + i)

/* Each thread loads one word at most. */
INLINE void state_load(const struct device_comm *comm, u32 op_queue)
{
    struct block_state *s = state();
    WORDS_LOAD(0, 80, &s->table, &comm->table, WORDS_OF(s->table));
    WORDS_LOAD(80, 16, &s->queue, device_queue(comm, op_queue), WORDS_OF(s->queue));
    WORDS_LOAD(128, 224, s->totals, &comm->totals[op_queue ? transfer_totals(op_queue) : 0],
               op_queue ? WORDS_OF(*s->totals) : WORDS_OF(s->totals));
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
    BLOCK_BARRIER(); /* All have read the state that sent them here. */
    if (THREAD_INDEX == 0 && !(flags & BATCH_OF_HOST)) {
        u32 ticket = flags & BATCH_CAPTURED
                         ? RELAXED_LOAD(&s->table.replay_fences[s->batch.op_queue])
                         : s->batch.ticket;
        for (u32 polls = 0; (int)((u32)load_acquire(&head->retired, 0) - ticket) < 0 &&
                            wait_goes_on(&polls, LOOK_OFTEN);)
            continue;
    }
    BLOCK_BARRIER();
    state_load(s->batch.comm, s->batch.op_queue);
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
        const struct device_call *call = current_call();
        call_select(index);
        u32 blocks = call->flags & CALL_OUTPUT_PER_RANK ? s->table.layout.ranks : 1;
        _Bool receives =
            s->batch.op_queue ? batch_receives() : call->receivers >> s->table.rank & 1;
        NOT_UNROLLED
        for (u32 block = 0; receives && block < blocks; block++) {
            struct segment output = any_call_block(call, 1, block);
            if (block != call->kept && THREAD_IS_WORKER)
                bytes_poison(output.start, output.bytes, THREAD_INDEX, WORKERS);
        }
    }
}

/* The last block to finish moves the op queue on. */
INLINE enum ending batch_finish(u32 chunks, _Bool is_hasty)
{
    struct block_state *s = state();
    /* Copies, since each store might change the originals for all that the compiler knows. */
    const struct device_batch batch = s->batch;
    const struct device_queue before = s->queue;
    struct device_queue *queue = device_queue(batch.comm, batch.op_queue);
    struct kernel_progress *progress = log_progress(s->table.log, batch.op_queue);
    u64 others = 0, calls = before.calls + batch.call_count,
        own = (s->failed ? FAILED_BLOCK + 1 : 1) + (s->block ? 0 : s->first_record << RECORD_SHIFT);
    if (!is_hasty)
        fence(1);
    if (batch.blocks > 1)
        others = GLOBAL_ADD(&queue->blocks_done, own);
    if (others % FAILED_BLOCK != batch.blocks - 1U)
        return ENDING_NOT_LAST;
    _Bool failed = (u32)(own + others) >= FAILED_BLOCK;
    if (s->block)
        s->first_record = others >> RECORD_SHIFT;
    queue->hasty_blocks = s->queue.hasty_blocks =
        before.hasty_blocks + (is_hasty ? batch.blocks - 1U : 0);
    queue->calls = calls;
    queue->chunks = before.chunks + chunks;
    queue->host_calls = before.host_calls;
    queue->refused = before.refused;
    queue->blocks_done = 0;
    queue->readers = queue->early_exits = 0;
    if (!(batch.flags & BATCH_OF_HOST))
        queue->stale = 0;
    if (SELDOM(failed))
        RELAXED_STORE(&batch.comm->table.failed, 1);
    else if (batch.serial)
        log_write(&progress->finished, calls, batch.serial);
    else
        RELAXED_STORE(&progress->finished, calls);
    grant_end(&batch);
    return failed ? ENDING_FAILURE : ENDING_SUCCESS;
}

OUT_OF_LINE void hasty_blocks_await(void)
{
    const struct block_state *s = state();
    FOR_EACH_SIGNALLER(first, 1) {
        while (RELAXED_LOAD(&device_queue(s->batch.comm, s->batch.op_queue)->flushed_blocks) !=
               s->queue.hasty_blocks)
            BLOCK_PAUSE();
        fence(1);
    }
    BLOCK_BARRIER();
}

/*
 * After a barrier behind the block's last wait. Its output need not be complete, but must overtake
 * neither the poison nor a later call that the host starts. Without a serial the host starts none.
 * So a block can then be *hasty*: it says that it is done, and only afterwards that it has flushed.
 */
INLINE void batch_end(u32 chunks)
{
    struct block_state *s = state();
    _Bool shared = s->batch.blocks > 1, failed = s->failed, is_hasty = !s->batch.serial;
    if (!is_hasty)
        BLOCK_BARRIER();
    FOR_EACH_SIGNALLER(first, 1)
        s->ending = batch_finish(chunks, is_hasty);
    log_prepare();
    if (shared)
        BLOCK_BARRIER();
    enum ending ending = shared ? s->ending : failed ? ENDING_FAILURE : ENDING_SUCCESS;
    FOR_EACH_SIGNALLER(first, is_hasty && ending == ENDING_NOT_LAST) {
        fence(1);
        GLOBAL_ADD(&device_queue(s->batch.comm, s->batch.op_queue)->flushed_blocks, 1);
    }
    if (ending == ENDING_SUCCESS)
        log_end();
    if (SELDOM(ending == ENDING_FAILURE && s->batch.flags & BATCH_POISONS)) {
        hasty_blocks_await();
        batch_poison();
    }
}

OUT_OF_LINE void batch_run(void)
{
    struct block_state *s = state();
    u32 chunks = 0;
    if (s->batch.flags & (BATCH_FOLLOWS_HOST | BATCH_OF_HOST) || s->queue.stale)
        batch_follow_host();
    if (s->table.failed) {
        if (THREAD_INDEX == 0) {
            wait_for_release();
            early_exits_stop(); /* Blocks that started before the failure may have exited. */
        }
    } else {
        if (SELDOM(s->batch.call_count && s->call.flags & CALL_MEASURED))
            transfer_measure();
        if (s->block == 0)
            log_start();
        if (SELDOM(!s->batch.width))
            batch_run_narrow_collectives();
        else if (!s->batch.op_queue)
            batch_run_collectives();
        else if (s->batch.peer == REMOTE_PEER)
            batch_run_remote_transfers();
        else if (transfers_begin())
            chunks = batch_run_transfers();
        else
            return;
    }
    BLOCK_BARRIER();
    if (SELDOM(s->failed && !s->table.failed))
        leases_revoke();
    batch_end(chunks);
}

OUT_OF_LINE void batch_run_script(u32 index)
{
    struct channel channel = channel_of(index, 0);
    channel.half = channel_half(&state()->table, channel.number);
    if (!state()->batch.op_queue)
        channel_end(channel.number, channel.half ^ 1);
    script_run(channel);
    batch_end(0);
}

/*
 * Whether only the general path knows what to do. Rings clean their own tags, and a receive's
 * blocks must all answer alike, since some may exit early there. It takes no branch.
 */
INLINE u32 state_is_unusual(struct channel channel)
{
    const struct block_state *s = state();
    return s->queue.stale | s->table.failed |
           (channel_needs_cleaning(channel) & !s->batch.op_queue);
}

/* Returns how many chunks the batch has. */
INLINE u32 batch_run_small_transfers(void)
{
    const struct block_state *s = state();
    u32 calls = s->batch.call_count, blocks = s->batch.blocks, chunks = calls > 1 ? calls : blocks;
    NOT_UNROLLED
    for (u32 n = s->block;; call_select(n)) {
        u32 index = calls > 1 ? n : 0;
        _Bool goes_on = chunk_run_lines(index, n - index, n);
        n += blocks;
        if (!SELDOM(goes_on && n < chunks))
            return chunks;
    }
}

/* The same steps without the loops and the calls, which would take a third of its time. */
INLINE _Bool batch_run_simple(const struct quick_work *work)
{
    const struct block_state *s = state();
    struct channel channel = channel_of(s->block < s->batch.call_count ? s->block : 0, 0);
    if (SELDOM((~s->batch.flags & BATCH_IS_SIMPLE) | state_is_unusual(channel) | batch_is_narrow()))
        return 0;
    if (s->block == 0)
        log_start();
    if (s->batch.flags & BATCH_IS_SCRIPTED) {
        batch_run_script(channel.index);
        return 1;
    }
    u32 chunks = 0;
    if (s->batch.op_queue) {
        chunks = batch_run_small_transfers();
    } else {
        channel.half = channel_half(&s->table, channel.number);
        if (work->batch.flags & BATCH_IS_QUICK)
            quick_exchange(work, channel);
        else
            small_exchange(channel);
        channel_end(channel.number, channel.half ^ 1);
        small_finish(channel);
    }
    batch_end(chunks);
    return 1;
}

/* A lone large collective. Each call that it spares would cost a miss in the cache on return. */
OUT_OF_LINE void batch_run_lone(void)
{
    const struct block_state *s = state();
    u32 number = channel_of(0, 0).number, half = channel_half(&s->table, number);
    if (s->block == 0)
        log_start();
    channel_end(number, half ^ 1);
    if (SELDOM(
            !(s->call.algorithm == ALGORITHM_PLAN ? channel_run_plan(0, half) : bulk_run(0, half))))
        leases_revoke();
    batch_end(0);
}

INLINE _Bool batch_is_lone(void)
{
    const struct block_state *s = state();
    return !((s->batch.call_count ^ 1) | s->batch.op_queue | (s->call.flags & CALL_LINES) |
             !s->batch.width | (s->batch.flags & (BATCH_FOLLOWS_HOST | BATCH_OF_HOST)) |
             state_is_unusual(channel_of(0, 0)));
}

/* The control warps' part of starting a batch. */
INLINE void batch_begin(const struct device_batch *batch, u32 block)
{
    struct block_state *s = state();
    FOR_EACH_SIGNALLER(first, 1)
        state_begin(batch, block);
    FOR_EACH_LOGGER(first, 1) {
        stream_await();
        s->started = s->met = clock_read();
        if (block == 0)
            s->first_record = GLOBAL_ADD(&batch->comm->records, batch->call_count);
    }
}

INLINE u64 list_call_word(const u64 *list, u32 batches, const struct device_batch *batch, u32 index,
                          u32 word)
{
    u64 pair = list[list_word(batch, batches, batch_entries(batch) + index / 2)];
    return list[list_word(batch, batches, entry_word(entry_unpack(pair, index), word))];
}

/* Before a barrier. It also selects the call that batch_run_simple() would run. */
INLINE void batch_load(const u64 *list, u32 batches, const struct device_batch *batch, u32 block)
{
    struct block_state *s = state();
    u32 index = block < batch->call_count ? block : 0;
    FOR_EACH_IN(352, 96, i, (u32)CALL_WORDS + batch->word_count)
        s->words[i] = list[list_word(batch, batches, i)];
    FOR_EACH_IN(96, 32, i, batch->call_count ? CALL_WORDS : 0)
        ((any_word *)&s->call)[i] = list_call_word(list, batches, batch, index, i);
    batch_begin(batch, block);
    stream_await();
    state_load(batch->comm, batch->op_queue);
}

/* A barrier for all of a batch's blocks. It needs no way out, since all of their waits have one. */
INLINE void blocks_meet(void)
{
    const struct block_state *s = state();
    u32 *meetings = &device_queue(s->batch.comm, s->batch.op_queue)->meetings;
    BLOCK_BARRIER();
    FOR_EACH_SIGNALLER(first, 1) {
        fence(0);
        u32 before = RELAXED_ADD(meetings, 1);
        if (before % MEETING == s->batch.blocks - 1U)
            RELAXED_ADD(meetings, MEETING - s->batch.blocks);
        while (RELAXED_LOAD(meetings) / MEETING == before / MEETING)
            BLOCK_PAUSE();
        fence(0);
    }
    BLOCK_BARRIER();
}

/* An op queue's later batches keep the grant of its first. */
OUT_OF_LINE _Bool list_load(const u64 *list, u32 batches, const struct device_batch *batch,
                            u32 block, u32 room)
{
    batch_load(list, batches, batch, block);
    FOR_EACH_SIGNALLER(first, batch < (const struct device_batch *)list + batches) {
        state()->list = list;
        grant_obtain(batch, block, room);
    }
    BLOCK_BARRIER();
    return !batch_is_narrow() || batch_narrow();
}

OUT_OF_LINE void list_run(const u64 *list, u32 batches, u32 which, u32 block, u32 room)
{
    const struct device_batch *batch = (const struct device_batch *)list + which;
    while (block < batch->blocks && list_load(list, batches, batch, block, room)) {
        batch_run();
        if (!(batch->flags & BATCH_CONTINUES))
            return;
        blocks_meet();
        batch = (const struct device_batch *)(list + batch->first_word + batch->word_count);
    }
}

/* Only the kernel itself, and what it inlines, can read its parameter without copying it all. */
KERNEL void colld_direct(struct direct_work work)
{
    const struct device_batch *batches = (const struct device_batch *)work.words;
    u32 which = 0, block = BLOCK_INDEX;
    if (SELDOM(work.shift == PACKED_BLOCKS)) {
        NOT_UNROLLED
        while (block >= batches[which].blocks)
            block -= batches[which++].blocks;
    } else {
        which = block >> work.shift;
        block -= which << work.shift;
    }
    const struct device_batch *batch = batches + which;
    if (SELDOM(work.list)) {
        stream_await();
        FOR_EACH_WORKER(i, work.batch_count ? 0 : work.word_count)
            work.list[i] = work.words[i];
        if (work.batch_count)
            list_run(work.list, work.batch_count, which, block, work.room);
        return;
    }
    const struct quick_work *quick = (const struct quick_work *)work.words;
    if (block >= batch->blocks)
        return;
    if (SELDOM(batch->flags & BATCH_IS_SCRIPTED))
        script_load(list_call_word(work.words, work.batch_count, batch,
                                   block < batch->call_count ? block : 0, HEADER_SCRIPT));
    if (quick->batch.flags & BATCH_IS_QUICK) {
        quick_begin(quick, work.room);
    } else {
        batch_load(work.words, work.batch_count, batch, block);
        FOR_EACH_SIGNALLER(first, 1)
            grant_obtain(batch, block, work.room);
        BLOCK_BARRIER();
    }
    if (batch_run_simple(quick) || (SELDOM(batch_is_narrow()) && !batch_narrow()))
        return;
    if (batch_is_lone())
        batch_run_lone();
    else
        batch_run();
}
