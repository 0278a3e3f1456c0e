/* A block's reductions, which take all ranks' inputs in rank order. Only workers call these. */
#pragma once

#include "kernels/direct/move.h"

#define FOR_EACH_SUMMED_FORMAT(X)                                                                  \
    X(float32, FORMAT_FLOAT32) X(float16, FORMAT_FLOAT16) X(bfloat16, FORMAT_BFLOAT16)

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

INLINE vector sum_finish(enum format format, const struct recipe *recipe, struct parts sum)
{
    return pack_narrow(format, recipe->divisor ? parts_divide(format, recipe, sum) : sum,
                       recipe->saturate);
}

/* Sums whole packs of the line buffer, which has a chunk from each rank. */
INLINE void line_buffer_sum(enum format format, const struct device_call *call, char *output,
                            u32 bytes)
{
    struct recipe recipe = call_recipe(call, 1);
    FOR_EACH_WORKER(pack, bytes / VECTOR_BYTES) {
        const char *input = &state()->line_buffer[pack * VECTOR_BYTES];
        struct parts sum = pack_widen(format, aligned_load(input));
        NOT_UNROLLED
        for (u32 rank = 1; rank < recipe.input_count; rank++)
            sum = parts_add(format, sum, pack_widen(format, aligned_load(input += call->chunk)));
        aligned_store(output + (u64)pack * VECTOR_BYTES, sum_finish(format, &recipe, sum));
    }
}

/*
 * A zero that depends on all of a tile's loads. Sums that start from it cannot be moved among
 * those, which the assembler likes to do to save registers, and which makes them wait for each
 * other.
 */
INLINE u32 tile_arrival(const vector held[TILE_DEPTH], u32 outputs)
{
    u32 all = 0;
    UNROLLED
    for (u32 i = 0; i < TILE_DEPTH; i++)
        all |= held[i][0];
    return all & outputs / (2 * KERNEL_MAX_RANKS); /* a zero that the compiler cannot see */
}

/* A tile is TILE_DEPTH loads: of `width` inputs, and of as many packs as that leaves. */
INLINE void tile_sum(enum format format, u32 width, const struct recipe *recipe,
                     const struct operands *operands, u32 at, int left)
{
    u32 size = recipe->input_count, depth = TILE_DEPTH / width, first = 0;
    vector held[TILE_DEPTH];
    struct parts sum = {{{0}}};
    do {
        UNROLLED
        for (u32 i = 0; i < width; i++) {
            /* Volatile, since addresses that stayed in registers would push the data out. */
            const char *from = *(const char *const volatile *)&operands->inputs[first + i] + at;
            UNROLLED
            for (u32 k = 0; k < depth; k++)
                held[k * width + i] = inbox_load(from + (u64)(k * WARP_BYTES),
                                                 first + i < size && (int)(k * WARP_BYTES) < left);
        }
        u32 zero = tile_arrival(held, recipe->output_count);
        UNROLLED
        for (u32 k = 0; k < depth; k++) {
            held[k * width] |= zero;
            UNROLLED
            for (u32 i = 0; i < width; i++) {
                struct parts value = pack_widen(format, held[k * width + i]);
                if (first + i < size)
                    sum = first + i ? parts_add(format, sum, value) : value;
            }
            if (depth > 1)
                held[k] = sum_finish(format, recipe, sum);
        }
    } while (depth == 1 && (first += width) < size);
    if (depth == 1)
        held[0] = sum_finish(format, recipe, sum);
    u32 own = state()->schedule.has_own_output;
    UNROLLED
    for (u32 k = 0; k < depth; k++)
        buffer_store((char *)operands->outputs[0] + at + (u64)(k * WARP_BYTES), held[k],
                     own && (int)(k * WARP_BYTES) < left);
    NOT_UNROLLED
    for (u32 i = own; i < recipe->output_count; i++) {
        UNROLLED
        for (u32 k = 0; k < depth; k++)
            inbox_store((char *)operands->outputs[i] + at + (u64)(k * WARP_BYTES), held[k],
                        (int)(k * WARP_BYTES) < left);
    }
}

INLINE void tiles_sum(enum format format, u32 width, const struct recipe *recipe,
                      const struct operands *operands, u32 bytes)
{
    u32 tile = TILE_BYTES / width;
    NOT_UNROLLED
    for (u32 at = THREAD_INDEX / WARP * tile + THREAD_INDEX % WARP * VECTOR_BYTES; at < bytes;
         at += WORKERS / WARP * tile)
        tile_sum(format, width, recipe, operands, at, (int)(bytes - at));
}

/* Sums whole, aligned packs. */
INLINE void bulk_sum(enum format format, const struct device_call *call,
                     const struct operands *operands, u32 bytes)
{
    struct recipe recipe = call_recipe(call, state()->schedule.outputs);
    if (recipe.input_count <= 2)
        tiles_sum(format, 2, &recipe, operands, bytes);
    else if (recipe.input_count <= 4)
        tiles_sum(format, 4, &recipe, operands, bytes);
    else
        tiles_sum(format, TILE_DEPTH, &recipe, operands, bytes);
}

#define DEFINE_BULK_SUM(name, format)                                                              \
    OUT_OF_LINE void bulk_sum_##name(u32 turn, u32 bytes)                                          \
    {                                                                                              \
        bulk_sum(format, current_call(), &state()->operands[turn], bytes);                         \
    }
FOR_EACH_SUMMED_FORMAT(DEFINE_BULK_SUM)

/* Any reduction of operands[turn], from byte `start` on. */
#define DEFINE_FOLD(name, format)                                                                  \
    OUT_OF_LINE void fold_##name(u32 turn, u32 start, u32 bytes)                                   \
    {                                                                                              \
        const struct block_state *s = state();                                                     \
        struct fold fold = {call_recipe(current_call(), s->schedule.outputs),                      \
                            s->operands[turn].inputs, s->operands[turn].outputs, s->heard[0]};     \
        FOR_EACH_WORKER(pack, (bytes - start + VECTOR_BYTES - 1) / VECTOR_BYTES) {                 \
            u32 at = start + pack * VECTOR_BYTES;                                                  \
            fold_pack(format, &fold, at / format_size(format),                                     \
                      min32(bytes - at, VECTOR_BYTES) / format_size(format));                      \
        }                                                                                          \
    }
FOR_EACH_FORMAT(DEFINE_FOLD)

OUT_OF_LINE void block_fold(u32 turn, u32 start, u32 bytes)
{
#define FOLD_IF(name, which)                                                                       \
    if (current_call()->format == (which))                                                         \
        fold_##name(turn, start, bytes);
    FOR_EACH_FORMAT(FOLD_IF)
}
