/*
 * The CPU's loops. The build compiles this file once for each instruction set, and names the
 * result with VARIANT_FUNCTION.
 *
 * The middle of a job runs in tiles of several packs, which spreads the cost of walking the
 * operands. Its edges, and the rarer kinds of job, go through fold.h a pack at a time.
 */
#include "base/util.h"
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/memory.h"
#include "kernels/describe.h"

#define MAX_TILE_PACKS 4
#define WORTH_ALIGNING_BYTES 4096
#define PREFETCH_AHEAD_BYTES 2048
#define INTERLEAVED_RUNS 4

/* Streaming parts of lines to more outputs than this exhausts the write-combining buffers. */
#define MAX_PARTIAL_STREAMS 2

/* A private copy, which the compiler knows that no output can overwrite. */
INLINE struct fold job_fold(const struct reduce_job *job)
{
    return (struct fold){job_recipe(job), job->inputs, job->outputs, job->factors};
}

/* Whole packs, and then ever smaller powers of two. */
INLINE void range_fold(enum format format, struct fold fold, size_t first, size_t end)
{
    fold.recipe.streaming &= fold.recipe.output_count <= MAX_PARTIAL_STREAMS;
    unsigned count = VECTOR_BYTES / format_size(format);
    for (; first < end; first += count) {
        if (end - first < count)
            count = 1U << (31 - __builtin_clz((unsigned)(end - first)));
        fold_pack(format, &fold, first, count);
    }
}

/* The same for the end of a plain sum. Sizes are constants, since every branch adds latency. */
INLINE void range_sum(enum format format, struct fold fold, size_t first, size_t end)
{
    recipe_assume_plain_sum(&fold.recipe);
    fold.recipe.streaming = false;
    unsigned whole = VECTOR_BYTES / format_size(format);
    for (; end - first >= whole; first += whole)
        fold_pack(format, &fold, first, whole);
    UNROLLED
    for (int bit = __builtin_ctz(whole) - 1; bit >= 0; bit--) {
        if ((end - first) >> bit) {
            fold_pack(format, &fold, first, 1U << bit);
            first += 1U << bit;
        }
    }
}

/* The rarer formats are not worth that much code. */
INLINE bool format_has_short_sums(enum format format)
{
    return format != FORMAT_INT16 && format_size(format) > 1;
}

struct tile {
    struct parts packs[MAX_TILE_PACKS];
};

/* The accumulators must fit in registers. A tile is a cache line at least. */
INLINE size_t tile_packs(enum format format)
{
    return format_parts(format) == 4 ? CACHE_LINE / VECTOR_BYTES : MAX_TILE_PACKS;
}

/* A CPU's NaN has an operand's payload or none, so those of bfloat16 inputs need no attention. */
INLINE vector tile_narrow(enum format format, struct parts parts, bool saturate)
{
    if (format == FORMAT_BFLOAT16)
        return bfloat16_narrow(parts.part[0], parts.part[1]);
    return pack_narrow(format, parts, saturate);
}

INLINE struct parts tile_read(enum format format, const void *input, size_t offset, size_t pack)
{
    const char *address = (const char *)input + offset + pack * VECTOR_BYTES;
#if NATIVE_FLOAT16 && defined(__x86_64__)
    /* Converting straight from memory saves splitting the pack. */
    if (format == FORMAT_FLOAT16)
        return (struct parts){
            {float16_load_half(address), float16_load_half(address + VECTOR_BYTES / 2)}};
#endif
    return pack_widen(format, pack_load(address, VECTOR_BYTES));
}

/*
 * AMD's cores convert float16 on the units that add, while those that multiply lie idle. So add
 * there: a + b * 1 has the bits of a + b. It is assembly because compilers simplify the intrinsic.
 * Not for bfloat16, which can widen to a subnormal: Intel's cores multiply those slowly.
 */
INLINE struct parts tile_parts_add(enum format format, struct parts a, struct parts b)
{
#if NATIVE_FLOAT16 && defined(__x86_64__)
    if (format == FORMAT_FLOAT16) {
        vector one = float32_power_of_two(0, 0);
        UNROLLED
        for (unsigned k = 0; k < format_parts(format); k++)
            __asm__("vfmadd231ps %2, %1, %0" : "+v"(a.part[k]) : "v"(b.part[k]), "v"(one));
        return a;
    }
#endif
    return parts_add(format, a, b);
}

INLINE void tile_add(enum format format, const struct fold *fold, size_t offset, struct tile *tile)
{
    NOT_UNROLLED
    for (u32 i = 1; i < fold->recipe.input_count; i++) {
        UNROLLED
        for (size_t p = 0; p < tile_packs(format); p++)
            tile->packs[p] = tile_parts_add(format, tile->packs[p],
                                            tile_read(format, fold->inputs[i], offset, p));
    }
    if (!format_is_integer(format) && fold->recipe.divisor) {
        UNROLLED
        for (size_t p = 0; p < tile_packs(format); p++)
            tile->packs[p] = parts_divide(format, &fold->recipe, tile->packs[p]);
    }
}

INLINE void tile_combine(enum format format, const struct fold *fold, size_t offset,
                         struct tile *tile)
{
    NOT_UNROLLED
    for (u32 i = 1; i < fold->recipe.input_count; i++) {
        UNROLLED
        for (size_t p = 0; p < tile_packs(format); p++)
            tile->packs[p] = parts_combine(format, &fold->recipe, tile->packs[p],
                                           tile_read(format, fold->inputs[i], offset, p));
    }
}

INLINE void tile_store(enum format format, const struct recipe *recipe, char *address,
                       const vector *packs)
{
    uintptr_t unaligned = (recipe->output_count <= MAX_PARTIAL_STREAMS ? 16 : CACHE_LINE) - 1;
    if (__builtin_expect(recipe->streaming, 0) && ((uintptr_t)address & unaligned) == 0) {
        packs_stream(address, packs, tile_packs(format));
        return;
    }
    UNROLLED
    for (size_t p = 0; p < tile_packs(format); p++)
        pack_store(address + p * VECTOR_BYTES, VECTOR_BYTES, packs[p], false);
}

INLINE void tile_write(enum format format, const struct fold *fold, size_t offset,
                       const struct tile *tile)
{
    const struct recipe *recipe = &fold->recipe;
    vector packs[MAX_TILE_PACKS];
    UNROLLED
    for (size_t p = 0; p < tile_packs(format); p++)
        packs[p] = tile_narrow(format, tile->packs[p], recipe->saturate);

    tile_store(format, recipe, (char *)fold->outputs[0] + offset, packs);
    NOT_UNROLLED
    for (u32 i = 1; i < recipe->output_count; i++)
        tile_store(format, recipe, (char *)fold->outputs[i] + offset, packs);
}

INLINE void tile_prefetch(enum format format, const struct fold *fold, size_t offset)
{
    for (u32 i = 0; i < fold->recipe.output_count; i++) {
        UNROLLED
        for (size_t at = 0; at < tile_packs(format) * VECTOR_BYTES; at += CACHE_LINE)
            prefetch_for_writing((char *)fold->outputs[i] + offset + at);
    }
}

/* Computes as many whole tiles as fit, and returns the next element. */
INLINE size_t tiles_loop(enum format format, const struct fold *fold, size_t first, size_t end)
{
    size_t size = format_size(format);
    size_t bytes = tile_packs(format) * VECTOR_BYTES;
    size_t limit = first * size + (end - first) * size / bytes * bytes;
    for (size_t offset = first * size; offset < limit; offset += bytes) {
        if (fold->recipe.prefetching && offset + PREFETCH_AHEAD_BYTES < limit)
            tile_prefetch(format, fold, offset + PREFETCH_AHEAD_BYTES);
        struct tile tile;
        UNROLLED
        for (size_t p = 0; p < tile_packs(format); p++)
            tile.packs[p] = tile_read(format, fold->inputs[0], offset, p);
        if (__builtin_expect(fold->recipe.operation == OPERATION_SUM, 1))
            tile_add(format, fold, offset, &tile);
        else
            tile_combine(format, fold, offset, &tile);
        tile_write(format, fold, offset, &tile);
    }
    return limit / size;
}

/* For two inputs and one or two outputs, whose addresses then stay in registers. */
INLINE size_t tiles_loop_pair(enum format format, struct fold fold, u32 output_count, size_t first,
                              size_t end)
{
    const void *inputs[] = {fold.inputs[0], fold.inputs[1]};
    void *outputs[] = {fold.outputs[0], fold.outputs[output_count - 1]};
    fold.inputs = inputs;
    fold.outputs = outputs;
    fold.recipe.input_count = 2;
    fold.recipe.output_count = output_count;
    fold.recipe.streaming = false;
    return tiles_loop(format, &fold, first, end);
}

/* For sums and averages that need no saturating. Each constant makes a leaner copy of the loop. */
INLINE size_t tiles_sum(enum format format, struct fold fold, u32 divisor, size_t first, size_t end)
{
    struct recipe *recipe = &fold.recipe;
    recipe_assume_plain_sum(recipe);
    recipe->divisor = divisor;
    recipe->saturate = false;
    if (recipe->input_count != 2 || recipe->output_count > 2 || recipe->streaming)
        return tiles_loop(format, &fold, first, end);
    if (recipe->output_count == 1)
        return tiles_loop_pair(format, fold, 1, first, end);
    return tiles_loop_pair(format, fold, 2, first, end);
}

/* Whole packs of a sum with one output, whose widths are constants. */
INLINE size_t packs_sum_widths(enum format format, struct fold fold, bool wide_inputs,
                               bool wide_outputs, size_t first, size_t end)
{
    void *output = fold.outputs[0];
    fold.outputs = &output;
    recipe_assume_plain_sum(&fold.recipe);
    fold.recipe.output_count = 1;
    fold.recipe.streaming = false;
    fold.recipe.wide_inputs = wide_inputs;
    fold.recipe.wide_outputs = wide_outputs;
    for (unsigned whole = VECTOR_BYTES / format_size(format); end - first >= whole; first += whole)
        fold_pack(format, &fold, first, whole);
    return first;
}

/* The sums that make and combine the nodes' float32 partials. Returns the next element. */
INLINE size_t packs_sum_partials(enum format format, struct fold fold, size_t first, size_t end)
{
    const struct recipe *recipe = &fold.recipe;
    if (format_parts(format) != 2 || recipe->operation != OPERATION_SUM || recipe->has_factors ||
        recipe->output_count != 1)
        return first;
    if (!recipe->wide_inputs)
        return packs_sum_widths(format, fold, false, true, first, end);
    if (!recipe->wide_outputs)
        return packs_sum_widths(format, fold, true, false, first, end);
    return packs_sum_widths(format, fold, true, true, first, end);
}

/* Runs the job in tiles, if it suits them, and returns the next element. */
INLINE size_t tiles_run(enum format format, struct fold fold, size_t first, size_t end)
{
    const struct recipe *recipe = &fold.recipe;
    if (recipe->wide_inputs || recipe->wide_outputs)
        return packs_sum_partials(format, fold, first, end);
    /* Software 8-bit floats and integer averages are bound by arithmetic, and would not gain. */
    if ((format_parts(format) == 4 && !FLOAT8_THROUGH_FLOAT16) ||
        (format_is_integer(format) && recipe->divisor) || recipe->has_factors)
        return first;

    /* A sum of n float16, divided by n or more, is too small to need saturating. */
    bool saturates = recipe->saturate && recipe->divisor < recipe->input_count;
    if (!format_has_long_sums(format) || recipe->operation != OPERATION_SUM || saturates)
        return tiles_loop(format, &fold, first, end);
    if (recipe->divisor)
        return tiles_sum(format, fold, recipe->divisor, first, end);
    return tiles_sum(format, fold, 0, first, end);
}

#define DEFINE_LOOPS(name, format)                                                                 \
    static size_t tiles_##name(const struct reduce_job *job, size_t first)                         \
    {                                                                                              \
        return tiles_run(format, job_fold(job), first, job->count);                                \
    }                                                                                              \
    static void fold_##name(const struct reduce_job *job, size_t first, size_t end)                \
    {                                                                                              \
        range_fold(format, job_fold(job), first, end);                                             \
    }                                                                                              \
    static void sum_##name(const struct reduce_job *job, size_t first, size_t end)                 \
    {                                                                                              \
        if (!format_has_short_sums(format))                                                        \
            fold_##name(job, first, end);                                                          \
        else                                                                                       \
            range_sum(format, job_fold(job), first, end);                                          \
    }
FOR_EACH_FORMAT(DEFINE_LOOPS)

#define LIST_LOOPS(name, format) [format] = {tiles_##name, fold_##name, sum_##name},
static const struct loops {
    size_t (*tiles)(const struct reduce_job *job, size_t first);
    void (*fold)(const struct reduce_job *job, size_t first, size_t end);
    void (*sum)(const struct reduce_job *job, size_t first, size_t end);
} loops_by_format[FORMAT_COUNT] = {FOR_EACH_FORMAT(LIST_LOOPS)};

INLINE void packs_run(const struct loops *loops, const struct reduce_job *job, size_t first,
                      size_t end)
{
    struct recipe recipe = job_recipe(job);
    (recipe_is_plain_sum(&recipe) ? loops->sum : loops->fold)(job, first, end);
}

/* The elements before the first output reaches a cache line, if the job is long enough to gain. */
static size_t job_head(const struct reduce_job *job)
{
    size_t size = job->wide_outputs ? sizeof(float) : dtype_size(job->dtype);
    if (job->count * size < WORTH_ALIGNING_BYTES)
        return 0;
    return -(uintptr_t)job->outputs[0] % CACHE_LINE / size;
}

/*
 * The hardware prefetches only so far ahead of each place that is read. Runs have an odd number of
 * tiles, so that they fall in different cache sets. Returns the next byte.
 */
static size_t runs_copy(const struct reduce_job *job, size_t first)
{
    const enum format format = FORMAT_INT8;
    struct fold fold = job_fold(job);
    size_t bytes = tile_packs(format) * VECTOR_BYTES;
    size_t tiles = (job->count - first) / INTERLEAVED_RUNS / bytes;
    size_t run = tiles ? ((tiles - 1) | 1) * bytes : 0;
    for (size_t start = first; start < first + run; start += bytes) {
        for (size_t offset = start; offset < first + INTERLEAVED_RUNS * run; offset += run) {
            vector packs[MAX_TILE_PACKS];
            if (fold.recipe.prefetching &&
                start + PREFETCH_AHEAD_BYTES / INTERLEAVED_RUNS < first + run)
                tile_prefetch(format, &fold, offset + PREFETCH_AHEAD_BYTES / INTERLEAVED_RUNS);
            UNROLLED
            for (size_t p = 0; p < tile_packs(format); p++)
                packs[p] = pack_load((const char *)fold.inputs[0] + offset + p * VECTOR_BYTES,
                                     VECTOR_BYTES);
            for (u32 i = 0; i < fold.recipe.output_count; i++)
                tile_store(format, &fold.recipe, (char *)fold.outputs[i] + offset, packs);
        }
    }
    return first + INTERLEAVED_RUNS * run;
}

static __attribute__((noinline)) void long_job_run(const struct loops *loops,
                                                   const struct reduce_job *job)
{
    size_t head = job_head(job);
    if (head)
        packs_run(loops, job, 0, head);
    size_t done = loops->tiles(job, job->interleaving ? runs_copy(job, head) : head);
    if (done < job->count)
        packs_run(loops, job, done, job->count);
}

void VARIANT_FUNCTION(const struct reduce_job *job)
{
    const struct loops *loops = &loops_by_format[job_format(job)];
    if (job->count * dtype_size(job->dtype) < (size_t)MAX_TILE_PACKS * VECTOR_BYTES)
        packs_run(loops, job, 0, job->count);
    else
        long_job_run(loops, job);
    if (job->streaming)
        stream_fence();
}
