/* Every value of the 8- and 16-bit floating-point types. */
#include "tests/kernels/suite.h"

#include <math.h>

#define ALL 65536
#define PROBES 4

static const struct runner *runner;

static const coll_dtype narrow_dtypes[] = {COLL_FLOAT16, COLL_BFLOAT16, COLL_FLOAT8_E4M3,
                                           COLL_FLOAT8_E5M2};

static void check(struct reduce_job job, const void *first, const void *second, size_t count)
{
    job.inputs = (const void *[]){first, second};
    job.input_count = second ? 2 : 1;
    job.output_count = 1;
    job.count = count;
    trial_run(runner, &job, (struct placement){0});
}

static const uint16_t *all_halves(void)
{
    static uint16_t values[ALL];
    for (size_t i = 0; i < ALL; i++)
        values[i] = (uint16_t)i;
    return values;
}

static void test_every_value_widens(UNUSED void **state)
{
    for (size_t type = 0; type < ARRAY_SIZE(narrow_dtypes); type++) {
        coll_dtype dtype = narrow_dtypes[type];
        size_t count = dtype_size(dtype) == 2 ? ALL : 2 * 256;
        check((struct reduce_job){.dtype = dtype, .wide_outputs = true}, all_halves(), NULL, count);
    }
}

/* A value, the tie between it and the next larger magnitude, and the floats beside that tie. */
static void probes_fill(uint32_t probes[PROBES], uint64_t bits, coll_dtype dtype)
{
    double value = reference_decode(bits, dtype);
    double next = reference_decode(bits + 1, dtype);
    probes[0] = (uint32_t)reference_encode(value, COLL_FLOAT32);
    if (!isfinite(value)) {
        /* NaNs with payloads that a careless rounding would cut off or carry out of. */
        probes[1] = 0x7f800001;
        probes[2] = 0xffffffff;
        probes[3] = 0x7f800000 | (uint32_t)hash_mix(0, bits);
        return;
    }
    double step = isfinite(next) ? next - value : value - reference_decode(bits - 1, dtype);
    probes[1] = (uint32_t)reference_encode(value + step / 2, COLL_FLOAT32);
    probes[2] = probes[1] - 1;
    probes[3] = probes[1] + 1;
}

static void test_every_boundary_rounds(UNUSED void **state)
{
    static uint32_t probes[ALL][PROBES];
    for (size_t type = 0; type < ARRAY_SIZE(narrow_dtypes); type++) {
        struct reduce_job job = {.dtype = narrow_dtypes[type], .wide_inputs = true};
        size_t values = (size_t)1 << 8 * dtype_size(job.dtype);
        for (size_t bits = 0; bits < values; bits++)
            probes_fill(probes[bits], bits, job.dtype);
        check(job, probes, NULL, values * PROBES);
        job.saturate = job.dtype == COLL_FLOAT16;
        if (job.saturate)
            check(job, probes, NULL, values * PROBES);
    }
}

static void test_every_float32_exponent_rounds(UNUSED void **state)
{
    static uint32_t singles[ALL / 4];
    for (size_t i = 0; i < ARRAY_SIZE(singles); i++)
        singles[i] = (uint32_t)(i << 18 | hash_mix(0, i) >> 46);
    for (size_t type = 0; type < ARRAY_SIZE(narrow_dtypes); type++)
        check((struct reduce_job){.dtype = narrow_dtypes[type], .wide_inputs = true}, singles, NULL,
              ARRAY_SIZE(singles));
}

static void test_every_pair_of_bytes_combines(UNUSED void **state)
{
    static uint8_t left[ALL], right[ALL];
    for (size_t i = 0; i < ALL; i++) {
        left[i] = (uint8_t)i;
        right[i] = (uint8_t)(i >> 8);
    }
    for (coll_op op = COLL_SUM; op <= COLL_MAX; op++) {
        check((struct reduce_job){.dtype = COLL_FLOAT8_E4M3, .op = op}, left, right, ALL);
        check((struct reduce_job){.dtype = COLL_FLOAT8_E5M2, .op = op}, left, right, ALL);
    }
}

/* Plain sums have loops of their own. A partner of about the same size makes them round. */
static void test_every_half_adds(UNUSED void **state)
{
    static uint16_t partners[ALL];
    for (size_t i = 0; i < ALL; i++)
        partners[i] = (uint16_t)(i ^ (hash_mix(0, i) & 0x87ff));
    check((struct reduce_job){.dtype = COLL_FLOAT16}, all_halves(), partners, ALL);
    check((struct reduce_job){.dtype = COLL_BFLOAT16}, all_halves(), partners, ALL);
}

int suite_run_conversions(const struct runner *chosen)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_value_widens),
        cmocka_unit_test(test_every_boundary_rounds),
        cmocka_unit_test(test_every_float32_exponent_rounds),
        cmocka_unit_test(test_every_pair_of_bytes_combines),
        cmocka_unit_test(test_every_half_adds),
    };
    runner = chosen;
    return cmocka_run_group_tests_name("conversions", tests, NULL, NULL);
}
