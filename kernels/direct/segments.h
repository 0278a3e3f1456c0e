/* How a large collective's buffers are divided among the ranks, and what its headers say. */
#pragma once

#include "kernels/direct/channel.h"

INLINE u32 bits_below(u32 bits, u32 rank)
{
    return (u32)__builtin_popcount(bits & ((1U << rank) - 1));
}

INLINE u32 bits_count(u32 bits)
{
    return (u32)__builtin_popcount(bits);
}

/* The place of `other` among the bits, starting after `rank`, so that ranks start on different
 * links. */
INLINE u32 bits_place(u32 bits, u32 rank, u32 other)
{
    u32 before = bits_below(bits, rank) + (bits >> rank & 1);
    return bits_below(bits, other) + (other > rank ? 0 : bits_count(bits)) - before;
}

/* The ranks that combine a part each, or none. */
INLINE u32 call_workers(const struct device_call *call)
{
    if (call->algorithm == ALGORITHM_DIRECT)
        return 0;
    return call->senders == call->receivers ? call->senders : call->senders ^ call->receivers;
}

/* What this rank's input (side 0) or output has for the peer, or from it. */
INLINE struct segment call_segment(const struct device_call *call, u32 side, u32 peer)
{
    if (call->algorithm == ALGORITHM_DIRECT)
        return call_block(call, side, peer);
    u64 whole = call->bytes[0], start = bits_below(call_workers(call), peer) * call->part;
    start = start < whole ? start : whole;
    return (struct segment){(side ? call->output : call->input) + start,
                            whole - start < call->part ? whole - start : call->part};
}

/* The channel's share of a segment. */
INLINE struct segment channel_segment(struct channel channel, u32 chunk, u32 side, u32 peer)
{
    struct segment whole = call_segment(channel.call, side, peer);
    u32 skipped = channel.place * chunk;
    return (struct segment){whole.start + skipped,
                            whole.bytes > skipped ? whole.bytes - skipped : 0};
}

/* Whether all receivers get the same of a sender, who then reads it only once. */
INLINE _Bool call_fans_out(const struct device_call *call)
{
    return call->algorithm == ALGORITHM_DIRECT && !(call->flags & CALL_INPUT_PER_RANK);
}

/* --- Headers --- */

/* With private counts, a header has the count of the block between its two ranks. */
INLINE u64 bulk_count(const struct device_call *call, u32 side, u32 peer)
{
    if (!(call->flags & CALL_PRIVATE_COUNTS))
        return call->header[HEADER_COUNT];
    u32 partners = side ? call_receives_from(call) : call_sends_to(call);
    const struct block_state *s = state();
    u32 rank = call->algorithm == ALGORITHM_PLAN ? s->batch.comm->ranks[peer] : peer;
    return partners >> peer & 1
               ? any_call_block(call, side, rank).bytes >> __builtin_ctz(format_size(call->format))
               : 0;
}

INLINE u64 bulk_offer(const struct device_call *call, u32 side, u32 peer)
{
    if (!(call->flags & CALL_OFFERS))
        return 0;
    const char *start = call_segment(call, side, peer).start;
    return call->header[HEADER_OFFERS + side] + (u64)(start - (side ? call->output : call->input));
}

OUT_OF_LINE void bulk_headers_send(u32 index, u32 half)
{
    struct channel channel = channel_of(index, half);
    FOR_EACH_SIGNALLER(i, state()->table.layout.size * HEADER_WORDS) {
        u32 peer = i / HEADER_WORDS, word = i % HEADER_WORDS;
        channel_tell(channel, peer, word,
                     word == HEADER_COUNT    ? bulk_count(channel.call, 0, peer)
                     : word >= HEADER_OFFERS ? bulk_offer(channel.call, word - HEADER_OFFERS, peer)
                                             : channel_word(channel, word));
    }
}

OUT_OF_LINE void bulk_headers_receive(u32 index, u32 half)
{
    struct channel channel = channel_of(index, half);
    FOR_EACH_SIGNALLER(i, state()->table.layout.size * HEADER_WORDS)
        channel_listen(channel, i / HEADER_WORDS, i % HEADER_WORDS,
                       bulk_count(channel.call, 1, i / HEADER_WORDS));
}

/* These two read what all ranks' headers said. */
INLINE _Bool all_ranks_offer(void)
{
    u64 all = OFFER;
    NOT_UNROLLED
    for (u32 rank = 0; rank < state()->table.layout.size; rank++)
        all &= state()->heard[HEADER_OFFERS - HEADER_EXTRA][rank];
    return all;
}

OUT_OF_LINE u64 longest_heard(void)
{
    u64 longest = 0;
    NOT_UNROLLED
    for (u32 rank = 0; rank < state()->table.layout.size; rank++)
        longest = state()->heard[0][rank] > longest ? state()->heard[0][rank] : longest;
    return longest;
}

OUT_OF_LINE u32 private_rounds(u32 stride)
{
    u64 longest = longest_heard();
    return longest ? (u32)((longest + stride - 1) / stride) : 1;
}
