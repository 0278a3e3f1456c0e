/* Prints how fast each CPU variant sums two inputs into one output. Not a test. */
#include "base/util.h"
#include "kernels/cpu.h"
#include "tests/support/reference.h"

#include <stdio.h>

#define LARGEST (64 * MIB)
#define SPACING (LARGEST + 1088) /* keeps the operands out of each other's cache sets */

static const size_t sizes[] = {8 * KIB, 64 * KIB, MIB, LARGEST};
static const struct {
    const char *name;
    coll_dtype dtype;
} types[] = {{"float32", COLL_FLOAT32},
             {"bfloat16", COLL_BFLOAT16},
             {"float16", COLL_FLOAT16},
             {"e4m3", COLL_FLOAT8_E4M3},
             {"e5m2", COLL_FLOAT8_E5M2}};

/* GB/s of output: the best of many short rounds, so that other processes matter little. */
static double speed_measure(const struct cpu_variant *variant, char *memory, coll_dtype dtype,
                            size_t bytes)
{
    struct reduce_job job = {.inputs = (const void *[]){memory, memory + SPACING},
                             .outputs = (void *[]){memory + 2 * SPACING},
                             .input_count = 2,
                             .output_count = 1,
                             .count = bytes / dtype_size(dtype),
                             .dtype = dtype,
                             .op = COLL_SUM,
                             .streaming = bytes == LARGEST};
    uint64_t repeats = divide_up(MIB, bytes);
    uint64_t best = UINT64_MAX;
    for (int round = 0; round < (bytes == LARGEST ? 4 : 100); round++) {
        struct timespec start, end;
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &start);
        for (uint64_t i = 0; i < repeats; i++)
            cpu_variant_reduce(variant, &job);
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &end);
        best = min_u64(best, (uint64_t)((end.tv_sec - start.tv_sec) * (long)SECOND + end.tv_nsec -
                                        start.tv_nsec));
    }
    return (double)(repeats * bytes) / (double)best;
}

int main(void)
{
    CLEANUP(free_pointer) char *memory = aligned_alloc(64, 3 * SPACING);
    if (!memory)
        return EXIT_FAILURE;
    puts("GB/s of output        8 KiB  64 KiB   1 MiB  64 MiB");
    for (size_t type = 0; type < ARRAY_SIZE(types); type++) {
        coll_dtype dtype = types[type].dtype;
        reference_fill(memory, MIB / dtype_size(dtype), dtype, 1);
        for (size_t at = MIB; at + MIB <= 2 * SPACING; at += MIB)
            copy_on_cpu((void *[]){memory + at}, 1, memory, MIB, false);
        const struct cpu_variant *variant = NULL;
        for (unsigned i = 0; (variant = cpu_variant_at(i)); i++) {
            if (!variant->is_supported())
                continue;
            printf("%-9s %-9s", types[type].name, variant->name);
            for (size_t size = 0; size < ARRAY_SIZE(sizes); size++)
                printf("%8.1f", speed_measure(variant, memory, dtype, sizes[size]));
            putchar('\n');
        }
    }
    return EXIT_SUCCESS;
}
