/* Prints how fast each CPU variant sums, and how that compares with its float32. */
#include "base/util.h"
#include "kernels/cpu/cpu.h"
#include "tests/support/reference.h"

#include <stdio.h>
#include <string.h>

#define MAX_VARIANTS 8
#define MAX_OPERANDS 16
#define SAMPLE_BYTES (MIB + MAX_OPERANDS * KIB)
#define LARGEST (16 * MIB)
#define SPACING (LARGEST + 1088) /* keeps the operands out of each other's cache sets */

static const size_t sizes[] = {8 * KIB, 64 * KIB, MIB, LARGEST};
static const struct shape {
    uint32_t inputs, outputs;
} shapes[] = {{2, 1}, {2, 2}, {4, 1}, {4, 4}, {8, 1}, {8, 8}};
static const struct {
    const char *name;
    coll_dtype dtype;
} types[] = {{"float32", COLL_FLOAT32},
             {"bfloat16", COLL_BFLOAT16},
             {"float16", COLL_FLOAT16},
             {"e4m3", COLL_FLOAT8_E4M3},
             {"e5m2", COLL_FLOAT8_E5M2}};

static const struct cpu_variant *variants[MAX_VARIANTS];
static size_t variant_count;
static void *operands[MAX_OPERANDS];
static char samples[ARRAY_SIZE(types)][SAMPLE_BYTES]; /* each input starts at another KiB */

/* GB/s of one output. */
typedef double speeds[MAX_VARIANTS][ARRAY_SIZE(types)][ARRAY_SIZE(sizes)];

static double job_speed(const struct cpu_variant *variant, const struct reduce_job *job)
{
    size_t bytes = job->count * dtype_size(job->dtype);
    uint64_t repeats = divide_up(MIB, bytes);
    cpu_variant_reduce(variant, job); /* so that each finds the caches in the same state */
    uint64_t start = clock_now();
    for (uint64_t i = 0; i < repeats; i++)
        cpu_variant_reduce(variant, job);
    return (double)(repeats * bytes) / (double)(clock_now() - start);
}

/* Times each type and variant once, and keeps the best. */
static void round_run(struct shape shape, size_t size, speeds best)
{
    size_t bytes = sizes[size];
    for (size_t type = 0; type < ARRAY_SIZE(types); type++) {
        coll_dtype dtype = types[type].dtype;
        for (size_t i = 0; i < shape.inputs; i++)
            for (size_t at = 0; at < bytes; at += MIB)
                memcpy((char *)operands[i] + at, samples[type] + i * KIB, min_u64(bytes, MIB));

        struct reduce_job job = {.inputs = (const void *const *)operands,
                                 .outputs = operands + shape.inputs,
                                 .input_count = shape.inputs,
                                 .output_count = shape.outputs,
                                 .count = bytes / dtype_size(dtype),
                                 .dtype = dtype,
                                 .op = COLL_SUM,
                                 .streaming = bytes == LARGEST};
        for (size_t variant = 0; variant < variant_count; variant++) {
            double speed = job_speed(variants[variant], &job);
            if (speed > best[variant][type][size])
                best[variant][type][size] = speed;
        }
    }
}

/* Many short rounds that take turns, so that other processes matter little. */
static void shape_report(struct shape shape)
{
    speeds best = {{{0}}};
    for (size_t size = 0; size < ARRAY_SIZE(sizes); size++)
        for (int round = 0; round < (sizes[size] == LARGEST ? 3 : 50); round++)
            round_run(shape, size, best);

    printf("\n%u in, %u out, GB/s        8 KiB      64 KiB       1 MiB      16 MiB\n", shape.inputs,
           shape.outputs);
    for (size_t variant = 0; variant < variant_count; variant++) {
        for (size_t type = 0; type < ARRAY_SIZE(types); type++) {
            printf("%-9s%-9s", variants[variant]->name, types[type].name);
            for (size_t size = 0; size < ARRAY_SIZE(sizes); size++)
                printf("%7.1f%4.0f%%", best[variant][type][size],
                       100 * best[variant][type][size] / best[variant][0][size]);
            putchar('\n');
        }
    }
}

int main(void)
{
    CLEANUP(free_pointer) char *memory = aligned_alloc(64, MAX_OPERANDS * SPACING);
    if (!memory)
        return EXIT_FAILURE;
    for (size_t i = 0; i < MAX_OPERANDS; i++)
        operands[i] = memory + i * SPACING;
    for (size_t type = 0; type < ARRAY_SIZE(types); type++) {
        coll_dtype dtype = types[type].dtype;
        reference_fill(samples[type], SAMPLE_BYTES / dtype_size(dtype), dtype, 1);
    }
    const struct cpu_variant *variant = NULL;
    for (unsigned i = 0; variant_count < MAX_VARIANTS && (variant = cpu_variant_at(i)); i++)
        if (variant->is_supported())
            variants[variant_count++] = variant;
    for (size_t shape = 0; shape < ARRAY_SIZE(shapes); shape++)
        shape_report(shapes[shape]);
    return EXIT_SUCCESS;
}
