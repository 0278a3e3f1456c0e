/* Sending and receiving lines, which carry their own tags (see layout.h). */
#pragma once

#include "kernels/direct/state.h"

#define NO_TAG (~(u64)0)

INLINE struct line line_make(u64 data, u32 tag)
{
    return (struct line){{(u32)data | (u64)tag << 32, data >> 32 | (u64)tag << 32}};
}

INLINE u32 line_differences(struct line line, u32 tag)
{
    return ((u32)(line.words[0] >> 32) ^ tag) | ((u32)(line.words[1] >> 32) ^ tag);
}

INLINE _Bool line_has_tag(struct line line, u32 tag)
{
    return !line_differences(line, tag);
}

INLINE _Bool line_is_older(struct line line, u32 tag)
{
    return (int)((u32)(line.words[0] >> 32) - tag) < 0 ||
           (int)((u32)(line.words[1] >> 32) - tag) < 0;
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
        return *(const any_word *)address;
    u64 data = 0;
    NOT_UNROLLED
    for (u32 i = 0; i < bytes; i++)
        data |= (u64)(u8)address[i] << 8 * i;
    return data;
}

INLINE void data_store(char *address, u32 bytes, u64 data)
{
    if (bytes == LINE_DATA && is_aligned(address, LINE_DATA))
        *(any_word *)address = data;
    else
        NOT_UNROLLED for (u32 i = 0; i < bytes; i++) address[i] = (char)(data >> 8 * i);
}

/* A thread's part in a copy: the lines whose data starts at `at`, and every `step` bytes on. */
struct line_share {
    u32 at, step;
};

INLINE u32 whole_lines(const char *data, u32 bytes)
{
    return is_aligned(data, LINE_DATA) ? bytes / LINE_DATA * LINE_DATA : 0;
}

/* With a tag, `to` is in an inbox and gets lines. Without, it gets the plain data. */
OUT_OF_LINE void lines_send_ragged(const char *from, char *to, u32 bytes, u32 at, u32 step, u64 tag)
{
    NOT_UNROLLED
    for (; at < bytes; at += step) {
        u64 data = data_load(from + at, min32(bytes - at, LINE_DATA));
        if (tag == NO_TAG)
            data_store(to + at, min32(bytes - at, LINE_DATA), data);
        else
            line_store(to + (u64)(2 * at), line_make(data, (u32)tag));
    }
}

struct lines_held {
    u64 data[LINE_DEPTH];
};

/* These two take whole lines, and the thread has at least one. With fewer, it reads that again. */
INLINE struct lines_held lines_fetch(const char *from, u32 bytes, struct line_share share)
{
    struct lines_held held;
    UNROLLED
    for (u32 k = 0, at = share.at; k < LINE_DEPTH; k++, at += share.step)
        held.data[k] = RELAXED_LOAD((const any_word *)(from + (at < bytes ? at : share.at)));
    return held;
}

INLINE void lines_put(const struct lines_held *held, char *to, u32 bytes, struct line_share share,
                      u64 tag)
{
    if (tag == NO_TAG) {
        UNROLLED
        for (u32 k = 0, at = share.at; k < LINE_DEPTH; k++, at += share.step)
            if (at < bytes)
                *(any_word *)(to + at) = held->data[k];
        return;
    }
    UNROLLED
    for (u32 k = 0, at = share.at; k < LINE_DEPTH; k++, at += share.step)
        if (at < bytes)
            line_store(to + (u64)(2 * at), line_make(held->data[k], (u32)tag));
}

INLINE void lines_send_whole(const char *from, char *to, u32 bytes, struct line_share share,
                             u64 tag)
{
    NOT_UNROLLED
    for (; share.at < bytes; share.at += LINE_DEPTH * share.step) {
        struct lines_held held = lines_fetch(from, bytes, share);
        lines_put(&held, to, bytes, share, tag);
    }
}

INLINE void lines_send(const char *from, char *to, u32 bytes, struct line_share share, u64 tag)
{
    u32 whole = whole_lines(from, whole_lines(to, bytes));
    lines_send_whole(from, to, whole, share, tag);
    if (SELDOM(whole < bytes))
        lines_send_ragged(from, to, bytes, whole + share.at, share.step, tag);
}

OUT_OF_LINE void lines_receive_ragged(const char *from, char *to, u32 bytes, u32 at, u32 step,
                                      u32 tag)
{
    NOT_UNROLLED
    for (; at < bytes; at += step)
        data_store(to + at, min32(bytes - at, LINE_DATA),
                   line_await(from + (u64)(2 * at), tag, LOOK_SELDOM));
}

INLINE void lines_receive_whole(const char *from, char *to, u32 bytes, struct line_share share,
                                u32 tag)
{
    NOT_UNROLLED
    for (u32 at = share.at; at < bytes; at += LINE_DEPTH * share.step) {
        const char *lines[LINE_DEPTH];
        struct line held[LINE_DEPTH];
        u32 polls = 0, differences;
        /* A thread with fewer lines reads its first again, which spares it a branch. */
        UNROLLED
        for (u32 k = 0; k < LINE_DEPTH; k++)
            lines[k] = from + (u64)(2 * (at + k * share.step < bytes ? at + k * share.step : at));
        do {
            UNROLLED
            for (u32 k = 0; k < LINE_DEPTH; k++)
                held[k] = line_load(lines[k]);
            differences = 0;
            UNROLLED
            for (u32 k = LINE_DEPTH; k--;)
                differences |= line_differences(held[k], tag);
        } while (differences && wait_goes_on(&polls, LOOK_SELDOM));
        UNROLLED
        for (u32 k = 0; k < LINE_DEPTH; k++)
            if (at + k * share.step < bytes)
                *(any_word *)(to + (at + k * share.step)) = line_data(held[k]);
    }
}

/* A thread gets the same bytes as it would send from that buffer, so the two may be one. */
INLINE void lines_receive(const char *from, char *to, u32 bytes, struct line_share share, u32 tag)
{
    u32 whole = whole_lines(to, bytes);
    lines_receive_whole(from, to, whole, share, tag);
    if (SELDOM(whole < bytes))
        lines_receive_ragged(from, to, bytes, whole + share.at, share.step, tag);
}

/*
 * One thread does this, for a header and lines that have been read, and that their sender cannot
 * write again before a later signal.
 */
OUT_OF_LINE void lines_clean(char *header, u32 data_bytes, u32 tag)
{
    NOT_UNROLLED
    for (u32 at = 0; at < HEADER_BYTES + 2 * data_bytes; at += LINE_BYTES)
        line_store(header + at, line_make(0, tag));
    fence(0);
}
