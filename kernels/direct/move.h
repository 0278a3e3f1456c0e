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

/* Of the channel's chunk of that number, from its first slot. */
INLINE u32 slot_offset(u64 number)
{
    return (u32)number % BULK_SLOTS * 2 * state()->table.layout.chunk;
}

/* How far a round's chunk lies from the first: in this rank's buffers, or where peers meet it. */
INLINE u64 round_offset(u32 round, _Bool is_own)
{
    const struct schedule *schedule = &state()->schedule;
    return is_own || schedule->is_zero_copy ? (u64)round * schedule->stride
                                            : slot_offset(schedule->first + round);
}

/* --- Setting a step out --- */

INLINE struct leg leg_of(struct route route, u64 own_offset, u64 peer_offset, u32 chunk)
{
    u32 bytes = bytes_within(route.bytes, own_offset, chunk);
    return (struct leg){route.from + (route.from_own ? own_offset : peer_offset),
                        route.to ? route.to + own_offset : 0,
                        peer_offset,
                        route.targets,
                        route.is_aligned ? bytes - bytes % VECTOR_BYTES : 0,
                        bytes,
                        route.from_own};
}

INLINE void step_count_tiles(struct bulk_step *step, u32 leg_count, u32 chunk)
{
    step->tiles = leg_count * ((chunk + TILE_BYTES - 1) / TILE_BYTES);
    step->leg_count = leg_count;
    step->reciprocal = leg_count ? ((1U << 31) - 1) / leg_count + 1 : 0;
}

/* The loggers set out the copies of `count` routes. Steps use two buffers in turn. */
INLINE void copies_advance(u32 number, u32 first, u32 count)
{
    struct block_state *s = state();
    struct bulk_step *step = &s->steps[number % 2];
    FOR_EACH_LOGGER(i, count) {
        struct route route = s->routes[first + i];
        u32 round = number - route.lag;
        step->legs[i] =
            leg_of(route, round_offset(round, 1), round_offset(round, 0), s->schedule.chunk);
    }
    FOR_EACH_LOGGER(one, 1)
        step_count_tiles(step, count, s->schedule.chunk);
}

/* --- Copying --- */

INLINE char *leg_target(const struct leg *leg, u32 rest)
{
    return state()->targets[__builtin_ctz(rest)] + leg->offset;
}

INLINE void tile_copy(const struct leg *leg, u32 at, int left, _Bool from_own)
{
    struct tile tile = tile_load(leg->from + at, left, from_own);
    NOT_UNROLLED
    for (u32 rest = leg->targets; rest; rest &= rest - 1)
        tile_store(leg_target(leg, rest) + at, &tile, left, 0);
    if (leg->to)
        tile_store(leg->to + at, &tile, left, 1);
}

OUT_OF_LINE void packs_copy(const struct leg *leg, u32 start, u32 end)
{
    NOT_UNROLLED
    for (u32 at = start + THREAD_INDEX % WARP * VECTOR_BYTES; at < end; at += WARP_BYTES) {
        u32 size = min32(end - at, VECTOR_BYTES);
        vector pack = pack_load(leg->from + at, size);
        NOT_UNROLLED
        for (u32 rest = leg->targets; rest; rest &= rest - 1)
            pack_store(leg_target(leg, rest) + at, size, pack, 0);
        if (leg->to)
            pack_store(leg->to + at, size, pack, 0);
    }
}

/* For a tile that is short or misaligned. */
OUT_OF_LINE void tile_copy_part(u32 turn, u32 which, u32 start)
{
    const struct leg *leg = &state()->steps[turn].legs[which];
    u32 at = start + THREAD_INDEX % WARP * VECTOR_BYTES, aligned = leg->aligned_bytes;
    if (start < aligned)
        tile_copy(leg, at, (int)(aligned - at), 0);
    if (SELDOM(aligned < leg->bytes))
        packs_copy(leg, start < aligned ? aligned : start, min32(leg->bytes, start + TILE_BYTES));
}

/* The workers make a step's copies. Tiles go to the warps from the last down. */
OUT_OF_LINE void block_copy(u32 turn)
{
    const struct bulk_step *step = &state()->steps[turn];
    NOT_UNROLLED
    for (u32 tile = (WORKERS - 1 - THREAD_INDEX) / WARP; tile < step->tiles; tile += WARPS) {
        u32 place = (u32)((u64)tile * step->reciprocal >> 31), start = place * TILE_BYTES;
        u32 which = tile - place * step->leg_count;
        const struct leg *leg = &step->legs[which];
        u32 at = start + THREAD_INDEX % WARP * VECTOR_BYTES;
        _Bool is_whole = start + TILE_BYTES <= leg->aligned_bytes;
        if (is_whole && leg->from_own)
            tile_copy(leg, at, TILE_BYTES, 1);
        else if (is_whole)
            tile_copy(leg, at, TILE_BYTES, 0);
        else if (start < leg->bytes)
            tile_copy_part(turn, which, start);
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
