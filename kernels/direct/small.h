/* Small collectives: each sender sends each receiver its data as lines, in one hop. */
#pragma once

#include "kernels/direct/channel.h"
#include "kernels/direct/reduce.h"

/* Where the peer's data goes. */
INLINE struct segment small_destination(struct channel channel, u32 peer)
{
    const struct device_call *call = channel.call;
    struct segment output = call_block(call, 1, peer);
    u32 start = channel.place * call->chunk;
    return (struct segment){call->flags & CALL_REDUCES
                                ? &state()->line_buffer[(u64)(peer * call->chunk)]
                                : output.start + start,
                            bytes_within(output.bytes, start, call->chunk)};
}

INLINE struct line_share worker_share(struct line_spread spread, u32 worker, u32 *peer)
{
    *peer = worker * spread.reciprocal >> 20;
    return (struct line_share){(worker - *peer * spread.workers) * LINE_DATA,
                               spread.workers * LINE_DATA};
}

INLINE void small_send(struct channel channel, u32 worker)
{
    u32 rank = state()->table.rank, peer, start = channel.place * channel.call->chunk;
    struct line_share share = worker_share(channel.call->spread, worker, &peer);
    if (!(call_sends_to(channel.call) >> peer & 1))
        return;
    struct segment input = call_block(channel.call, 0, peer);
    char *to = peer == rank ? small_destination(channel, peer).start
                            : channel_header(channel, rank, peer) + HEADER_BYTES;
    if (to != input.start + start)
        lines_send(input.start + start, to, bytes_within(input.bytes, start, channel.call->chunk),
                   share, peer == rank ? NO_TAG : channel.tag);
}

INLINE void small_receive(struct channel channel, u32 worker)
{
    u32 rank = state()->table.rank, peer;
    struct line_share share = worker_share(channel.call->spread, worker, &peer);
    if (peer == rank || !(call_receives_from(channel.call) >> peer & 1))
        return;
    struct segment to = small_destination(channel, peer);
    lines_receive(channel_header(channel, peer, rank) + HEADER_BYTES, to.start, (u32)to.bytes,
                  share, channel.tag);
}

OUT_OF_LINE void small_fold(char *output, u32 bytes)
{
    struct block_state *s = state();
    FOR_EACH_WORKER(peer, s->table.layout.size) {
        s->first_operands.inputs[peer] = &s->line_buffer[(u64)peer * current_call()->chunk];
        if (peer == 0) {
            s->first_operands.outputs[0] = output;
            s->schedule.outputs = 1;
        }
    }
    BLOCK_BARRIER();
    block_fold(&s->first_operands, 0, bytes);
}

INLINE void small_reduce(struct channel channel)
{
    const struct device_call *call = channel.call;
    u32 start = channel.place * call->chunk,
        bytes = bytes_within(call->bytes[1], start, call->chunk);
    char *output = call->output + start;
    if (!(call->flags & CALL_PLAIN_SUM) || ((u32)(u64)output | bytes) % VECTOR_BYTES) {
        small_fold(output, bytes);
        return;
    }
#define SUM_LINES_IF(name, which)                                                                  \
    if (call->format == (which))                                                                   \
        line_buffer_sum(which, call, output, bytes);
    FOR_EACH_SUMMED_FORMAT(SUM_LINES_IF)
}

INLINE void small_listen(struct channel channel)
{
    FOR_EACH_SIGNALLER(i, state()->table.layout.size * HEADER_OFFERS)
        channel_listen(channel, i / HEADER_OFFERS, i % HEADER_OFFERS,
                       channel.call->header[HEADER_COUNT]);
}

INLINE _Bool small_finish(struct channel channel)
{
    BLOCK_BARRIER();
    if (block_has_failed())
        return 0;
    batch_note_meeting(channel.index);
    if (channel.call->flags & CALL_REDUCES && call_receives_from(channel.call))
        small_reduce(channel);
    return 1;
}

INLINE void small_exchange(struct channel channel)
{
    struct line_spread spread = channel.call->spread;
    FOR_EACH_SIGNALLER(i, (u32)spread.members * HEADER_OFFERS)
        channel_tell(channel, i / HEADER_OFFERS, i % HEADER_OFFERS,
                     channel_word(channel, i % HEADER_OFFERS));
    FOR_EACH_WORKER(worker, (u32)spread.members * spread.workers)
        small_send(channel, worker);
    small_listen(channel);
    FOR_EACH_WORKER(worker, (u32)spread.members * spread.workers)
        small_receive(channel, worker);
}
