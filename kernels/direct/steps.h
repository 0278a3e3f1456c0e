/*
 * The copies and reductions of a plan across nodes. A stage's steps do not depend on each other,
 * so the workers' warps take its tiles in turn, or whole steps if it has many.
 */
#pragma once

#include "kernels/direct/channel.h"
#include "kernels/direct/reduce.h"

/* A thread sums in quads of four float32, which are whole transactions at either width. */
#define QUADS 4
#define SUM_TILE (QUADS * WARP * 4)

/* These find the current call's plan, which is in shared memory if it fits. */
INLINE const struct device_plan *current_plan(void)
{
    return state()->network.plan;
}

INLINE const struct step *plan_step(u32 index)
{
    return device_step(current_plan(), index);
}

INLINE u32 element_shift(void)
{
    return (u32)__builtin_ctz(format_size(current_call()->format));
}

INLINE struct round round_find(u32 chunk)
{
    return round_of(&current_plan()->layout, state()->network.longest, current_call()->chunk,
                    chunk);
}

/* The elements of the block that a step is measured by. */
INLINE u64 step_block_count(const struct step *step)
{
    const struct ref *ref = &step->measure.ref;
    if (ref->buffer >= BUFFER_COUNT)
        return ref->buffer == BUFFER_LONGEST ? state()->network.longest : 0;
    return any_call_block(current_call(), ref->buffer & 1, ref->block).bytes >> element_shift();
}

INLINE char *ref_address(const struct ref *ref, const struct round *round)
{
    const struct block_state *s = state();
    char *base = ref->buffer == BUFFER_SCRATCH ? s->network.scratch
                 : ref->buffer == BUFFER_INBOX
                     ? s->table.inboxes[ref->member] + s->network.inbox_offset
                     : any_call_block(current_call(), ref->buffer & 1, ref->block).start;
    return base + (ref_start(ref, round) << element_shift());
}

INLINE struct operands *warp_operands(void)
{
    return &state()->network.operands[THREAD_INDEX / WARP];
}

/* Inputs come first. */
INLINE void operand_set(u32 index, u32 inputs, char *address)
{
    if (index < inputs)
        warp_operands()->inputs[index] = address;
    else
        warp_operands()->outputs[index - inputs] = address;
}

/* Returns whether all are aligned. */
INLINE _Bool operands_find(const struct step *step, const struct round *round)
{
    struct operands *operands = warp_operands();
    u32 inputs = step->input_count, count = inputs + step->output_count;
    WARP_BARRIER();
    NOT_UNROLLED
    for (u32 i = THREAD_INDEX % WARP; i < count; i += WARP)
        operand_set(i, inputs, ref_address(device_step_ref(current_plan(), step, i), round));
    WARP_BARRIER();
    u32 all = 0;
    NOT_UNROLLED
    for (u32 i = 0; i < count; i++)
        all |= (u32)(u64)(i < inputs ? operands->inputs[i] : operands->outputs[i - inputs]);
    return all % VECTOR_BYTES == 0;
}

/* A warp's share of a step: every `stride`-th tile from the `first`. */
struct tiles {
    u32 first, stride;
};

/* Takes whole, aligned packs. An output that is the input in place may be read-only. */
OUT_OF_LINE void tiles_spread(struct tiles tiles, u32 outputs, u32 bytes)
{
    const struct operands *operands = warp_operands();
    NOT_UNROLLED
    for (u32 at = tiles.first * TILE_BYTES + THREAD_INDEX % WARP * VECTOR_BYTES; at < bytes;
         at += tiles.stride * TILE_BYTES) {
        int left = (int)(bytes - at);
        struct tile tile = tile_load((const char *)operands->inputs[0] + at, left, 0);
        NOT_UNROLLED
        for (u32 i = 0; i < outputs; i++)
            tile_store((char *)operands->outputs[i] + at, &tile,
                       operands->outputs[i] == operands->inputs[0] ? 0 : left, 0);
    }
}

OUT_OF_LINE void packs_spread(struct tiles tiles, u32 outputs, u32 start, u32 bytes)
{
    const struct operands *operands = warp_operands();
    NOT_UNROLLED
    for (u32 at = start + (tiles.first * WARP + THREAD_INDEX % WARP) * VECTOR_BYTES; at < bytes;
         at += tiles.stride * WARP_BYTES) {
        u32 size = min32(bytes - at, VECTOR_BYTES);
        vector pack = pack_load((const char *)operands->inputs[0] + at, size);
        NOT_UNROLLED
        for (u32 i = 0; i < outputs; i++)
            if (operands->outputs[i] != operands->inputs[0])
                pack_store((char *)operands->outputs[i] + at, size, pack, 0);
    }
}

struct quads {
    vector of[QUADS];
};

/* Of elements from `at` on, of which so many are `left`. `format` is that of the memory. */
INLINE struct quads quads_load(enum format format, const char *base, u32 at, int left)
{
    struct quads quads;
    u64 halves[QUADS];
    UNROLLED
    for (int k = 0; k < QUADS; k++) {
        const char *from = base + (u64)(at + (u32)k * WARP * 4) * format_size(format);
        if (format == FORMAT_FLOAT32)
            quads.of[k] = inbox_load(from, k * WARP * 4 < left);
        else
            halves[k] = k * WARP * 4 < left ? *(const any_word *)from : 0;
    }
    UNROLLED
    for (int k = 0; format != FORMAT_FLOAT32 && k < QUADS; k += 2) {
        struct parts parts = parts_to_memory_order(
            format, pack_widen(format, (vector)(u64s){halves[k], halves[k + 1]}));
        quads.of[k] = parts.part[0];
        quads.of[k + 1] = parts.part[1];
    }
    return quads;
}

INLINE void quads_store(enum format format, struct quads quads, u32 outputs, _Bool saturate, u32 at,
                        int left)
{
    UNROLLED
    for (int k = 0; format != FORMAT_FLOAT32 && k < QUADS; k += 2)
        quads.of[k] = pack_narrow(
            format, parts_from_memory_order(format, (struct parts){{quads.of[k], quads.of[k + 1]}}),
            saturate);
    NOT_UNROLLED
    for (u32 i = 0; i < outputs; i++) {
        UNROLLED
        for (int k = 0; k < QUADS; k++) {
            char *to = (char *)warp_operands()->outputs[i] +
                       (u64)(at + (u32)k * WARP * 4) * format_size(format);
            if (format == FORMAT_FLOAT32) {
                inbox_store(to, quads.of[k], k * WARP * 4 < left);
            } else if (k * WARP * 4 < left) {
                MEMORY_TOUCHED(to, sizeof(any_word), 1);
                *(any_word *)to = ((u64s)quads.of[k & ~1])[k & 1];
            }
        }
    }
}

/* Inputs may lie in host memory, so the first two are loaded together. */
INLINE struct quads quads_sum(enum format format, u32 inputs, u32 at, int left)
{
    const struct operands *operands = warp_operands();
    struct quads sum = quads_load(format, operands->inputs[0], at, left);
    struct quads next = quads_load(format, operands->inputs[inputs > 1], at, inputs > 1 ? left : 0);
    NOT_UNROLLED
    for (u32 i = 1; i < inputs;) {
        UNROLLED
        for (int k = 0; k < QUADS; k++)
            sum.of[k] = lanes_add(FORMAT_FLOAT32, sum.of[k], next.of[k]);
        if (++i < inputs)
            next = quads_load(format, operands->inputs[i], at, left);
    }
    return sum;
}

/* Sums whole quads of aligned operands, of a format that has loops of its own, at any width. */
OUT_OF_LINE void tiles_sum_quads(struct tiles tiles, struct move job, u32 count)
{
    u32 format = current_call()->format;
    u32 from = job.arithmetic & ARITHMETIC_WIDE_INPUTS ? FORMAT_FLOAT32 : format;
    u32 to = job.arithmetic & ARITHMETIC_WIDE_OUTPUTS ? FORMAT_FLOAT32 : format;
    struct recipe recipe = job_recipe_of(job);
    NOT_UNROLLED
    for (u32 at = tiles.first * SUM_TILE + THREAD_INDEX % WARP * 4; at < count;
         at += tiles.stride * SUM_TILE) {
        struct quads sum = {{{0}}};
#define SUM_QUADS_IF(name, which)                                                                  \
    if (from == (which))                                                                           \
        sum = quads_sum(which, job.inputs, at, (int)(count - at));
        FOR_EACH_SUMMED_FORMAT(SUM_QUADS_IF)
        UNROLLED
        for (int k = 0; k < QUADS; k++)
            if (recipe.divisor)
                sum.of[k] =
                    parts_divide(FORMAT_FLOAT32, &recipe, (struct parts){{sum.of[k]}}).part[0];
#define STORE_QUADS_IF(name, which)                                                                \
    if (to == (which))                                                                             \
        quads_store(which, sum, job.outputs, recipe.saturate, at, (int)(count - at));
        FOR_EACH_SUMMED_FORMAT(STORE_QUADS_IF)
    }
}

/* A warp's next piece of a stage, whose operands it has found. */
struct share {
    u32 index; /* of its step, among the stage's moves; past them if there is no more */
    u32 count;
    u8 first_tile, tile_stride;
    u8 turn; /* the warp's place in line for the next step */
    _Bool aligned;
};

INLINE void move_run(struct move job, struct tiles tiles, u32 count, _Bool aligned)
{
    u32 bytes = count << element_shift(), quick = 0;
    if (job.is_copy) {
        quick = aligned ? bytes - bytes % VECTOR_BYTES : 0;
        if (quick)
            tiles_spread(tiles, job.outputs, quick);
        if (SELDOM(quick < bytes))
            packs_spread(tiles, job.outputs, quick, bytes);
        return;
    }
    if (aligned && current_call()->operation == OPERATION_SUM &&
        format_has_long_sums(current_call()->format) && !(job.arithmetic & ARITHMETIC_FACTORS))
        quick = bytes - bytes % VECTOR_BYTES;
    if (quick)
        tiles_sum_quads(tiles, job, quick >> element_shift());
    if (SELDOM(quick < bytes))
        packs_fold(warp_operands(), job,
                   quick + (tiles.first * WARP + THREAD_INDEX % WARP) * VECTOR_BYTES,
                   tiles.stride * WARP_BYTES, bytes);
}

INLINE _Bool steps_are_shared(u32 moves)
{
    return moves <= 2 * WARPS;
}

/* Looks from that step on. A step's first tile goes to the warp after the last one's last. */
OUT_OF_LINE struct share share_find(u32 first, u32 moves, u32 chunk, u32 index, u32 turn)
{
    struct round round = round_find(chunk);
    _Bool shared = steps_are_shared(moves);
    NOT_UNROLLED
    for (; index < moves; index += shared ? 1 : WARPS) {
        const struct step *step = plan_step(first + index);
        u32 count = (u32)measure_count(&step->measure, &round, step_block_count(step));
        /* A step of a few tiles may as well take the smallest kind. */
        u32 tiles = ((count << element_shift()) + WARP_BYTES - 1) / WARP_BYTES, place = turn;
        turn = (turn + WARPS - (tiles + TILE_DEPTH - 1) / TILE_DEPTH % WARPS) % WARPS;
        if (count && (!shared || place < tiles))
            return (struct share){index,
                                  count,
                                  (u8)(shared ? place : 0),
                                  shared ? (u8)WARPS : 1,
                                  (u8)turn,
                                  operands_find(step, &round)};
    }
    return (struct share){.index = moves};
}

/* These two are for the workers. The first needs none of the stage's data, and so may run early. */
INLINE struct share stage_prepare(struct device_stage stage, u32 chunk)
{
    u32 warp = THREAD_INDEX / WARP;
    return share_find(stage.first + stage.transfers, stage.moves, chunk,
                      steps_are_shared(stage.moves) ? 0 : warp, warp);
}

OUT_OF_LINE void stage_move(u32 first, u32 moves, u32 chunk, struct share share)
{
    NOT_UNROLLED
    while (share.index < moves) {
        move_run(step_move(plan_step(first + share.index), current_call()->arithmetic),
                 (struct tiles){share.first_tile, share.tile_stride}, share.count, share.aligned);
        share.index += steps_are_shared(moves) ? 1 : WARPS;
        if (share.index < moves)
            share = share_find(first, moves, chunk, share.index, share.turn);
    }
}
