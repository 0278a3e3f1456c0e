/* Sending headers, and comparing them with the rank's own. Each thread takes one word. */
#pragma once

#include "kernels/direct/lines.h"

/* A replay takes the count of refused calls from the host, since that changes after the capture. */
INLINE u64 header_refreshed(u32 flags, u32 refused, u32 word, u64 value)
{
    u64 fresh = (u32)value | (u64)refused << 32;
    return word == HEADER_REFUSED && flags & BATCH_CAPTURED ? fresh : value;
}

INLINE u64 header_word(u32 word)
{
    return header_refreshed(state()->batch.flags, state()->queue.refused, word,
                            current_call()->header[word]);
}

INLINE u64 call_seq(u32 index)
{
    return state()->queue.host_calls + state()->queue.calls + index + 1;
}

INLINE void header_send(char *header, u32 word, u32 tag, u64 value)
{
    line_store(header + (u64)word * LINE_BYTES, line_make(value, tag));
}

/* The daemon hears of it from the rank's progress thread, and fails the communicator. */
OUT_OF_LINE void header_differs(u32 index, u32 peer, const char *header, u32 tag, u64 own_count)
{
    struct block_state *s = state();
    struct kernel_mismatch *mismatch = &s->table.log->mismatch;
    if (block_has_failed())
        return;
    if (!RELAXED_ADD(&s->batch.comm->has_mismatch, 1)) {
        NOT_UNROLLED
        for (u32 word = 0; word < HEADER_EXTRA; word++) {
            mismatch->own[word] = word ? header_word(word) : own_count;
            mismatch->theirs[word] = line_await(header + (u64)word * LINE_BYTES, tag, LOOK_OFTEN);
        }
        mismatch->seq = call_seq(index);
        mismatch->op_queue = s->batch.op_queue;
        fence(0);
        RELAXED_STORE(&mismatch->found, peer + 1);
    }
    wait_for_release();
}

/* `count` replaces the signature's own. */
INLINE void header_receive(u32 index, u32 peer, const char *header, u32 word, u32 tag, u64 count)
{
    u64 expected = word == HEADER_COUNT ? count : header_word(word);
    u64 value = line_await(header + (u64)word * LINE_BYTES, tag, LOOK_OFTEN);
    if (word >= HEADER_EXTRA)
        state()->heard[word - HEADER_EXTRA][peer] = value;
    else if (SELDOM(value != expected))
        header_differs(index, peer, header, tag, count);
}
