/*
 * A collective has some channels. Each is a block that takes every n-th chunk, and talks only to
 * the same channel of the other ranks. In every call, a channel sends each peer a header and waits
 * for theirs. So no rank is ever more than one call ahead on a channel, and two halves of lines are
 * enough.
 */
#pragma once

#include "kernels/direct/header.h"

/* A block's part in one call. */
struct channel {
    const struct device_call *call;
    u32 index;  /* of the call in the batch */
    u32 number; /* of the channel */
    u32 place;  /* among the call's channels */
    u32 half, tag;
};

/*
 * A call's first channel follows from its number. So a group's small calls run side by side, and
 * yet the ranks need not group their calls alike.
 */
INLINE struct channel channel_of(u32 index, u32 half)
{
    const struct block_state *s = state();
    u32 mask = s->table.layout.channels - 1;
    return (struct channel){current_call(),
                            index,
                            ((u32)s->queue.calls + s->block) & mask,
                            (s->block - index) & mask,
                            half,
                            tag_of(s->queue.calls + index)};
}

/* These have a bit for each rank, which may be this one. */
INLINE u32 call_sends_to(const struct device_call *call)
{
    return call->senders >> state()->table.rank & 1 ? call->receivers : 0;
}

INLINE u32 call_receives_from(const struct device_call *call)
{
    return call->receivers >> state()->table.rank & 1 ? call->senders : 0;
}

INLINE struct segment block_find(const struct device_call *call, u32 side, u32 peer,
                                 const u64 *extents)
{
    char *base = side ? call->output : call->input;
    if (SELDOM(call->extents[side]))
        return (struct segment){base + extents[2 * (u64)peer], extents[2 * (u64)peer + 1]};
    return (struct segment){base + call_block_offset(call, side, peer), call->bytes[side]};
}

/* The block of this rank's input (side 0) or output that concerns the peer, within one node. */
INLINE struct segment call_block(const struct device_call *call, u32 side, u32 peer)
{
    return block_find(call, side, peer, &state()->words[call->extents[side]]);
}

/* The same for a call of any number of ranks. */
INLINE struct segment any_call_block(const struct device_call *call, u32 side, u32 peer)
{
    return block_find(call, side, peer, call_extents(call, side, state()->words, state()->list));
}

/* What `sender` writes for `receiver`, of which one is this rank. */
INLINE char *channel_mailbox(struct channel channel, u32 sender, u32 receiver)
{
    const struct device_table *table = &state()->table;
    return table->inboxes[receiver] +
           inbox_mailbox(&table->layout, channel.number, sender, receiver);
}

INLINE char *channel_header(struct channel channel, u32 sender, u32 receiver)
{
    return channel_mailbox(channel, sender, receiver) +
           mailbox_half(&state()->table.layout, channel.half);
}

/* Both words are read, so that the loads need not wait for the number. */
INLINE u32 channel_half(const struct device_table *table, u32 number)
{
    u64 low = RELAXED_LOAD(&table->halves[0]), high = RELAXED_LOAD(&table->halves[1]);
    return (number < 64 ? low : high) >> number % 64 & 1;
}

INLINE void channel_end(u32 number, u32 next_half)
{
    const struct block_state *s = state();
    FOR_EACH_LOGGER(first, 1)
        __atomic_fetch_xor(IN_GLOBAL_MEMORY(&s->batch.comm->table.halves[number / 64]),
                           (u64)(next_half ^ channel_half(&s->table, number)) << number % 64,
                           __ATOMIC_RELAXED);
}

OUT_OF_LINE u64 factor_load(void)
{
    const struct device_call *call = current_call();
    return data_load((const char *)call->header[HEADER_EXTRA], format_size(call->format));
}

INLINE u64 channel_word(struct channel channel, u32 word)
{
    return SELDOM(channel.call->flags & CALL_FACTOR_IS_ADDRESS && word == HEADER_EXTRA)
               ? factor_load()
               : header_word(word);
}

INLINE void channel_tell(struct channel channel, u32 peer, u32 word, u64 value)
{
    struct block_state *s = state();
    if (peer != s->table.rank)
        header_send(channel_header(channel, s->table.rank, peer), word, channel.tag, value);
    else if (word >= HEADER_EXTRA)
        s->heard[word - HEADER_EXTRA][peer] = value;
}

INLINE void channel_listen(struct channel channel, u32 peer, u32 word, u64 count)
{
    u32 rank = state()->table.rank;
    if (peer != rank)
        header_receive(channel.index, peer, channel_header(channel, peer, rank), word, channel.tag,
                       count);
}

/* A channel has used both of its halves by the time that all channels have had two turns. */
INLINE _Bool tag_needs_cleaning(const struct inbox_layout *layout, u32 tag)
{
    return tag % TAG_CLEANING < 2 * layout->channels;
}

INLINE _Bool channel_needs_cleaning(struct channel channel)
{
    return tag_needs_cleaning(&state()->table.layout, channel.tag);
}

OUT_OF_LINE void channel_clean(u32 index, u32 half)
{
    const struct device_table *table = &state()->table;
    struct channel channel = channel_of(index, half);
    FOR_EACH_SIGNALLER(peer, table->layout.size)
        if (peer != table->rank)
            lines_clean(channel_header(channel, peer, table->rank), table->layout.line_data,
                        channel.tag);
}

/* Tells the peers that the channel's steps before that number are done, and waits for theirs. */
INLINE void channel_meet(u64 number)
{
    const struct device_table *table = &state()->table;
    struct channel channel = channel_of(0, 0);
    FOR_EACH_SIGNALLER(peer, table->layout.size) {
        if (peer == table->rank)
            continue;
        fence(table->layout.one_gpu);
        RELAXED_STORE((u64 *)channel_mailbox(channel, table->rank, peer), number);
    }
    FOR_EACH_SIGNALLER(peer, table->layout.size) {
        const char *counter = channel_mailbox(channel, peer, table->rank);
        if (peer != table->rank && wait_for_counter(counter, number, LOOK_OFTEN))
            load_acquire((const u64 *)counter, table->layout.one_gpu);
    }
}
