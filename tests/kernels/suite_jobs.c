/* Every type and op, in jobs of every shape, on seeded random data. */
#include "tests/kernels/suite.h"

#include <math.h>
#include <string.h>

#define POOL_ELEMENTS 16384
#define MAX_COUNT (POOL_ELEMENTS / 2)

static const struct runner *runner;
static uint64_t random_state;

static uint32_t random_below(uint32_t limit)
{
    return (uint32_t)(hash_mix(1, random_state++) % limit);
}

/* Zeros, the least and greatest magnitudes, infinities, NaNs and arbitrary bits. */
static uint64_t special_value(coll_dtype dtype)
{
    uint64_t sign = (uint64_t)1 << (8 * dtype_size(dtype) - 1);
    uint64_t infinity = dtype_is_float(dtype) ? reference_encode(INFINITY, dtype) : sign - 1;
    uint64_t magnitudes[] = {0, 1, 2, infinity - 1, infinity, sign - 1, hash_mix(2, random_state)};
    uint64_t magnitude = magnitudes[random_below(ARRAY_SIZE(magnitudes))];
    return random_below(2) ? magnitude | sign : magnitude;
}

/* Inputs are cut from these, at random places. Long sums use the finite ones, or all is NaN. */
static char finite_pools[DTYPE_COUNT][POOL_ELEMENTS * sizeof(uint64_t)];
static char special_pools[DTYPE_COUNT][POOL_ELEMENTS * sizeof(uint64_t)];

static int pools_fill(UNUSED void **state)
{
    random_state = 0;
    for (coll_dtype dtype = 0; dtype < DTYPE_COUNT; dtype++) {
        reference_fill(finite_pools[dtype], POOL_ELEMENTS, dtype, dtype);
        memcpy(special_pools[dtype], finite_pools[dtype], sizeof finite_pools[dtype]);
        for (size_t i = 0; i < POOL_ELEMENTS; i += 1 + random_below(10)) {
            uint64_t bits = special_value(dtype);
            memcpy(special_pools[dtype] + i * dtype_size(dtype), &bits, dtype_size(dtype));
        }
    }
    return 0;
}

static void check(struct reduce_job job, struct placement placement)
{
    const void *inputs[REDUCE_MAX_OPERANDS];
    coll_dtype dtype = job.wide_inputs ? COLL_FLOAT32 : job.dtype;
    const char *pool = job.input_count <= 10 ? special_pools[dtype] : finite_pools[dtype];
    assert_true(job.count <= MAX_COUNT);
    for (uint32_t i = 0; i < job.input_count; i++)
        inputs[i] = pool + random_below(POOL_ELEMENTS - MAX_COUNT) * dtype_size(dtype);
    job.inputs = inputs;
    trial_run(runner, &job, placement);
}

/* Operands that are aligned, equally misaligned, aligned to their elements only, or not at all. */
static struct placement random_placement(coll_dtype dtype)
{
    unsigned size = (unsigned)dtype_size(dtype);
    unsigned firsts[] = {0, size * random_below(128), size * random_below(128), random_below(128)};
    unsigned steps[] = {0, 16 * random_below(4), size * random_below(16), random_below(128)};
    unsigned kind = random_below(4);
    return (struct placement){firsts[kind], steps[kind], random_below(2)};
}

static struct reduce_job random_job(coll_dtype dtype, coll_op op)
{
    struct reduce_job job = {.dtype = dtype, .op = op};
    job.input_count = 1 + random_below(10);
    job.output_count = 1 + random_below(4);
    job.count = 1 + random_below(random_below(8) ? 400 : 6000 / dtype_size(dtype));
    job.saturate = dtype == COLL_FLOAT16 && random_below(2);
    job.streaming = random_below(2);
    job.prefetching = job.count % 2;
    return job;
}

static uint32_t random_divisor(void)
{
    static const uint32_t divisors[] = {
        1, 2, 3, 7, 8, 255, 256, 4097, 70000, (1U << 24) + 1, 1U << 31, UINT32_MAX};
    return divisors[random_below(ARRAY_SIZE(divisors))];
}

/* The bytes above each element are arbitrary, as they may be for a caller. */
static const uint64_t *random_factors(coll_dtype dtype)
{
    static uint64_t factors[REDUCE_MAX_OPERANDS];
    for (size_t i = 0; i < REDUCE_MAX_OPERANDS; i++) {
        factors[i] = hash_mix(3, i);
        reference_fill(&factors[i], 1, dtype, random_state++);
    }
    return factors;
}

static bool op_applies(coll_op op, coll_dtype dtype)
{
    return op <= COLL_MAX || (op >= COLL_BAND && op <= COLL_BXOR && !dtype_is_float(dtype));
}

static void test_every_type_and_op(UNUSED void **state)
{
    for (coll_dtype dtype = 0; dtype < DTYPE_COUNT; dtype++)
        for (coll_op op = 0; op < OP_COUNT; op++)
            for (int round = 0; round < 16 && op_applies(op, dtype); round++)
                check(random_job(dtype, op), random_placement(dtype));
}

static void test_divisors_and_factors(UNUSED void **state)
{
    for (coll_dtype dtype = 0; dtype < DTYPE_COUNT; dtype++) {
        for (int round = 0; round < 36; round++) {
            struct reduce_job job = random_job(dtype, COLL_SUM);
            job.divisor = round % 3 != 0 ? random_divisor() : 0;
            job.factors = round % 3 != 1 ? random_factors(dtype) : NULL;
            check(job, random_placement(dtype));
        }
    }
}

static void test_wide_operands(UNUSED void **state)
{
    for (coll_dtype dtype = 0; dtype < DTYPE_COUNT; dtype++) {
        for (int round = 0; round < 72 && dtype_is_narrow(dtype); round++) {
            struct reduce_job job = random_job(dtype, round % 2 ? COLL_SUM : random_below(4));
            job.wide_inputs = round % 3 != 0;
            job.wide_outputs = round % 3 != 1;
            if (job.op == COLL_SUM) {
                job.divisor = random_below(2) ? random_divisor() : 0;
                job.factors = random_below(2) ? random_factors(dtype) : NULL;
            }
            if (round % 4 == 1) /* as the nodes' partials have */
                job.output_count = 1;
            check(job, random_placement(random_below(2) ? dtype : COLL_FLOAT32));
        }
    }
}

static void test_every_short_count(UNUSED void **state)
{
    for (coll_dtype dtype = 0; dtype < DTYPE_COUNT; dtype++) {
        struct reduce_job job = {.dtype = dtype, .input_count = 2, .output_count = 2};
        for (job.count = 1; job.count * dtype_size(dtype) <= 130; job.count++) {
            for (job.op = COLL_SUM; job.op <= COLL_PROD; job.op++)
                check(job, random_placement(dtype));
        }
    }
}

/* Long enough for a head that aligns the output. */
static void test_every_misalignment(UNUSED void **state)
{
    static const coll_dtype dtypes[] = {COLL_UINT8, COLL_BFLOAT16, COLL_FLOAT32, COLL_FLOAT64};
    for (size_t type = 0; type < ARRAY_SIZE(dtypes); type++) {
        struct reduce_job job = {.dtype = dtypes[type], .input_count = 2, .output_count = 2};
        for (unsigned shift = 0; shift < 64; shift++) {
            job.count = 4096 / dtype_size(job.dtype) + random_below(64);
            job.streaming = random_below(2);
            check(job, (struct placement){.first = shift + 64 * random_below(2)});
            job.count /= 8;
            check(job, (struct placement){.step = shift});
        }
    }
}

static void test_copies(UNUSED void **state)
{
    struct reduce_job job = {.dtype = COLL_UINT8, .op = COLL_BOR, .input_count = 1};
    for (unsigned shifts = 0; shifts < 16 * 16; shifts++) {
        job.count = 1 + random_below(600);
        job.output_count = 1 + random_below(3);
        check(job, (struct placement){.first = shifts / 16, .step = shifts % 16});
    }
}

static void test_every_number_of_operands(UNUSED void **state)
{
    static const coll_dtype dtypes[] = {COLL_INT32, COLL_FLOAT16, COLL_BFLOAT16, COLL_FLOAT32};
    for (size_t type = 0; type < ARRAY_SIZE(dtypes); type++) {
        struct reduce_job job = {.dtype = dtypes[type], .count = 301};
        for (uint32_t n = 1; n <= 10; n++) {
            job.input_count = job.output_count = n;
            job.divisor = 0;
            check(job, (struct placement){.first = 8});
            job.divisor = n;
            check(job, (struct placement){.in_place = true});
        }
        job.input_count = job.output_count = runner->max_operands;
        job.factors = random_factors(job.dtype);
        check(job, (struct placement){.step = 4});
    }
}

/* Sums of two inputs into one or two outputs have loops of their own. */
static void test_sums_of_pairs(UNUSED void **state)
{
    static const coll_dtype dtypes[] = {COLL_FLOAT16, COLL_BFLOAT16, COLL_FLOAT32};
    for (size_t type = 0; type < ARRAY_SIZE(dtypes); type++) {
        struct reduce_job job = {.dtype = dtypes[type], .input_count = 2};
        for (job.output_count = 1; job.output_count <= 3; job.output_count++) {
            for (unsigned shape = 0; shape < 16; shape++) {
                job.count = 300 + random_below(300);
                job.divisor = shape % 4;
                job.saturate = job.dtype == COLL_FLOAT16 && (shape & 4);
                struct placement placement = random_placement(job.dtype);
                placement.in_place = shape & 8;
                check(job, placement);
            }
        }
    }
}

int suite_run_jobs(const struct runner *chosen)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_type_and_op),
        cmocka_unit_test(test_divisors_and_factors),
        cmocka_unit_test(test_wide_operands),
        cmocka_unit_test(test_every_short_count),
        cmocka_unit_test(test_every_misalignment),
        cmocka_unit_test(test_copies),
        cmocka_unit_test(test_every_number_of_operands),
        cmocka_unit_test(test_sums_of_pairs),
    };
    runner = chosen;
    return cmocka_run_group_tests_name("jobs", tests, pools_fill, NULL);
}
