/* Sending and receiving lines, which carry their own tags (see layout.h), and headers. */
#pragma once

#include "kernels/direct/state.h"

/* Lines that a thread has in flight. */
#define LINE_DEPTH 4

typedef __attribute__((may_alias)) u64 data_word;

INLINE struct line line_make(u64 data, u32 tag)
{
    return (struct line){{(u32)data | (u64)tag << 32, data >> 32 | (u64)tag << 32}};
}

INLINE _Bool line_has_tag(struct line line, u32 tag)
{
    return line.words[0] >> 32 == tag && line.words[1] >> 32 == tag;
}

INLINE u64 line_data(struct line line)
{
    return (u32)line.words[0] | line.words[1] << 32;
}

/* The data means nothing if the wait is given up. */
INLINE u64 line_await(const char *address, u32 tag, u32 look_every)
{
    struct line line = line_load(address);
    for (u32 polls = 0; !line_has_tag(line, tag) && wait_goes_on(&polls, look_every);)
        line = line_load(address);
    return line_data(line);
}

/* These two touch from 1 to LINE_DATA bytes, at any alignment. */
INLINE u64 data_load(const char *address, u32 bytes)
{
    if (bytes == LINE_DATA && is_aligned(address, LINE_DATA))
        return *(const data_word *)address;
    u64 data = 0;
    NOT_UNROLLED
    for (u32 i = 0; i < bytes; i++)
        data |= (u64)(u8)address[i] << 8 * i;
    return data;
}

INLINE void data_store(char *address, u32 bytes, u64 data)
{
    if (bytes == LINE_DATA && is_aligned(address, LINE_DATA))
        *(data_word *)address = data;
    else
        NOT_UNROLLED for (u32 i = 0; i < bytes; i++) address[i] = (char)(data >> 8 * i);
}

/*
 * These two carry out `count` of the block's copies. The side that is
 * in an inbox holds lines. Each copy gets a power of two of threads, so that all go on at once.
 */
struct line_share {
    u32 copy, copy_step;
    u32 at, step; /* bytes of data */
};

INLINE struct line_share line_share(u32 count)
{
    u32 threads = state()->threads, all = (u32)__builtin_ctz(threads);
    u32 shift = all - min32(all, count > 1 ? 32 - (u32)__builtin_clz(count - 1) : 0);
    return (struct line_share){THREAD_INDEX >> shift, threads >> shift,
                               (THREAD_INDEX & ((1U << shift) - 1)) * LINE_DATA,
                               LINE_DATA << shift};
}

OUT_OF_LINE void lines_send(u32 first, u32 count, u32 tag)
{
    struct line_share share = line_share(count);
    NOT_UNROLLED
    for (u32 i = share.copy; i < count; i += share.copy_step) {
        struct copy copy = state()->copies[first + i];
        u32 quick =
            is_aligned(copy.from, LINE_DATA) && (copy.to_inbox || is_aligned(copy.to, LINE_DATA))
                ? copy.bytes / LINE_DATA * LINE_DATA
                : 0;
        u32 at = share.at;
        NOT_UNROLLED
        for (; at + (LINE_DEPTH - 1) * share.step < quick; at += LINE_DEPTH * share.step) {
            u64 held[LINE_DEPTH];
            UNROLLED
            for (u32 k = 0; k < LINE_DEPTH; k++)
                held[k] = *(const data_word *)(copy.from + (at + k * share.step));
            UNROLLED
            for (u32 k = 0; k < LINE_DEPTH; k++) {
                if (copy.to_inbox)
                    line_store(copy.to + (u64)(2 * (at + k * share.step)), line_make(held[k], tag));
                else
                    *(data_word *)(copy.to + (at + k * share.step)) = held[k];
            }
        }
        NOT_UNROLLED
        for (; at < copy.bytes; at += share.step) {
            u32 bytes = min32(copy.bytes - at, LINE_DATA);
            u64 data = data_load(copy.from + at, bytes);
            if (copy.to_inbox)
                line_store(copy.to + (u64)(2 * at), line_make(data, tag));
            else
                data_store(copy.to + at, bytes, data);
        }
    }
}

OUT_OF_LINE void lines_receive(u32 first, u32 count, u32 tag)
{
    struct line_share share = line_share(count);
    NOT_UNROLLED
    for (u32 i = share.copy; i < count; i += share.copy_step) {
        struct copy copy = state()->copies[first + i];
        u32 quick = is_aligned(copy.to, LINE_DATA) ? copy.bytes / LINE_DATA * LINE_DATA : 0;
        u32 at = share.at;
        NOT_UNROLLED
        for (u32 polls = 0; at + (LINE_DEPTH - 1) * share.step < quick;) {
            struct line held[LINE_DEPTH];
            _Bool complete = 1;
            UNROLLED
            for (u32 k = 0; k < LINE_DEPTH; k++)
                held[k] = line_load(copy.from + (u64)(2 * (at + k * share.step)));
            UNROLLED
            for (u32 k = 0; k < LINE_DEPTH; k++)
                complete &= line_has_tag(held[k], tag);
            if (!complete && wait_goes_on(&polls, LOOK_SELDOM))
                continue;
            UNROLLED
            for (u32 k = 0; k < LINE_DEPTH; k++)
                *(data_word *)(copy.to + (at + k * share.step)) = line_data(held[k]);
            at += LINE_DEPTH * share.step;
        }
        NOT_UNROLLED
        for (; at < copy.bytes; at += share.step)
            data_store(copy.to + at, min32(copy.bytes - at, LINE_DATA),
                       line_await(copy.from + (u64)(2 * at), tag, LOOK_SELDOM));
    }
}

/* For lines that have been read, and that their sender cannot write again before a later signal. */
OUT_OF_LINE void lines_clean(char *start, u32 bytes, u32 tag)
{
    FOR_EACH_THREAD(line, bytes / LINE_BYTES)
        line_store(start + (u64)line * LINE_BYTES, line_make(0, tag));
    fence(0);
}

/* A replay takes the count of refused calls from the host, since it has changed after the capture.
 */
INLINE u64 signature_word(const struct device_call *call, u32 index)
{
    if (index == 1 && state()->batch.flags & BATCH_CAPTURED)
        return (u32)call->signature[1] | (u64)state()->queue.refused << 32;
    return call->signature[index];
}

INLINE u64 call_seq(u32 index)
{
    return state()->queue.host_calls + state()->queue.calls + index + 1;
}

/* The daemon hears of it from the rank's progress thread, and fails the communicator. */
OUT_OF_LINE void header_differs(u32 index, u32 peer, const char *header, u32 tag, u64 own_count)
{
    struct block_state *s = state();
    struct kernel_mismatch *mismatch = &s->table.log->mismatch;
    if (!RELAXED_ADD(&s->batch.comm->has_mismatch, 1)) {
        for (u32 word = 0; word < 3; word++) {
            const char *line = header + (u64)word * LINE_BYTES;
            mismatch->own[word] = word ? signature_word(batch_call(index), word) : own_count;
            mismatch->theirs[word] = line_await(line, tag, LOOK_OFTEN);
        }
        mismatch->seq = call_seq(index);
        mismatch->op_queue = s->batch.op_queue;
        fence(0);
        RELAXED_STORE(&mismatch->found, peer + 1);
    }
    wait_for_release();
}

/*
 * A header is the signature and one more word. `count` replaces the signature's own. Each thread
 * takes one word.
 */
INLINE void header_send(const struct device_call *call, char *header, u32 word, u32 tag, u64 count,
                        u64 extra)
{
    u64 value = word == 0 ? count : word == 3 ? extra : signature_word(call, word);
    line_store(header + (u64)word * LINE_BYTES, line_make(value, tag));
}

INLINE void header_check(u32 index, u32 peer, const char *header, u32 word, u32 tag, u64 count)
{
    const char *line = header + (u64)word * LINE_BYTES;
    u64 value = line_await(line, tag, LOOK_OFTEN);
    if (word == 3)
        state()->extras[peer] = value;
    else if (value != (word ? signature_word(batch_call(index), word) : count) &&
             !block_has_failed())
        header_differs(index, peer, header, tag, count);
}
