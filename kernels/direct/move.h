/*
 * A block's bulk copies. Few threads must keep the links busy, so each has several
 * packs in flight. The work is cut into tiles, which the block's warps take in turn.
 */
#pragma once

#include "kernels/direct/state.h"

#define WARPS (WORKERS / WARP)
#define WARP_BYTES (WARP * VECTOR_BYTES)
#define TILE_DEPTH 8
#define TILE_BYTES (TILE_DEPTH * WARP_BYTES)

/* A thread's part. */
struct tile {
    vector packs[TILE_DEPTH];
};

// NOLINTBEGIN(bugprone-branch-clone): only on NVIDIA do these accesses differ
/* These two take whole, aligned packs, of which so many bytes are `left`. */
INLINE struct tile tile_load(const char *from, int left, _Bool is_own)
{
    struct tile tile;
    UNROLLED
    for (int k = 0; k < TILE_BYTES; k += WARP_BYTES)
        tile.packs[k / WARP_BYTES] =
            is_own ? buffer_load(from + k, k < left) : inbox_load(from + k, k < left);
    return tile;
}

INLINE void tile_store(char *to, const struct tile *tile, int left, _Bool is_own)
{
    UNROLLED
    for (int k = 0; k < TILE_BYTES; k += WARP_BYTES) {
        if (is_own)
            buffer_store(to + k, tile->packs[k / WARP_BYTES], k < left);
        else
            inbox_store(to + k, tile->packs[k / WARP_BYTES], k < left);
    }
}
// NOLINTEND(bugprone-branch-clone)

/* How far a round's chunk lies from the first: in this rank's buffers, or where peers meet it. */
INLINE u64 round_offset(u32 round, _Bool is_own)
{
    const struct schedule *schedule = &state()->schedule;
    return is_own || schedule->is_zero_copy
               ? (u64)round * schedule->stride
               : (u64)(((u32)schedule->first + round) % BULK_SLOTS * schedule->slot_stride);
}

/* A route's chunk in one round. */
struct chunk_route {
    const char *from;
    char *to;
    u64 offset; /* in the targets */
    u32 targets;
};

INLINE struct chunk_route route_in_round(const struct route *route, u32 round)
{
    return (struct chunk_route){route->from + round_offset(round, route->from_own),
                                route->to ? route->to + round_offset(round, 1) : 0,
                                round_offset(round, 0), route->targets};
}

INLINE char *route_target(const struct chunk_route *route, u32 rest)
{
    return state()->targets[__builtin_ctz(rest)] + route->offset;
}

/* The warp's tiles from `at` on. */
INLINE void tiles_copy(struct chunk_route route, u32 at, u32 bytes, _Bool from_own)
{
    NOT_UNROLLED
    for (at += THREAD_INDEX % WARP * VECTOR_BYTES; at < bytes; at += WARPS * TILE_BYTES) {
        int left = (int)(bytes - at);
        struct tile tile = tile_load(route.from + at, left, from_own);
        NOT_UNROLLED
        for (u32 rest = route.targets; rest; rest &= rest - 1)
            tile_store(route_target(&route, rest) + at, &tile, left, 0);
        if (route.to)
            tile_store(route.to + at, &tile, left, 1);
    }
}

/* The same at any alignment, but nothing before `start`. */
OUT_OF_LINE void tiles_copy_ragged(const struct route *whole, u32 round, u32 tile, u32 start,
                                   u32 bytes)
{
    struct chunk_route route = route_in_round(whole, round);
    NOT_UNROLLED
    for (; tile < bytes; tile += WARPS * TILE_BYTES) {
        NOT_UNROLLED
        for (u32 at = (tile < start ? start : tile) + THREAD_INDEX % WARP * VECTOR_BYTES;
             at < min32(bytes, tile + TILE_BYTES); at += WARP_BYTES) {
            u32 size = min32(bytes - at, VECTOR_BYTES);
            vector pack = pack_load(route.from + at, size);
            NOT_UNROLLED
            for (u32 rest = route.targets; rest; rest &= rest - 1)
                pack_store(route_target(&route, rest) + at, size, pack, 0);
            if (route.to)
                pack_store(route.to + at, size, pack, 0);
        }
    }
}

/* The workers copy a step's chunks on `count` routes. Tiles go to the warps from the last down. */
OUT_OF_LINE void block_copy(u32 first, u32 count, u32 step, u32 chunk)
{
    u32 each = (chunk + TILE_BYTES - 1) / TILE_BYTES;
    NOT_UNROLLED
    for (u32 tile = (WORKERS - 1 - THREAD_INDEX) / WARP; tile < count * each;) {
        const struct route *whole = &state()->routes[first + tile / each];
        u32 round = step - whole->lag, place = tile % each;
        u32 bytes = bytes_within(whole->bytes, round_offset(round, 1), chunk);
        u32 quick = whole->is_aligned ? bytes - bytes % VECTOR_BYTES : 0;
        tile += (each - place + WARPS - 1) / WARPS * WARPS;
        if (whole->from_own)
            tiles_copy(route_in_round(whole, round), place * TILE_BYTES, quick, 1);
        else
            tiles_copy(route_in_round(whole, round), place * TILE_BYTES, quick, 0);
        if (SELDOM(quick < bytes))
            tiles_copy_ragged(whole, round, place * TILE_BYTES, quick, bytes);
    }
}

/* An output that is the input in place may be read-only. Inboxes are aligned. */
INLINE struct route route_make(const char *from, char *to, u32 targets, u64 bytes, _Bool from_own)
{
    to = to == from ? 0 : to;
    return (struct route){from,
                          to,
                          to || targets ? bytes : 0,
                          targets,
                          0,
                          from_own,
                          ((u64)from | (u64)to) % VECTOR_BYTES == 0};
}
