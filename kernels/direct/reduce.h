/* A block's reductions, which take all ranks' inputs in rank order. Only workers call these. */
#pragma once

#include "kernels/direct/move.h"
#include "kernels/direct/segments.h"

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

/* A reduction's recipe, in one register. */
struct fold_job {
    u8 inputs, outputs;
    u8 arithmetic; /* see enum step_arithmetic */
    u8 unused;
};

INLINE struct recipe job_recipe_of(struct fold_job job)
{
    const struct device_call *call = current_call();
    return (struct recipe){
        .input_count = job.inputs,
        .output_count = job.outputs,
        .divisor = job.arithmetic & ARITHMETIC_DIVIDES ? state()->table.layout.ranks : 0,
        .operation = call->operation,
        .is_signed = call->flags & CALL_SIGNED,
        .has_factors = job.arithmetic & ARITHMETIC_FACTORS,
        .wide_inputs = job.arithmetic & ARITHMETIC_WIDE_INPUTS,
        .wide_outputs = job.arithmetic & ARITHMETIC_WIDE_OUTPUTS,
        .saturate = job.arithmetic & ARITHMETIC_SATURATES};
}

/* Any reduction: a thread's packs, from byte `at` of the elements on, and every `step` bytes. */
#define DEFINE_FOLD(name, format)                                                                  \
    OUT_OF_LINE void fold_##name(const struct operands *operands, struct fold_job job, u32 at,     \
                                 u32 step, u32 bytes)                                              \
    {                                                                                              \
        struct fold fold = {job_recipe_of(job), operands->inputs, operands->outputs,               \
                            state()->heard[0]};                                                    \
        NOT_UNROLLED                                                                               \
        for (; at < bytes; at += step)                                                             \
            fold_pack(format, &fold, at / format_size(format),                                     \
                      min32(bytes - at, VECTOR_BYTES) / format_size(format));                      \
    }
FOR_EACH_FORMAT(DEFINE_FOLD)

OUT_OF_LINE void packs_fold(const struct operands *operands, struct fold_job job, u32 at, u32 step,
                            u32 bytes){
#define FOLD_IF(name, which)                                                                       \
    if (current_call()->format == (which))                                                         \
        fold_##name(operands, job, at, step, bytes);
    FOR_EACH_FORMAT(FOLD_IF)}

/* Reduces operands[turn], which are all ranks' inputs, from byte `start` on. */
OUT_OF_LINE void block_fold(u32 turn, u32 start, u32 bytes)
{
    const struct block_state *s = state();
    u32 flags = current_call()->flags;
    struct fold_job job = {(u8)s->table.layout.size, s->schedule.outputs,
                           (flags & CALL_AVERAGES ? ARITHMETIC_DIVIDES : 0) |
                               (flags & CALL_HAS_FACTOR ? ARITHMETIC_FACTORS : 0) |
                               (flags & CALL_SATURATES ? ARITHMETIC_SATURATES : 0),
                           0};
    if (THREAD_IS_WORKER)
        packs_fold(&s->operands[turn], job, start + THREAD_INDEX * VECTOR_BYTES,
                   WORKERS * VECTOR_BYTES, bytes);
}

/* --- In rounds --- */

/* Finds the operands for a round. Their buffer alternates, as the one before is in use. */
INLINE void operands_advance(u32 round)
{
    struct block_state *s = state();
    FOR_EACH_LOGGER(i, s->schedule.reduced_bytes ? s->table.layout.size : 0) {
        struct operands *operands = &s->operands[round % 2];
        operands->inputs[i] =
            (const char *)s->first_operands.inputs[i] + round_offset(round, i == s->table.rank);
        if (i < s->schedule.outputs)
            operands->outputs[i] = (char *)s->first_operands.outputs[i] +
                                   round_offset(round, !i && s->schedule.has_own_output);
    }
}

/* Chunks lie whole packs apart, so the first round tells. */
OUT_OF_LINE void reduction_choose_loop(void)
{
    struct block_state *s = state();
    u64 all = (u64)s->first_operands.inputs[s->table.rank] | (u64)s->first_operands.outputs[0];
    NOT_UNROLLED
    for (u32 i = 0; i < (s->schedule.is_zero_copy ? s->table.layout.size : 0); i++)
        all |= (u64)s->first_operands.inputs[i] |
               (i < s->schedule.outputs ? (u64)s->first_operands.outputs[i] : 0);
    s->schedule.sums = current_call()->flags & CALL_PLAIN_SUM && all % VECTOR_BYTES == 0;
}

OUT_OF_LINE void round_reduce(u32 round)
{
    const struct schedule *schedule = &state()->schedule;
    u32 bytes = bytes_within(schedule->reduced_bytes, round_offset(round, 1), schedule->chunk);
    u32 quick = schedule->sums ? bytes - bytes % VECTOR_BYTES : 0;
    if (quick < bytes)
        block_fold(round % 2, quick, bytes);
#define SUM_BULK_IF(name, which)                                                                   \
    if (quick && current_call()->format == (which)) {                                              \
        bulk_sum_##name(round % 2, quick);                                                         \
        return;                                                                                    \
    }
    FOR_EACH_SUMMED_FORMAT(SUM_BULK_IF)
}

/*
 * A thread's part in setting out the first round: that of one peer. `input` and `output` are the
 * peer's, and `outputs` has a bit for each rank that gets the result.
 */
INLINE void reduction_plan(u32 peer, const char *input, char *output, u32 outputs, u64 bytes)
{
    struct block_state *s = state();
    u32 rank = s->table.rank, own = outputs >> rank & 1;
    s->first_operands.inputs[peer] = input;
    if (outputs >> peer & 1)
        s->first_operands.outputs[peer == rank ? 0 : bits_place(outputs, rank, peer) + own] =
            output;
    if (peer != rank)
        return;
    s->schedule.reduced_bytes = outputs ? bytes : 0;
    s->schedule.outputs = (u8)bits_count(outputs);
    s->schedule.has_own_output = own;
}
