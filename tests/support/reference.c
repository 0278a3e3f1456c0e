/*
 * Floats are held in doubles. A float32 sum, product or quotient that is computed as a double and
 * rounded again is correctly rounded, since a double has more than twice the precision.
 */
#include "tests/support/reference.h"

#include "base/util.h"
#include <fenv.h>
#include <math.h>
#include <string.h>

struct layout {
    int exponent_bits, fraction_bits;
    double largest;
    bool has_infinity, saturates;
};

static const struct layout layouts[DTYPE_COUNT] = {
    [COLL_FLOAT16] = {5, 10, 65504, true, false},
    [COLL_BFLOAT16] = {8, 7, 0x1.fep127, true, false},
    [COLL_FLOAT8_E4M3] = {4, 3, 448, false, true},
    [COLL_FLOAT8_E5M2] = {5, 2, 57344, true, true},
};

union single {
    float value;
    uint32_t bits;
};

union twice {
    double value;
    uint64_t bits;
};

static uint64_t low_bits(int count)
{
    return count == 64 ? UINT64_MAX : ((uint64_t)1 << count) - 1;
}

static uint64_t element_get(const void *data, size_t index, coll_dtype dtype)
{
    size_t size = dtype_size(dtype);
    const uint8_t *bytes = (const uint8_t *)data + index * size;
    uint64_t bits = 0;
    for (size_t i = 0; i < size; i++)
        bits |= (uint64_t)bytes[i] << 8 * i;
    return bits;
}

static void element_set(void *data, size_t index, coll_dtype dtype, uint64_t bits)
{
    size_t size = dtype_size(dtype);
    uint8_t *bytes = (uint8_t *)data + index * size;
    for (size_t i = 0; i < size; i++)
        bytes[i] = (uint8_t)(bits >> 8 * i);
}

static int layout_bias(const struct layout *layout)
{
    return (int)(low_bits(layout->exponent_bits) / 2);
}

static double narrow_magnitude(uint64_t bits, const struct layout *layout)
{
    uint64_t exponent = bits >> layout->fraction_bits & low_bits(layout->exponent_bits);
    uint64_t fraction = bits & low_bits(layout->fraction_bits);
    if (exponent == low_bits(layout->exponent_bits)) {
        if (layout->has_infinity)
            return fraction ? NAN : INFINITY;
        if (fraction == low_bits(layout->fraction_bits))
            return NAN;
    }
    int scale = -layout_bias(layout) - layout->fraction_bits;
    if (exponent == 0)
        return ldexp((double)fraction, 1 + scale);
    return ldexp((double)(fraction + (1U << layout->fraction_bits)), (int)exponent + scale);
}

static uint64_t narrow_magnitude_bits(double magnitude, const struct layout *layout)
{
    uint64_t infinity = low_bits(layout->exponent_bits) << layout->fraction_bits;
    if (isnan(magnitude))
        return infinity | low_bits(layout->fraction_bits);
    if (isinf(magnitude) && layout->has_infinity)
        return infinity;
    if (layout->saturates && magnitude > layout->largest)
        magnitude = layout->largest;

    /* Count steps of the spacing at this magnitude. A carry lands in the exponent field. */
    int lowest = 1 - layout_bias(layout);
    int exponent = magnitude == 0 || ilogb(magnitude) < lowest ? lowest : ilogb(magnitude);
    double steps = rint(ldexp(magnitude, layout->fraction_bits - exponent));
    if (ldexp(steps, exponent - layout->fraction_bits) > layout->largest)
        return infinity;
    return ((uint64_t)(exponent - lowest) << layout->fraction_bits) + (uint64_t)steps;
}

double reference_decode(uint64_t bits, coll_dtype dtype)
{
    if (dtype == COLL_FLOAT64)
        return (union twice){.bits = bits}.value;
    if (dtype == COLL_FLOAT32)
        return (union single){.bits = (uint32_t)bits}.value;
    double magnitude = narrow_magnitude(bits, &layouts[dtype]);
    return bits >> (8 * dtype_size(dtype) - 1) & 1 ? -magnitude : magnitude;
}

uint64_t reference_encode(double value, coll_dtype dtype)
{
    if (dtype == COLL_FLOAT64)
        return (union twice){.value = value}.bits;
    if (dtype == COLL_FLOAT32)
        return (union single){.value = (float)value}.bits;
    uint64_t sign = signbit(value) ? (uint64_t)1 << (8 * dtype_size(dtype) - 1) : 0;
    return sign | narrow_magnitude_bits(fabs(value), &layouts[dtype]);
}

static double accumulator_round(double value, coll_dtype dtype)
{
    return dtype == COLL_FLOAT64 ? value : (float)value;
}

static double float_combine(double a, double b, coll_op op)
{
    if (op == COLL_SUM)
        return a + b;
    if (op == COLL_PROD)
        return a * b;
    if (isnan(a) || isnan(b))
        return NAN;
    bool a_is_lower = a < b || (a == b && signbit(a));
    return a_is_lower == (op == COLL_MIN) ? a : b;
}

static uint64_t float_result(const struct reduce_job *job, size_t index)
{
    coll_dtype dtype = job->dtype;
    coll_dtype input_dtype = job->wide_inputs ? COLL_FLOAT32 : dtype;
    double result = 0;
    for (uint32_t i = 0; i < job->input_count; i++) {
        double value =
            reference_decode(element_get(job->inputs[i], index, input_dtype), input_dtype);
        if (job->factors)
            value = accumulator_round(value * reference_decode(job->factors[i], dtype), dtype);
        result = i ? accumulator_round(float_combine(result, value, job->op), dtype) : value;
    }
    if (job->divisor)
        result = accumulator_round(result / accumulator_round(job->divisor, dtype), dtype);
    if (job->wide_outputs)
        return reference_encode(result, COLL_FLOAT32);
    if (job->saturate && dtype == COLL_FLOAT16 && isfinite(result) && fabs(result) > 65504)
        result = copysign(65504, result);
    return reference_encode(result, dtype);
}

/* Holds every value of every integer type. */
__extension__ typedef __int128 integer;

static integer integer_value(uint64_t bits, coll_dtype dtype)
{
    int width = 8 * (int)dtype_size(dtype);
    bool is_signed =
        dtype == COLL_INT8 || dtype == COLL_INT16 || dtype == COLL_INT32 || dtype == COLL_INT64;
    integer value = bits & low_bits(width);
    return is_signed && value >> (width - 1) ? value - ((integer)1 << width) : value;
}

static uint64_t integer_combine(uint64_t a, uint64_t b, coll_op op, coll_dtype dtype)
{
    switch (op) {
    case COLL_SUM:
        return a + b;
    case COLL_PROD:
        return a * b;
    case COLL_MIN:
        return integer_value(a, dtype) < integer_value(b, dtype) ? a : b;
    case COLL_MAX:
        return integer_value(a, dtype) > integer_value(b, dtype) ? a : b;
    case COLL_BAND:
        return a & b;
    case COLL_BOR:
        return a | b;
    case COLL_BXOR:
        return a ^ b;
    default:
        abort();
    }
}

static uint64_t integer_result(const struct reduce_job *job, size_t index)
{
    uint64_t result = 0;
    for (uint32_t i = 0; i < job->input_count; i++) {
        uint64_t value = element_get(job->inputs[i], index, job->dtype);
        if (job->factors)
            value *= job->factors[i];
        result = i ? integer_combine(result, value, job->op, job->dtype) : value;
    }
    return job->divisor ? (uint64_t)(integer_value(result, job->dtype) / job->divisor) : result;
}

void reference_reduce(const struct reduce_job *job)
{
    fenv_t saved;
    fegetenv(&saved);
    fesetenv(FE_DFL_ENV);
    coll_dtype output_dtype = job->wide_outputs ? COLL_FLOAT32 : job->dtype;
    for (size_t index = 0; index < job->count; index++) {
        uint64_t bits =
            dtype_is_float(job->dtype) ? float_result(job, index) : integer_result(job, index);
        for (uint32_t i = 0; i < job->output_count; i++)
            element_set(job->outputs[i], index, output_dtype, bits);
    }
    fesetenv(&saved);
}

/* Between 2^-8 and 2^8, or 2^-4 and 2^4 for the 8-bit types. */
static uint64_t float_from_random(uint64_t random, coll_dtype dtype)
{
    int spread = dtype_size(dtype) == 1 ? 8 : 16;
    double significand = 1 + (double)(random >> 12) * 0x1p-52;
    double magnitude = ldexp(significand, (int)(random >> 1 & 15) % spread - spread / 2);
    return reference_encode(random & 1 ? -magnitude : magnitude, dtype);
}

void reference_fill(void *data, size_t count, coll_dtype dtype, uint64_t seed)
{
    uint64_t stream = hash_mix(0, seed);
    for (size_t i = 0; i < count; i++) {
        uint64_t random = hash_mix(stream, i);
        element_set(data, i, dtype,
                    dtype_is_float(dtype) ? float_from_random(random, dtype) : random);
    }
}

size_t reference_first_difference(const void *a, const void *b, size_t count, coll_dtype dtype)
{
    if (count == 0 || memcmp(a, b, count * dtype_size(dtype)) == 0)
        return count;
    for (size_t i = 0; i < count; i++) {
        uint64_t x = element_get(a, i, dtype);
        uint64_t y = element_get(b, i, dtype);
        if (x == y)
            continue;
        if (!dtype_is_float(dtype) || !isnan(reference_decode(x, dtype)) ||
            !isnan(reference_decode(y, dtype)))
            return i;
    }
    return count;
}
