/* Chooses the CPU's instruction set, and runs jobs and copies with it. */
#include "kernels/cpu/cpu.h"

#include "base/util.h"
#include "kernels/cpu/float_mode.h"
#include <stdatomic.h>
#include <string.h>

/* Small enough to stay in the first-level cache while it goes to each output. */
#define COPY_BLOCK_BYTES (16 * KIB)
#define LEAST_PREFETCHING_BYTES (16 * KIB)

#if defined(HAVE_VARIANT_avx2) || defined(HAVE_VARIANT_avx512)
#include <cpuid.h>

static bool has_avx2(void)
{
    /* Older compilers' __builtin_cpu_supports() does not know F16C. */
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    __builtin_cpu_init();
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}
#endif

#ifdef HAVE_VARIANT_avx512
static bool has_avx512(void)
{
    return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}
#endif

static bool always(void)
{
    return true;
}

static const struct cpu_variant variants[] = {
#ifdef HAVE_VARIANT_avx512
    {"avx512", has_avx512, reduce_with_avx512, experts_with_avx512},
#endif
#ifdef HAVE_VARIANT_avx2
    {"avx2", has_avx2, reduce_with_avx2, experts_with_avx2},
#endif
#ifdef HAVE_VARIANT_neon
    {"neon", always, reduce_with_neon, experts_with_neon},
#endif
    {"portable", always, reduce_with_portable, experts_with_portable},
};

const struct cpu_variant *cpu_variant_at(unsigned index)
{
    return index < ARRAY_SIZE(variants) ? &variants[index] : NULL;
}

static const struct cpu_variant *cpu_variant_best(void)
{
    /* Threads that race here all store the same address of constant data. */
    static const struct cpu_variant *_Atomic chosen;
    const struct cpu_variant *variant = atomic_load_explicit(&chosen, memory_order_relaxed);
    if (__builtin_expect(variant != NULL, 1))
        return variant;
    variant = variants;
    while (!variant->is_supported())
        variant++;
    atomic_store_explicit(&chosen, variant, memory_order_relaxed);
    return variant;
}

void cpu_variant_reduce(const struct cpu_variant *variant, const struct reduce_job *job)
{
    float_mode saved;
    bool changed = dtype_is_float(job->dtype) && float_mode_reset(&saved);
    variant->reduce(job);
    if (changed)
        float_mode_restore(&saved);
}

static bool cpu_is_intel(void)
{
#if defined(__x86_64__)
    __builtin_cpu_init();
    return __builtin_cpu_is("intel");
#else
    return false;
#endif
}

/* Intel's cores gain from prefetching the outputs; Skylake's family more so than from streaming. */
static void job_suit_to_cpu(struct reduce_job *job)
{
#if defined(__x86_64__)
    __builtin_cpu_init();
    job->streaming &= !__builtin_cpu_is("skylake-avx512") && !__builtin_cpu_is("cascadelake") &&
                      !__builtin_cpu_is("cooperlake");
#endif
    job->prefetching = !job->streaming && cpu_is_intel();
}

void reduce_on_cpu(const struct reduce_job *job)
{
    struct reduce_job suited;
    if (job->count * dtype_size(job->dtype) >= LEAST_PREFETCHING_BYTES) {
        suited = *job;
        job_suit_to_cpu(&suited);
        job = &suited;
    }
    cpu_variant_reduce(cpu_variant_best(), job);
}

/* Where a copy misses the cache, Intel's cores gain from interleaving, and AMD's lose. */
void copy_on_cpu(void *const *outputs, uint32_t output_count, const void *input, size_t bytes,
                 enum copy_kind kind)
{
    bool interleaving = kind != COPY_PLAIN && bytes >= LEAST_PREFETCHING_BYTES && cpu_is_intel();
    if (kind == COPY_STREAMING || interleaving) {
        reduce_on_cpu(&(struct reduce_job){.inputs = &input,
                                           .outputs = outputs,
                                           .input_count = 1,
                                           .output_count = output_count,
                                           .count = bytes,
                                           .dtype = COLL_UINT8,
                                           .op = COLL_SUM,
                                           .streaming = kind == COPY_STREAMING,
                                           .interleaving = interleaving});
        return;
    }

    size_t block = output_count == 1 ? bytes : COPY_BLOCK_BYTES;
    for (size_t done = 0; done < bytes; done += block)
        for (uint32_t i = 0; i < output_count; i++)
            if (outputs[i] != input)
                memmove((char *)outputs[i] + done, (const char *)input + done,
                        min_u64(block, bytes - done));
}

void experts_on_cpu(enum experts_kernel kernel, const struct experts_job *job)
{
    float_mode saved;
    bool changed = float_mode_reset(&saved);
    cpu_variant_best()->experts(kernel, job);
    if (changed)
        float_mode_restore(&saved);
}

const char *reduce_cpu_name(void)
{
    return cpu_variant_best()->name;
}
