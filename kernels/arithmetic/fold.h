/* Any job, one pack at a time: the general path of every CPU variant and of the GPU kernels. */
#pragma once

#include "kernels/arithmetic/arithmetic.h"

struct fold {
    struct recipe recipe;
    const void *const *inputs;
    void *const *outputs;
    const u64 *factors;
};

/*
 * Each kind of processor defines these. They touch exactly the given bytes, from 1 to VECTOR_BYTES
 * at any alignment; a load leaves the other lanes zero.
 */
INLINE vector pack_load(const char *address, unsigned bytes);
INLINE void pack_store(char *address, unsigned bytes, vector pack, _Bool streaming);

/* How many bytes of count float32 elements fall in their k-th vector, which holds at least one. */
INLINE unsigned wide_bytes(unsigned count, unsigned k)
{
    unsigned left = count - k * LANES;
    return 4 * (left < LANES ? left : LANES);
}

INLINE struct parts fold_read(enum format format, const struct fold *fold, u32 input, u64 first,
                              unsigned count)
{
    const char *base = fold->inputs[input];
    unsigned size = format_size(format);
    if (!format_is_narrow(format) || !fold->recipe.wide_inputs)
        return pack_widen(format, pack_load(base + first * size, count * size));

    struct parts parts = {{{0}}};
    UNROLLED
    for (unsigned k = 0; k < format_parts(format); k++)
        if (k * LANES < count)
            parts.part[k] = pack_load(base + 4 * (first + (u64)k * LANES), wide_bytes(count, k));
    return parts_from_memory_order(format, parts);
}

INLINE void fold_store(const struct fold *fold, u64 offset, unsigned bytes, vector pack)
{
    NOT_UNROLLED
    for (u32 i = 0; i < fold->recipe.output_count; i++)
        pack_store((char *)fold->outputs[i] + offset, bytes, pack, fold->recipe.streaming);
}

INLINE void fold_write(enum format format, const struct fold *fold, u64 first, unsigned count,
                       struct parts result)
{
    unsigned size = format_size(format);
    if (!format_is_narrow(format) || !fold->recipe.wide_outputs) {
        vector pack = pack_narrow(format, result, fold->recipe.saturate);
        fold_store(fold, first * size, count * size, pack);
        return;
    }

    result = parts_to_memory_order(format, result);
    UNROLLED
    for (unsigned k = 0; k < format_parts(format); k++)
        if (k * LANES < count)
            fold_store(fold, 4 * (first + (u64)k * LANES), wide_bytes(count, k), result.part[k]);
}

/* Computes count elements from first on, a pack at most. Reads all inputs before it writes. */
INLINE void fold_pack(enum format format, const struct fold *fold, u64 first, unsigned count)
{
    const struct recipe *recipe = &fold->recipe;
    struct parts result = {{{0}}};
    NOT_UNROLLED
    for (u32 i = 0; i < recipe->input_count; i++) {
        struct parts value = fold_read(format, fold, i, first, count);
        if (recipe->has_factors)
            value = parts_scale(format, value, fold->factors[i]);
        result = i ? parts_combine(format, recipe, result, value) : value;
    }
    if (recipe->divisor)
        result = parts_divide(format, recipe, result);
    fold_write(format, fold, first, count, result);
}
