/*
 * A block's bulk copies. Few threads must keep the links busy, so each has several
 * packs in flight. The work is cut into tiles, which the block's warps take in turn.
 */
#pragma once

#include "kernels/direct/state.h"

#define WARP_BYTES (WARP * VECTOR_BYTES)
#define TILE_DEPTH 8
#define TILE_BYTES (TILE_DEPTH * WARP_BYTES)

// NOLINTBEGIN(bugprone-branch-clone): only on NVIDIA do these accesses differ
/* Takes whole, aligned packs. */
INLINE void tile_copy(const char *from, char *to, u32 bytes, _Bool to_inbox)
{
    u32 at = THREAD_INDEX % WARP * VECTOR_BYTES;
    int left = (int)(bytes - at);
    vector held[TILE_DEPTH];
    from += at;
    to += at;
    UNROLLED
    for (int k = 0; k < TILE_BYTES; k += WARP_BYTES)
        held[k / WARP_BYTES] =
            to_inbox ? buffer_load(from + k, k < left) : inbox_load(from + k, k < left);
    UNROLLED
    for (int k = 0; k < TILE_BYTES; k += WARP_BYTES) {
        if (to_inbox)
            inbox_store(to + k, held[k / WARP_BYTES], k < left);
        else
            buffer_store(to + k, held[k / WARP_BYTES], k < left);
    }
}
// NOLINTEND(bugprone-branch-clone)

/* An inbox is aligned, and has room for a whole last pack. */
OUT_OF_LINE void tile_copy_ragged(const char *from, char *to, u32 bytes, _Bool to_inbox)
{
    NOT_UNROLLED
    for (u32 at = THREAD_INDEX % WARP * VECTOR_BYTES; at < bytes; at += WARP_BYTES) {
        vector pack = pack_load(from + at, min32(bytes - at, VECTOR_BYTES));
        if (to_inbox)
            inbox_store(to + at, pack, 1);
        else
            pack_store(to + at, min32(bytes - at, VECTOR_BYTES), pack, 0);
    }
}

/* How far a round's chunk lies from the first. */
INLINE u64 round_offset(u32 round, _Bool in_inbox)
{
    const struct schedule *schedule = &state()->schedule;
    return in_inbox ? (u64)(((u32)schedule->first + round) % BULK_SLOTS * schedule->slot_stride)
                    : (u64)round * schedule->stride;
}

/* The workers copy a step's chunks on `count` routes. Tiles go to the warps from the last down. */
OUT_OF_LINE void block_copy(u32 first, u32 count, u32 step, u32 chunk)
{
    u32 tiles = count * ((chunk + TILE_BYTES - 1) / TILE_BYTES);
    NOT_UNROLLED
    for (u32 tile = (WORKERS - 1 - THREAD_INDEX) / WARP; tile < tiles; tile += WORKERS / WARP) {
        const struct route *route = &state()->routes[first + tile % count];
        u32 round = step - route->lag, at = tile / count * TILE_BYTES;
        u32 bytes =
            bytes_within(route->bytes, round_offset(round, 0) + at, min32(chunk - at, TILE_BYTES));
        const char *from = route->from + round_offset(round, route->from_inbox) + at;
        char *to = route->to + round_offset(round, route->to_inbox) + at;
        u32 quick = ((u64)from | (u64)to) % VECTOR_BYTES ? 0 : bytes - bytes % VECTOR_BYTES;
        if (route->to_inbox)
            tile_copy(from, to, quick, 1);
        else
            tile_copy(from, to, quick, 0);
        if (SELDOM(quick < bytes))
            tile_copy_ragged(from + quick, to + quick, bytes - quick, route->to_inbox);
    }
}
