/*
 * A block's bulk copies and reductions. Few threads must keep the links busy, so each has several
 * packs in flight. The work is cut into tiles, which the block's warps take in turn.
 */
#pragma once

#include "kernels/direct/state.h"

#define WARP_BYTES (WARP * VECTOR_BYTES)
#define COPY_DEPTH 8
#define COPY_TILE (COPY_DEPTH * WARP_BYTES)
/* A sum has so many packs of so many inputs in flight. */
#define SUM_DEPTH 2
#define SUM_WIDTH 4
#define SUM_TILE (SUM_DEPTH * WARP_BYTES)

/* Takes whole, aligned packs. */
INLINE void tile_copy(const char *from, char *to, u32 bytes, _Bool to_inbox)
{
    u32 at = THREAD_INDEX % WARP * VECTOR_BYTES;
    int left = (int)(bytes - at);
    vector held[COPY_DEPTH] = {{0}};
    from += at;
    to += at;
    UNROLLED
    for (int k = 0; k < COPY_TILE; k += WARP_BYTES)
        if (k < left)
            held[k / WARP_BYTES] = to_inbox ? bulk_load(from + k) : inbox_load(from + k);
    UNROLLED
    for (int k = 0; k < COPY_TILE; k += WARP_BYTES) {
        if (k < left && to_inbox)
            inbox_store(to + k, held[k / WARP_BYTES]);
        else if (k < left)
            bulk_store(to + k, held[k / WARP_BYTES]);
    }
}

/* An inbox is aligned, and has room for a whole last pack. */
OUT_OF_LINE void tile_copy_ragged(const struct copy *copy, u32 first, u32 end)
{
    NOT_UNROLLED
    for (u32 at = first + THREAD_INDEX % WARP * VECTOR_BYTES; at < end; at += WARP_BYTES) {
        u32 bytes = min32(end - at, VECTOR_BYTES);
        vector pack = pack_load(copy->from + at, bytes);
        if (copy->to_inbox)
            inbox_store(copy->to + at, pack);
        else
            pack_store(copy->to + at, bytes, pack, 0);
    }
}

/* Carries out the first copies, of at most `most` bytes each. Returns the warp next in line. */
OUT_OF_LINE u32 block_copy(u32 count, u32 most)
{
    const struct copy *copies = state()->copies;
    u32 warps = state()->threads / WARP, tiles = count * ((most + COPY_TILE - 1) / COPY_TILE);
    NOT_UNROLLED
    for (u32 tile = THREAD_INDEX / WARP; tile < tiles; tile += warps) {
        const struct copy *copy = &copies[tile % count];
        u32 at = tile / count * COPY_TILE, bytes = bytes_within(copy->bytes, at, COPY_TILE);
        const char *from = copy->from + at;
        char *to = copy->to + at;
        u32 quick = ((u64)from | (u64)to) % VECTOR_BYTES ? 0 : bytes - bytes % VECTOR_BYTES;
        if (copy->to_inbox)
            tile_copy(from, to, quick, 1);
        else
            tile_copy(from, to, quick, 0);
        if (quick < bytes)
            tile_copy_ragged(copy, at + quick, at + bytes);
    }
    return tiles % warps;
}

INLINE struct recipe call_recipe(const struct device_call *call, u32 outputs)
{
    u32 size = state()->table.layout.size;
    return (struct recipe){.input_count = size,
                           .output_count = outputs,
                           .divisor = call->flags & CALL_AVERAGES ? size : 0,
                           .operation = call->operation,
                           .is_signed = call->flags & CALL_SIGNED,
                           .has_factors = call->flags & CALL_HAS_FACTOR,
                           .saturate = call->flags & CALL_SATURATES};
}

INLINE void tile_sum(enum format format, const struct recipe *recipe, struct reduction reduction,
                     u32 at, u32 end)
{
    const struct block_state *s = state();
    struct parts sums[SUM_DEPTH] = {{{{0}}}};
    NOT_UNROLLED
    for (u32 first = 0; first < recipe->input_count; first += SUM_WIDTH) {
        vector held[SUM_WIDTH][SUM_DEPTH];
        UNROLLED
        for (u32 i = 0; i < SUM_WIDTH; i++) {
            UNROLLED
            for (u32 k = 0; k < SUM_DEPTH; k++) {
                u32 offset = at + k * WARP_BYTES;
                held[i][k] = first + i < recipe->input_count && offset < end
                                 ? inbox_load((const char *)s->inputs[first + i] + offset)
                                 : (vector){0};
            }
        }
        UNROLLED
        for (u32 i = 0; i < SUM_WIDTH; i++) {
            UNROLLED
            for (u32 k = 0; k < SUM_DEPTH; k++) {
                struct parts value = pack_widen(format, held[i][k]);
                if (first + i < recipe->input_count)
                    sums[k] = first + i ? parts_add(format, sums[k], value) : value;
            }
        }
    }
    UNROLLED
    for (u32 k = 0; k < SUM_DEPTH; k++) {
        u32 offset = at + k * WARP_BYTES;
        vector pack =
            pack_narrow(format, recipe->divisor ? parts_divide(format, recipe, sums[k]) : sums[k],
                        recipe->saturate);
        if (offset < end && reduction.has_own_output)
            bulk_store((char *)s->outputs[0] + offset, pack);
        NOT_UNROLLED
        for (u32 i = reduction.has_own_output; offset < end && i < reduction.outputs; i++)
            inbox_store((char *)s->outputs[i] + offset, pack);
    }
}

/* Only the rank's own input and output can be misaligned. */
INLINE _Bool reduction_is_aligned(void)
{
    const struct block_state *s = state();
    return ((u64)s->inputs[s->table.rank] | (u64)s->outputs[0]) % VECTOR_BYTES == 0;
}

INLINE void block_reduce_as(enum format format, const struct device_call *call,
                            struct reduction reduction)
{
    const struct block_state *s = state();
    struct fold fold = {call_recipe(call, reduction.outputs), s->inputs, s->outputs, s->extras};
    u32 threads = s->threads, quick = 0;
    u32 place = (THREAD_INDEX + threads - reduction.first_warp * WARP) % threads;
    if (format_has_long_sums(format) && reduction.is_bulk && recipe_is_plain_sum(&fold.recipe) &&
        reduction_is_aligned()) {
        quick = reduction.bytes - reduction.bytes % VECTOR_BYTES;
        NOT_UNROLLED
        for (u32 at = place / WARP * SUM_TILE; at < quick; at += threads / WARP * SUM_TILE)
            tile_sum(format, &fold.recipe, reduction, at + place % WARP * VECTOR_BYTES, quick);
    }
    NOT_UNROLLED
    for (u32 at = quick + place * VECTOR_BYTES; at < reduction.bytes; at += threads * VECTOR_BYTES)
        fold_pack(format, &fold, at / format_size(format),
                  min32(reduction.bytes - at, VECTOR_BYTES) / format_size(format));
}

#define DEFINE_BLOCK_REDUCE(name, format)                                                          \
    OUT_OF_LINE void block_reduce_##name(u32 index, struct reduction reduction)                    \
    {                                                                                              \
        block_reduce_as(format, batch_call(index), reduction);                                     \
    }
FOR_EACH_FORMAT(DEFINE_BLOCK_REDUCE)

/* Reduces all ranks' inputs, in rank order, for the batch's call of that index. */
INLINE void block_reduce(u32 index, struct reduction reduction)
{
#define BLOCK_REDUCE_CASE(name, format)                                                            \
    case format:                                                                                   \
        block_reduce_##name(index, reduction);                                                     \
        break;
    switch (batch_call(index)->format) {
        FOR_EACH_FORMAT(BLOCK_REDUCE_CASE)
    default:
        break;
    }
}
