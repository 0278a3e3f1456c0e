/*
 * The CPU's loops. The build compiles this file once for each instruction set, and names the
 * result with VARIANT_FUNCTION.
 *
 * The middle of a plain sum runs in tiles of several packs, which spreads the cost of walking the
 * operands. Its edges, and all other jobs, take the general path.
 */
#include "kernels/cpu.h"
#include "kernels/cpu_memory.h"
#include "kernels/describe.h"

#define CACHE_LINE 64
#define TILE_PACKS 4
#define TILE_BYTES ((size_t)TILE_PACKS * VECTOR_BYTES)
#define WORTH_ALIGNING_BYTES 4096

/* A private copy, which the compiler knows that no output can overwrite. */
INLINE struct fold job_fold(const struct reduce_job *job)
{
    return (struct fold){job_recipe(job), job->inputs, job->outputs, job->factors};
}

INLINE void range_fold(enum format format, const struct reduce_job *job, size_t first, size_t end)
{
    struct fold fold = job_fold(job);
    unsigned count = VECTOR_BYTES / format_size(format);
    for (; first < end; first += count) {
        if (__builtin_expect(end - first < count, 0))
            count = 1U << (31 - __builtin_clz((unsigned)(end - first)));
        fold_pack(format, &fold, first, count);
    }
}

INLINE struct parts tile_read(enum format format, const char *tile, size_t pack)
{
    return pack_widen(format, pack_load(tile + pack * VECTOR_BYTES, VECTOR_BYTES));
}

INLINE void tile_write(char *tile, const vector packs[TILE_PACKS], bool streaming)
{
    UNROLLED
    for (size_t p = 0; p < TILE_PACKS; p++)
        pack_store(tile + p * VECTOR_BYTES, VECTOR_BYTES, packs[p], streaming);
}

INLINE void tile_sum(enum format format, const struct fold *fold, size_t offset)
{
    const struct recipe *recipe = &fold->recipe;
    struct parts sums[TILE_PACKS];
    UNROLLED
    for (size_t p = 0; p < TILE_PACKS; p++)
        sums[p] = tile_read(format, (const char *)fold->inputs[0] + offset, p);
    NOT_UNROLLED
    for (u32 i = 1; i < recipe->input_count; i++) {
        const char *tile = (const char *)fold->inputs[i] + offset;
        UNROLLED
        for (size_t p = 0; p < TILE_PACKS; p++)
            sums[p] = parts_add(format, sums[p], tile_read(format, tile, p));
    }
    if (!format_is_integer(format) && recipe->divisor) {
        UNROLLED
        for (size_t p = 0; p < TILE_PACKS; p++)
            sums[p] = parts_divide(format, recipe, sums[p]);
    }

    vector packs[TILE_PACKS];
    UNROLLED
    for (size_t p = 0; p < TILE_PACKS; p++)
        packs[p] = pack_narrow(format, sums[p], recipe->saturate);
    NOT_UNROLLED
    for (u32 i = 0; i < recipe->output_count; i++) {
        if (recipe->streaming)
            tile_write((char *)fold->outputs[i] + offset, packs, true);
        else
            tile_write((char *)fold->outputs[i] + offset, packs, false);
    }
}

/* Sums as many whole tiles as fit, and returns the element after them. */
INLINE size_t tiles_sum(enum format format, const struct reduce_job *job, size_t first)
{
    /* The 8-bit floats spend their time converting, so tiles would only add code. */
    if (format_parts(format) == 4 || (format_is_integer(format) && job->divisor))
        return first;

    struct fold fold = job_fold(job);
    if (!recipe_is_plain_sum(&fold.recipe))
        return first;
    size_t size = format_size(format);
    size_t offset = first * size;
    for (size_t end = job->count * size; end - offset >= TILE_BYTES; offset += TILE_BYTES)
        tile_sum(format, &fold, offset);
    return offset / size;
}

#define DEFINE_LOOPS(name, format)                                                                 \
    static void fold_##name(const struct reduce_job *job, size_t first, size_t end)                \
    {                                                                                              \
        range_fold(format, job, first, end);                                                       \
    }                                                                                              \
    static size_t sum_##name(const struct reduce_job *job, size_t first)                           \
    {                                                                                              \
        return tiles_sum(format, job, first);                                                      \
    }
FOR_EACH_FORMAT(DEFINE_LOOPS)

#define LIST_LOOPS(name, format) [format] = {fold_##name, sum_##name},
static const struct loops {
    void (*fold)(const struct reduce_job *job, size_t first, size_t end);
    size_t (*sum)(const struct reduce_job *job, size_t first);
} loops_by_format[FORMAT_COUNT] = {FOR_EACH_FORMAT(LIST_LOOPS)};

/* The elements before the first output reaches a cache line, if the job is long enough to gain. */
static size_t job_head(const struct reduce_job *job)
{
    size_t size = job->wide_outputs ? sizeof(float) : dtype_size(job->dtype);
    if (job->count * size < WORTH_ALIGNING_BYTES)
        return 0;
    return -(uintptr_t)job->outputs[0] % CACHE_LINE / size;
}

void VARIANT_FUNCTION(const struct reduce_job *job)
{
    const struct loops *loops = &loops_by_format[job_format(job)];
    size_t done = 0;
    if (job->count * dtype_size(job->dtype) >= TILE_BYTES) {
        size_t head = job_head(job);
        if (head)
            loops->fold(job, 0, head);
        done = loops->sum(job, head);
    }
    if (done < job->count)
        loops->fold(job, done, job->count);
    if (job->streaming)
        stream_fence();
}
