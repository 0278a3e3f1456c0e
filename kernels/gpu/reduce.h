/*
 * The bodies of the GPU kernels. Each computes packs `pack`, `pack + stride` and so on, to the end
 * of the job, so any set of threads can share one: a grid, or a single block. Threads never talk to
 * each other, and the width of a wave does not matter.
 */
#pragma once

#include "kernels/gpu/job.h"
#include "kernels/gpu/memory.h"

_Static_assert(VECTOR_BYTES == GPU_PACK_BYTES, "a pack is the widest access of one thread");

struct pack_span {
    u64 first;
    unsigned count; /* 0 for a pack that lies before the job's start */
};

/* Returns false past the job's end. */
INLINE _Bool pack_span(enum format format, const struct gpu_job *job, u64 pack,
                       struct pack_span *span)
{
    unsigned elements = VECTOR_BYTES / format_size(format);
    __INT64_TYPE__ first = (__INT64_TYPE__)(pack * elements - job->skew);
    __INT64_TYPE__ end = first + elements;
    __INT64_TYPE__ count = (__INT64_TYPE__)job->count;
    if (first >= count)
        return 0;
    first = first < 0 ? 0 : first;
    end = end > count ? count : end;
    *span = (struct pack_span){(u64)first, end > first ? (unsigned)(end - first) : 0};
    return 1;
}

INLINE struct fold job_fold(const struct gpu_job *job)
{
    return (struct fold){job->recipe, job->inputs, job->outputs, job->factors};
}

/* Any job. */
INLINE void packs_fold(enum format format, const struct gpu_job *job, u64 pack, u64 stride)
{
    struct fold fold = job_fold(job);
    for (struct pack_span span; pack_span(format, job, pack, &span); pack += stride)
        if (span.count)
            fold_pack(format, &fold, span.first, span.count);
}

/* The first input's elements, unchanged. */
INLINE void packs_copy(enum format format, const struct gpu_job *job, u64 pack, u64 stride)
{
    struct fold fold = job_fold(job);
    for (struct pack_span span; pack_span(format, job, pack, &span); pack += stride) {
        u64 offset = span.first * format_size(format);
        unsigned bytes = span.count * format_size(format);
        if (bytes)
            fold_store(&fold, offset, bytes,
                       pack_load((const char *)job->inputs[0] + offset, bytes));
    }
}

/*
 * All loads are in flight before the first addition, which is what fills the memory bus. The loops
 * end early, rather than skip steps, or ptxas moves loads down between the additions.
 */
INLINE void pack_sum(enum format format, unsigned max_inputs, const struct gpu_job *job, u64 offset)
{
    const struct recipe *recipe = &job->recipe;
    vector packs[8] = {{0}};
    UNROLLED
    for (unsigned i = 0; i < max_inputs; i++) {
        if (i >= 2 && i >= recipe->input_count)
            break;
        packs[i] = aligned_load((const char *)job->inputs[i] + offset);
    }

    struct parts sum = pack_widen(format, packs[0]);
    UNROLLED
    for (unsigned i = 1; i < max_inputs; i++) {
        if (i >= 2 && i >= recipe->input_count)
            break;
        sum = parts_add(format, sum, pack_widen(format, packs[i]));
    }
    if (recipe->divisor)
        sum = parts_divide(format, recipe, sum);

    vector result = pack_narrow(format, sum, recipe->saturate);
    NOT_UNROLLED
    for (u32 i = 0; i < recipe->output_count; i++)
        aligned_store((char *)job->outputs[i] + offset, result);
}

/* A plain sum of 2 to max_inputs inputs, in which the skew aligns every operand. */
INLINE void packs_sum(enum format format, unsigned max_inputs, const struct gpu_job *job, u64 pack,
                      u64 stride)
{
    struct fold edge = job_fold(job);
    recipe_assume_plain_sum(&edge.recipe);
    for (struct pack_span span; pack_span(format, job, pack, &span); pack += stride) {
        if (__builtin_expect(span.count * format_size(format) == VECTOR_BYTES, 1))
            pack_sum(format, max_inputs, job, span.first * format_size(format));
        else if (span.count)
            fold_pack(format, &edge, span.first, span.count);
    }
}

/* Two loads a thread fill the bus only at full occupancy: keep this within 32 registers. */
INLINE void packs_sum2(enum format format, const struct gpu_job *job, u64 pack, u64 stride)
{
    packs_sum(format, 2, job, pack, stride);
}

INLINE void packs_sum8(enum format format, const struct gpu_job *job, u64 pack, u64 stride)
{
    packs_sum(format, 8, job, pack, stride);
}
