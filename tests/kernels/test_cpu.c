/* Every CPU variant in this build, and what only the CPU has: a caller's mode, and copies. */
#include "kernels/cpu/cpu.h"
#include "tests/kernels/fences.h"
#include "tests/kernels/suite.h"

#include <fenv.h>
#include <string.h>

#if defined(__x86_64__)
#include <xmmintrin.h>

static uint64_t mode_read(void)
{
    return _mm_getcsr() & ~0x3fU;
}

/* Flushes subnormals on both sides, rounds up, and traps on every exception. */
static void mode_spoil(void)
{
    _mm_setcsr(0x8000 | 0x4000 | 0x0040);
}
#elif defined(__aarch64__)
static uint64_t mode_read(void)
{
    uint64_t mode = 0;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

/* Selects the other half-precision format, flushes subnormals, and rounds up. */
static void mode_spoil(void)
{
    __asm__ volatile("msr fpcr, %0" : : "r"((uint64_t)(1 << 26 | 1 << 24 | 1 << 22)));
}
#else
static uint64_t mode_read(void)
{
    return (uint64_t)fegetround();
}

static void mode_spoil(void)
{
    fesetround(FE_UPWARD);
}
#endif

static const struct cpu_variant *variant;
static struct runner plain;

static void variant_run(const struct reduce_job *job, UNUSED char *arena, UNUSED size_t bytes)
{
    cpu_variant_reduce(variant, job);
}

static void hostile_run(const struct reduce_job *job, UNUSED char *arena, UNUSED size_t bytes)
{
    fenv_t saved;
    fegetenv(&saved);
    mode_spoil();
    uint64_t before = mode_read();
    cpu_variant_reduce(variant, job);
    uint64_t after = mode_read();
    fesetenv(&saved);
    assert_int_not_equal(before, mode_read());
    assert_int_equal(after, before);
}

static void test_nothing_outside_is_read(UNUSED void **state)
{
    fences_check(&plain);
}

static void test_an_empty_job_touches_nothing(UNUSED void **state)
{
    static const char nothing[1];
    struct reduce_job job = {
        .inputs = (const void *[]){nothing}, .input_count = 1, .output_count = 1};
    for (job.dtype = 0; job.dtype < DTYPE_COUNT; job.dtype++)
        trial_run(&plain, &job, (struct placement){0});
}

static int variant_test(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_nothing_outside_is_read),
        cmocka_unit_test(test_an_empty_job_touches_nothing),
    };
    bool supported = variant->is_supported();
    plain = (struct runner){variant->name, REDUCE_MAX_OPERANDS, supported ? variant_run : NULL};
    struct runner hostile = {"a hostile mode", REDUCE_MAX_OPERANDS, supported ? hostile_run : NULL};
    int failures = suite_run(&plain) + cmocka_run_group_tests_name("edges", tests, NULL, NULL);
    print_message("Kernels: %s, in a hostile floating-point mode\n", variant->name);
    return failures + suite_run_cases(&hostile);
}

static void test_the_best_variant_is_chosen(UNUSED void **state)
{
    unsigned best = 0;
    while (!cpu_variant_at(best)->is_supported())
        best++;
    assert_string_equal(reduce_cpu_name(), cpu_variant_at(best)->name);
}

static enum copy_kind cached_kind;

static void copy_run(const struct reduce_job *job, UNUSED char *arena, UNUSED size_t bytes)
{
    copy_on_cpu(job->outputs, job->output_count, job->inputs[0], job->count,
                job->streaming ? COPY_STREAMING : cached_kind);
}

static void copies_try(struct runner *copier, bool interleaving)
{
    static const size_t sizes[] = {0, 1, 63, 1100, 4099, 16384, 40001};
    static char data[40001];
    reference_fill(data, sizeof data, COLL_UINT8, 1);
    struct reduce_job job = {.inputs = (const void *[]){data},
                             .input_count = 1,
                             .dtype = COLL_UINT8,
                             .op = COLL_BOR,
                             .interleaving = interleaving};
    for (size_t size = 0; size < ARRAY_SIZE(sizes); size++) {
        for (unsigned shape = 0; shape < 32; shape++) {
            job.count = sizes[size];
            job.output_count = shape & 1 ? 3 : 1;
            job.streaming = shape & 2;
            job.prefetching = interleaving && !job.streaming;
            trial_run(copier, &job,
                      (struct placement){shape & 4 ? 5 : 0, shape & 8 ? 16 : 0, shape & 16});
        }
    }
}

static void test_copy(UNUSED void **state)
{
    for (cached_kind = COPY_PLAIN; cached_kind <= COPY_TO_SHARED; cached_kind++)
        copies_try(&(struct runner){"copy_on_cpu", REDUCE_MAX_OPERANDS, copy_run}, false);
}

/* Only some processors would choose it. */
static void test_interleaved_copy(UNUSED void **state)
{
    for (unsigned i = 0; (variant = cpu_variant_at(i)); i++)
        if (variant->is_supported())
            copies_try(&(struct runner){variant->name, REDUCE_MAX_OPERANDS, variant_run}, true);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_the_best_variant_is_chosen),
        cmocka_unit_test(test_copy),
        cmocka_unit_test(test_interleaved_copy),
    };
    int failures = cmocka_run_group_tests_name("cpu", tests, NULL, NULL);
    for (unsigned i = 0; (variant = cpu_variant_at(i)); i++)
        failures += variant_test();
    return failures != 0;
}
