/* Results that the contract spells out. They hold the reference to account as well. */
#include "tests/kernels/suite.h"

#include <math.h>
#include <string.h>

#define MAX_INPUTS 5
#define COUNT 531 /* several tiles and a ragged end, in every variant */

static const struct runner *runner;

/* Every element of input i is values[i]. Both are bits. */
static void check_bits(struct reduce_job job, const uint64_t *values, uint64_t result)
{
    static char data[MAX_INPUTS][COUNT * sizeof(uint64_t)];
    const void *inputs[MAX_INPUTS];
    size_t size = job.wide_inputs ? sizeof(float) : dtype_size(job.dtype);
    for (uint32_t i = 0; i < job.input_count; i++) {
        for (size_t k = 0; k < COUNT; k++)
            memcpy(data[i] + k * size, &values[i], size);
        inputs[i] = data[i];
    }
    job.inputs = inputs;
    job.output_count = 1;
    job.count = COUNT;

    const char *output = trial_run(runner, &job, (struct placement){0});
    coll_dtype dtype = job.wide_outputs ? COLL_FLOAT32 : job.dtype;
    for (size_t k = 0; k < COUNT; k++)
        assert_int_equal(
            reference_first_difference(output + k * dtype_size(dtype), &result, 1, dtype), 1);
}

static void check_value(struct reduce_job job, const double *values, double result)
{
    uint64_t bits[MAX_INPUTS];
    for (uint32_t i = 0; i < job.input_count; i++)
        bits[i] = reference_encode(values[i], job.wide_inputs ? COLL_FLOAT32 : job.dtype);
    coll_dtype dtype = job.wide_outputs ? COLL_FLOAT32 : job.dtype;
    uint64_t wanted = reference_encode(result, dtype);
    assert_true(isnan(result) || reference_decode(wanted, dtype) == result);
    check_bits(job, bits, wanted);
}

#define JOB(type, operation, inputs, ...)                                                          \
    ((struct reduce_job){.dtype = (type), .op = (operation), .input_count = (inputs), __VA_ARGS__})
#define SUM(type, inputs, ...) JOB(type, COLL_SUM, inputs, __VA_ARGS__)
#define VALUES(...) ((const double[]){__VA_ARGS__})
#define BITS(...) ((const uint64_t[]){__VA_ARGS__})

static const coll_dtype float_dtypes[] = {COLL_FLOAT16, COLL_BFLOAT16,    COLL_FLOAT32,
                                          COLL_FLOAT64, COLL_FLOAT8_E4M3, COLL_FLOAT8_E5M2};

static void test_encodings_are_the_standard_ones(UNUSED void **state)
{
    static const struct {
        coll_dtype dtype;
        uint64_t bits;
        double value;
    } known[] = {
        {COLL_FLOAT16, 0x3c00, 1},           {COLL_FLOAT16, 0xfbff, -65504},
        {COLL_FLOAT16, 0x0001, 0x1p-24},     {COLL_FLOAT16, 0x7c00, INFINITY},
        {COLL_FLOAT16, 0x7c01, NAN},         {COLL_BFLOAT16, 0xc049, -3.140625},
        {COLL_BFLOAT16, 0x0001, 0x1p-133},   {COLL_BFLOAT16, 0x7f80, INFINITY},
        {COLL_FLOAT8_E4M3, 0x7e, 448},       {COLL_FLOAT8_E4M3, 0x78, 256},
        {COLL_FLOAT8_E4M3, 0x81, -0x1p-9},   {COLL_FLOAT8_E4M3, 0xff, NAN},
        {COLL_FLOAT8_E5M2, 0x7b, 57344},     {COLL_FLOAT8_E5M2, 0x01, 0x1p-16},
        {COLL_FLOAT8_E5M2, 0xfc, -INFINITY}, {COLL_FLOAT8_E5M2, 0x7d, NAN},
    };
    for (size_t i = 0; i < ARRAY_SIZE(known); i++) {
        uint64_t single = reference_encode(known[i].value, COLL_FLOAT32);
        check_bits(SUM(known[i].dtype, 1, .wide_outputs = true), &known[i].bits, single);
        check_bits(SUM(known[i].dtype, 1, .wide_inputs = true), &single, known[i].bits);
    }
}

static void test_narrow_sums_round_once(UNUSED void **state)
{
    check_value(SUM(COLL_BFLOAT16, 5, ), VALUES(256, 1, 1, 1, 1), 260);
    check_value(SUM(COLL_FLOAT16, 3, ), VALUES(2048, 1, 1), 2050);
    check_value(SUM(COLL_BFLOAT16, 2, ), VALUES(256, 1), 256);
    check_value(SUM(COLL_BFLOAT16, 2, ), VALUES(258, 1), 260);
    check_value(SUM(COLL_BFLOAT16, 2, .wide_outputs = true), VALUES(256, 1), 257);
}

static void test_inputs_combine_from_left_to_right(UNUSED void **state)
{
    check_value(SUM(COLL_FLOAT32, 3, ), VALUES(0x1p24, 1, -0x1p24), 0);
    check_value(SUM(COLL_FLOAT32, 3, ), VALUES(0x1p24, -0x1p24, 1), 1);
}

static void test_factors_round_before_the_sum(UNUSED void **state)
{
    check_value(SUM(COLL_BFLOAT16, 2, .factors = BITS(0x3f00, 0x3f00)), VALUES(1, 2), 1.5);

    /* The square's last bit is lost; a fused multiply-add would keep it, as the whole result. */
    double x = 1 + 0x1p-12;
    const uint64_t *factors =
        BITS(reference_encode(1, COLL_FLOAT32), reference_encode(x, COLL_FLOAT32));
    check_value(SUM(COLL_FLOAT32, 2, .factors = factors), VALUES(-1 - 0x1p-11, x), 0);
}

static void test_overflow(UNUSED void **state)
{
    check_value(SUM(COLL_FLOAT8_E4M3, 2, ), VALUES(448, 18), 448);
    check_value(SUM(COLL_FLOAT8_E4M3, 1, .wide_inputs = true), VALUES(-INFINITY), -448);
    check_value(SUM(COLL_FLOAT8_E5M2, 2, ), VALUES(57344, 4096), 57344);
    check_value(SUM(COLL_FLOAT8_E5M2, 2, ), VALUES(INFINITY, -4096), INFINITY);
    check_value(SUM(COLL_FLOAT16, 2, ), VALUES(65504, 15), 65504);
    check_value(SUM(COLL_FLOAT16, 2, ), VALUES(65504, 16), INFINITY);
    check_value(SUM(COLL_FLOAT16, 2, .saturate = true), VALUES(-65504, -65504), -65504);
    check_value(SUM(COLL_FLOAT16, 2, .saturate = true), VALUES(INFINITY, 1), INFINITY);
    check_value(SUM(COLL_FLOAT16, 2, .divisor = 2), VALUES(65504, 65504), 65504);
    check_value(SUM(COLL_FLOAT16, 3, .divisor = 3, .saturate = true), VALUES(65504, 65504, 65504),
                65504);
    check_value(SUM(COLL_FLOAT16, 3, .divisor = 2, .saturate = true), VALUES(65504, 65504, 65504),
                65504);
    check_value(SUM(COLL_FLOAT16, 2, .divisor = 2, .saturate = true), VALUES(INFINITY, 1),
                INFINITY);
    check_value(SUM(COLL_BFLOAT16, 2, ), VALUES(0x1.fep127, 0x1p119), INFINITY);
}

static void test_integer_averages(UNUSED void **state)
{
    check_bits(SUM(COLL_INT32, 2, .divisor = 2), BITS(3, 4), 3);
    check_bits(SUM(COLL_INT32, 2, .divisor = 2), BITS(-3, -4), -3);
    check_bits(SUM(COLL_INT8, 2, .divisor = 2), BITS(100, 101), -27);
    check_bits(SUM(COLL_UINT8, 2, .divisor = 2), BITS(200, 101), 22);
    check_bits(SUM(COLL_INT8, 1, .divisor = 128), BITS(-128), -1);
    check_bits(SUM(COLL_UINT8, 1, .divisor = 256), BITS(255), 0);
    check_bits(SUM(COLL_INT32, 1, .divisor = UINT32_MAX), BITS(-5), 0);
    check_bits(SUM(COLL_INT64, 1, .divisor = 1), BITS(INT64_MIN), INT64_MIN);
    check_bits(SUM(COLL_UINT64, 1, .divisor = 3), BITS(UINT64_MAX), UINT64_MAX / 3);
}

static void test_extremes_keep_nan(UNUSED void **state)
{
    for (size_t type = 0; type < ARRAY_SIZE(float_dtypes); type++) {
        for (size_t rank = 0; rank < 4; rank++) {
            double values[] = {1, 2, 3, 4};
            values[rank] = NAN;
            check_value(JOB(float_dtypes[type], COLL_MIN, 4, ), values, NAN);
            check_value(JOB(float_dtypes[type], COLL_MAX, 4, ), values, NAN);
        }
    }
}

static void test_zeros_keep_their_sign(UNUSED void **state)
{
    for (size_t type = 0; type < ARRAY_SIZE(float_dtypes); type++) {
        coll_dtype dtype = float_dtypes[type];
        check_value(SUM(dtype, 2, ), VALUES(-0.0, -0.0), -0.0);
        check_value(SUM(dtype, 3, .divisor = 3), VALUES(-0.0, -0.0, -0.0), -0.0);
        check_value(JOB(dtype, COLL_MIN, 2, ), VALUES(0.0, -0.0), -0.0);
        check_value(JOB(dtype, COLL_MIN, 2, ), VALUES(-0.0, 0.0), -0.0);
        check_value(JOB(dtype, COLL_MAX, 2, ), VALUES(0.0, -0.0), 0.0);
        check_value(JOB(dtype, COLL_MAX, 2, ), VALUES(-0.0, 0.0), 0.0);
    }
}

static void test_subnormals_are_kept(UNUSED void **state)
{
    for (size_t type = 0; type < ARRAY_SIZE(float_dtypes); type++) {
        check_bits(SUM(float_dtypes[type], 2, ), BITS(1, 2), 3);
        check_bits(SUM(float_dtypes[type], 2, .divisor = 2), BITS(1, 2), 2);
        check_bits(SUM(float_dtypes[type], 2, .divisor = 3), BITS(1, 2), 1);
        check_bits(JOB(float_dtypes[type], COLL_MAX, 2, ), BITS(1, 2), 2);
    }
}

int suite_run_cases(const struct runner *chosen)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_encodings_are_the_standard_ones),
        cmocka_unit_test(test_narrow_sums_round_once),
        cmocka_unit_test(test_inputs_combine_from_left_to_right),
        cmocka_unit_test(test_factors_round_before_the_sum),
        cmocka_unit_test(test_overflow),
        cmocka_unit_test(test_integer_averages),
        cmocka_unit_test(test_extremes_keep_nan),
        cmocka_unit_test(test_zeros_keep_their_sign),
        cmocka_unit_test(test_subnormals_are_kept),
    };
    runner = chosen;
    return cmocka_run_group_tests_name("cases", tests, NULL, NULL);
}
