/*
 * A launch that has only one small collective, of whole and aligned lines. It is small.h's protocol
 * in another order, since the time until a line leaves is what a peer waits for. Workers and
 * signallers send straight from the kernel's parameter and the device comm, while the loggers alone
 * load the block's state.
 */
#pragma once

#include "kernels/direct/grant.h"
#include "kernels/direct/small.h"

/* How the kernel's parameter begins. */
struct __attribute__((may_alias)) quick_work {
    struct device_batch batch;
    struct device_call call;
    struct tally tally;
    u64 entry;
};

/* What a sender needs of the device comm. If it is unusual, the general path starts afresh. */
struct quick_view {
    char *header; /* in the peer's inbox */
    u32 tag, refused;
    u32 is_unusual; /* alike in all of the block's threads */
    u32 failed;     /* the table may then have no inboxes */
};

/* Atomic loads stay where they are written, and so are all in flight together. */
INLINE struct quick_view quick_look(const struct quick_work *work, u32 peer)
{
    const struct device_table *table = &work->batch.comm->table;
    const struct device_queue *queue = device_queue(work->batch.comm, 0);
    u64 calls = RELAXED_LOAD(&queue->calls);
    u32 stale = RELAXED_LOAD(&queue->stale), refused = RELAXED_LOAD(&queue->refused);
    u32 failed = RELAXED_LOAD(&table->failed);
    u64 inbox = RELAXED_LOAD((const any_word *)&table->inboxes[peer]);
    struct inbox_layout layout = {.size = work->call.spread.members,
                                  .channels = RELAXED_LOAD(&table->layout.channels),
                                  .mailbox_bytes = RELAXED_LOAD(&table->layout.mailbox_bytes),
                                  .line_data = RELAXED_LOAD(&table->layout.line_data)};
    u32 number = ((u32)calls + BLOCK_INDEX) & (layout.channels - 1);
    u32 offset = inbox_mailbox(&layout, number, work->batch.peer, peer) +
                 mailbox_half(&layout, channel_half(table, number));
    return (struct quick_view){(char *)(inbox + offset), tag_of(calls), refused,
                               stale | tag_needs_cleaning(&layout, tag_of(calls)), failed};
}

INLINE u32 quick_bytes(const struct device_call *call)
{
    return min32((u32)call->bytes[0] - BLOCK_INDEX * call->chunk, call->chunk);
}

INLINE char *quick_block(const struct device_call *call, u32 side, u32 peer)
{
    u32 per_rank = call->flags & (side ? CALL_OUTPUT_PER_RANK : CALL_INPUT_PER_RANK);
    return (side ? call->output : call->input) +
           ((per_rank ? peer * (u32)call->bytes[0] : 0) + BLOCK_INDEX * call->chunk);
}

INLINE char *quick_destination(const struct device_call *call, u32 peer)
{
    return call->flags & CALL_REDUCES ? &state()->line_buffer[(u64)(peer * call->chunk)]
                                      : quick_block(call, 1, peer);
}

INLINE void quick_send(const struct quick_work *work, u32 worker)
{
    const struct device_call *call = &work->call;
    u32 rank = work->batch.peer, peer, bytes = quick_bytes(call);
    struct line_share share = worker_share(call->spread, worker, &peer);
    if (!(call->senders >> rank & (u32)((u64)call->receivers >> peer) & 1) || share.at >= bytes)
        return;
    const char *from = quick_block(call, 0, peer);
    struct lines_held held = lines_fetch(from, bytes, share);
    struct quick_view view = quick_look(work, peer);
    char *own = quick_destination(call, rank);
    char *to = peer == rank ? own : (char *)((u64)view.header + HEADER_BYTES);
    u64 tag = peer == rank ? NO_TAG : view.tag;
    if (view.is_unusual | (peer == rank ? own == from : view.failed))
        return;
    lines_put(&held, to, bytes, share, tag);
    if (SELDOM((share.at += LINE_DEPTH * share.step) < bytes))
        lines_send_whole(from, to, bytes, share, tag);
}

INLINE void quick_tell(const struct quick_work *work, u32 peer, u32 word)
{
    struct quick_view view = quick_look(work, peer);
    u64 value = header_refreshed(work->batch.flags, view.refused, word, work->call.header[word]);
    if (peer != work->batch.peer && !(view.is_unusual | view.failed))
        header_send(view.header, word, view.tag, value);
    else if (peer == work->batch.peer && word == HEADER_EXTRA)
        state()->heard[0][peer] = value;
}

/* As batch_load(), with all loads in flight together. */
INLINE void quick_load(const struct quick_work *work, u32 room, u32 lane)
{
    struct block_state *s = state();
    struct device_comm *comm = work->batch.comm;
    const any_word *given = (const any_word *)work;
    u32 second = min32(lane + 32, WORDS_OF(s->table) - 1);
    u32 in_queue = min32(lane, WORDS_OF(s->queue) - 1), in_totals = lane % WORDS_OF(*s->totals);
    u32 in_words = min32(lane, WORDS_OF(*work) - BATCH_WORDS - 1);
    u64 table[] = {RELAXED_LOAD((const any_word *)&comm->table + lane),
                   RELAXED_LOAD((const any_word *)&comm->table + second)};
    u64 queue = RELAXED_LOAD((const any_word *)device_queue(comm, 0) + in_queue);
    u64 total = RELAXED_LOAD((const any_word *)&comm->totals[work->tally.totals] + in_totals);
    if (lane == 0) {
        state_begin(&work->batch, BLOCK_INDEX);
        s->started = s->met = clock_read();
    }
    s->words[in_words] = given[BATCH_WORDS + in_words];
    ((any_word *)&s->call)[lane % CALL_WORDS] = given[BATCH_WORDS + lane % CALL_WORDS];
    if (lane == 0)
        grant_obtain(&work->batch, BLOCK_INDEX, room);
    if (lane == 0 && BLOCK_INDEX == 0)
        s->first_record = GLOBAL_ADD(&comm->records, 1);
    ((any_word *)&s->table)[lane] = table[0];
    ((any_word *)&s->table)[second] = table[1];
    ((any_word *)&s->queue)[in_queue] = queue;
    ((any_word *)&s->totals[work->tally.totals])[in_totals] = total;
}

_Static_assert(sizeof(struct device_table) >= 32 * sizeof(u64) &&
                   sizeof(struct device_table) <= 64 * sizeof(u64),
               "32 loggers load it in two words each");

/* It loads the block's state, and sends unless that is unusual. */
INLINE void quick_begin(const struct quick_work *work, u32 room)
{
    stream_await();
    FOR_EACH_WORKER(worker, DIRECT_WORKERS)
        quick_send(work, worker);
    FOR_EACH_SIGNALLER(i, (u32)work->call.spread.members * HEADER_OFFERS)
        quick_tell(work, i / HEADER_OFFERS, i % HEADER_OFFERS);
    FOR_EACH_LOGGER(lane, 32)
        quick_load(work, room, lane);
    BLOCK_BARRIER();
}

INLINE void quick_receive(const struct quick_work *work, struct channel channel, u32 worker)
{
    const struct device_call *call = &work->call;
    u32 rank = work->batch.peer, peer;
    struct line_share share = worker_share(call->spread, worker, &peer);
    if (peer != rank && call->receivers >> rank & (u32)((u64)call->senders >> peer) & 1)
        lines_receive_whole(channel_header(channel, peer, rank) + HEADER_BYTES,
                            quick_destination(call, peer), quick_bytes(call), share, channel.tag);
}

INLINE void quick_exchange(const struct quick_work *work, struct channel channel)
{
    small_listen(channel);
    FOR_EACH_WORKER(worker, DIRECT_WORKERS)
        quick_receive(work, channel, worker);
}
