/*
 * A device plan's copies and reductions. Few threads must keep the memory bus full, so each has
 * several packs in flight. Short moves leave threads over, which go on to the next at once.
 */
#pragma once

#include "kernels/gpu/memory.h"

#define COPY_DEPTH 8
#define MOST_SUM_DEPTH 4
/* So many threads in a row take packs in a row. */
#define COLUMN_GROUP 32

struct block_threads {
    u32 count;
    u32 place; /* of this thread: 0 is next in line for work */
};

INLINE void threads_rotate(struct block_threads *threads, u32 busy)
{
    threads->place = (threads->place + threads->count - busy % threads->count) % threads->count;
}

/* Column c holds packs c, c + columns and so on. */
INLINE u32 columns_for(u32 packs, u32 depth)
{
    return (packs + depth * COLUMN_GROUP - 1) / (depth * COLUMN_GROUP) * COLUMN_GROUP;
}

INLINE _Bool fold_is_aligned(const struct fold *fold)
{
    u64 bits = 0;
    NOT_UNROLLED
    for (u32 i = 0; i < fold->recipe.input_count; i++)
        bits |= (u64)fold->inputs[i];
    NOT_UNROLLED
    for (u32 i = 0; i < fold->recipe.output_count; i++)
        bits |= (u64)fold->outputs[i];
    return bits % VECTOR_BYTES == 0;
}

/* These two take whole, aligned packs. */
INLINE void threads_copy_packs(struct block_threads *threads, char *to, const char *from, u32 packs)
{
    u32 columns = columns_for(packs, COPY_DEPTH), end = packs * VECTOR_BYTES;
    u32 stride = columns * VECTOR_BYTES;
    NOT_UNROLLED
    for (u32 at = threads->place * VECTOR_BYTES; at < stride; at += threads->count * VECTOR_BYTES) {
        vector held[COPY_DEPTH] = {{0}};
        UNROLLED
        for (u32 k = 0; k < COPY_DEPTH; k++)
            if (at + k * stride < end)
                held[k] = aligned_load(from + (at + k * stride));
        UNROLLED
        for (u32 k = 0; k < COPY_DEPTH; k++)
            if (at + k * stride < end)
                aligned_store(to + (at + k * stride), held[k]);
    }
    threads_rotate(threads, columns);
}

/* What the registers allow. */
INLINE u32 sum_depth(enum format format)
{
    return MOST_SUM_DEPTH / format_parts(format);
}

INLINE void column_read(vector *held, u32 depth, const char *base, u32 at, u32 stride, u32 end)
{
    UNROLLED
    for (u32 k = 0; k < depth; k++)
        held[k] = at + k * stride < end ? aligned_load(base + (at + k * stride)) : (vector){0};
}

INLINE void column_sum(enum format format, const struct fold *fold, u32 at, u32 stride, u32 end)
{
    const struct recipe *recipe = &fold->recipe;
    u32 depth = sum_depth(format);
    vector first[MOST_SUM_DEPTH], held[MOST_SUM_DEPTH];
    struct parts sums[MOST_SUM_DEPTH];
    column_read(first, depth, fold->inputs[0], at, stride, end);
    column_read(held, depth, fold->inputs[1], at, stride, end);
    UNROLLED
    for (u32 k = 0; k < depth; k++)
        sums[k] = parts_add(format, pack_widen(format, first[k]), pack_widen(format, held[k]));
    NOT_UNROLLED
    for (u32 i = 2; i < recipe->input_count; i++) {
        column_read(held, depth, fold->inputs[i], at, stride, end);
        UNROLLED
        for (u32 k = 0; k < depth; k++)
            sums[k] = parts_add(format, sums[k], pack_widen(format, held[k]));
    }
    UNROLLED
    for (u32 k = 0; k < depth; k++)
        held[k] =
            pack_narrow(format, recipe->divisor ? parts_divide(format, recipe, sums[k]) : sums[k],
                        recipe->saturate);
    NOT_UNROLLED
    for (u32 i = 0; i < recipe->output_count; i++) {
        UNROLLED
        for (u32 k = 0; k < depth; k++)
            if (at + k * stride < end)
                aligned_store((char *)fold->outputs[i] + (at + k * stride), held[k]);
    }
}

INLINE void threads_sum_packs(struct block_threads *threads, enum format format,
                              const struct fold *fold, u32 packs)
{
    u32 columns = columns_for(packs, sum_depth(format));
    NOT_UNROLLED
    for (u32 column = threads->place; column < columns; column += threads->count)
        column_sum(format, fold, column * VECTOR_BYTES, columns * VECTOR_BYTES,
                   packs * VECTOR_BYTES);
    threads_rotate(threads, columns);
}

INLINE void threads_copy(struct block_threads *threads, char *to, const char *from, u32 bytes)
{
    u32 quick = ((u64)to | (u64)from) % VECTOR_BYTES ? 0 : bytes / VECTOR_BYTES;
    threads_copy_packs(threads, to, from, quick);
    NOT_UNROLLED
    for (u32 at = (quick + threads->place) * VECTOR_BYTES; at < bytes;
         at += threads->count * VECTOR_BYTES) {
        u32 length = bytes - at < VECTOR_BYTES ? bytes - at : VECTOR_BYTES;
        pack_store(to + at, length, pack_load(from + at, length), 0);
    }
}

INLINE void threads_reduce(struct block_threads *threads, enum format format,
                           const struct fold *fold, u32 count)
{
    u32 elements = VECTOR_BYTES / format_size(format), quick = 0;
    if (format_has_long_sums(format) && fold->recipe.operation == OPERATION_SUM &&
        fold->recipe.input_count >= 2 && fold_is_aligned(fold)) {
        quick = count / elements;
        threads_sum_packs(threads, format, fold, quick);
    }
    NOT_UNROLLED
    for (u32 first = (quick + threads->place) * elements; first < count;
         first += threads->count * elements)
        fold_pack(format, fold, first, count - first < elements ? count - first : elements);
}
