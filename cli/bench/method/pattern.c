/*
 * All values are integers. Integer types take any bits, since they wrap. Floating-point types take
 * values so small that every partial result fits their significand, or float32's if the
 * result is rounded once.
 *
 * Inputs repeat with a prime period, so large buffers fill and check at memory speed, while data
 * that a library moves by some number of its chunks still lands out of step.
 */
#include "cli/bench/method/pattern.h"

#include <float.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "an element is the low bytes of a word");

static const struct number_format {
    unsigned bytes;
    bool is_signed;
    unsigned fraction_bits; /* 0 for integers */
    uint64_t largest;       /* finite value, where that matters */
} formats[] = {
    [COLL_INT8] = {1, true, 0, 0},
    [COLL_UINT8] = {1, false, 0, 0},
    [COLL_INT16] = {2, true, 0, 0},
    [COLL_UINT16] = {2, false, 0, 0},
    [COLL_INT32] = {4, true, 0, 0},
    [COLL_UINT32] = {4, false, 0, 0},
    [COLL_INT64] = {8, true, 0, 0},
    [COLL_UINT64] = {8, false, 0, 0},
    [COLL_FLOAT16] = {2, true, 10, 65504},
    [COLL_BFLOAT16] = {2, true, 7, INT64_MAX},
    [COLL_FLOAT32] = {4, true, 23, INT64_MAX},
    [COLL_FLOAT64] = {8, true, 52, INT64_MAX},
    [COLL_FLOAT8_E4M3] = {1, true, 3, 448},
    [COLL_FLOAT8_E5M2] = {1, true, 2, 57344},
};

/* What is left of value in an integer type, extended to 64 bits again. */
static uint64_t integer_wrap(const struct number_format *format, uint64_t value)
{
    unsigned spare = 64 - 8 * format->bytes;
    return format->is_signed ? (uint64_t)((int64_t)(value << spare) >> spare)
                             : value << spare >> spare;
}

/* To nearest even. */
static uint64_t magnitude_round(const struct number_format *format, uint64_t magnitude)
{
    int dropped = 63 - __builtin_clzll(magnitude) - (int)format->fraction_bits;
    if (dropped <= 0)
        return magnitude;
    uint64_t step = (uint64_t)1 << dropped;
    return (magnitude + step / 2 - 1 + (magnitude >> dropped & 1)) & -step;
}

/* The bits of an integer that lies within the format's range. */
static uint64_t format_encode(const struct number_format *format, uint64_t value)
{
    if (!format->fraction_bits || !value)
        return value;
    uint64_t negative = value >> 63, magnitude = magnitude_round(format, negative ? -value : value);
    unsigned sign_bit = 8 * format->bytes - 1, zeros = (unsigned)__builtin_clzll(magnitude);
    uint64_t bias = ((uint64_t)1 << (sign_bit - format->fraction_bits - 1)) - 1;
    uint64_t fraction = magnitude << zeros << 1 >> (64 - format->fraction_bits);
    return negative << sign_bit | (63 - zeros + bias) << format->fraction_bits | fraction;
}

/* How many steps all ranks' magnitudes may add up to. An average's step is the number of ranks. */
static uint64_t float_budget(const struct pattern *pattern)
{
    const struct number_format *format = &formats[pattern->dtype];
    uint64_t exact = (uint64_t)2 << format->fraction_bits, ranks = (uint64_t)pattern->ranks;
    if (pattern->op == COLL_AVG)
        return min_u64(exact / (ranks >> __builtin_ctzll(ranks)), format->largest / ranks);
    bool sums = pattern->op == COLL_SUM || pattern->op == COLL_PREMUL_SUM;
    if (sums && pattern->rounds_once && format->bytes < sizeof(float))
        exact = min_u64(min_u64(exact * ranks, format->largest), 1 << FLT_MANT_DIG);
    return pattern->op == COLL_PREMUL_SUM ? exact / 2 : exact;
}

static int64_t float_input(const struct pattern *pattern, int rank, size_t index, uint64_t random)
{
    uint64_t ranks = (uint64_t)pattern->ranks, budget = float_budget(pattern);
    /* Where not all ranks may contribute to an element, they take turns. */
    uint64_t position = (index + (uint64_t)rank) % ranks, most;
    int64_t sign = random >> 63 ? -1 : 1;
    switch (pattern->op) {
    case COLL_PROD:
        most = position == 0 ? 3 : position < 3 ? 2 : 1;
        return sign * (int64_t)(1 + random % most);
    case COLL_MIN:
    case COLL_MAX:
        return sign * (int64_t)(1 + random % budget);
    default:
        most = budget / ranks + (position < budget % ranks);
        if (pattern->op == COLL_AVG)
            sign *= pattern->ranks;
        return most ? sign * (int64_t)(1 + random % most) : 0;
    }
}

static uint64_t input_at(const struct pattern *pattern, int rank, size_t index)
{
    const struct number_format *format = &formats[pattern->dtype];
    uint64_t random = hash_mix(hash_mix(pattern->seed, (uint64_t)rank << 32), index);
    if (format->fraction_bits)
        return (uint64_t)float_input(pattern, rank, index, random);
    /* A long product of even numbers would wrap to 0. */
    return integer_wrap(format, pattern->op == COLL_PROD ? random | 1 : random);
}

static uint64_t factor_of(int rank)
{
    return rank % 2 ? (uint64_t)-1 : 2;
}

static uint64_t combine(const struct pattern *pattern, uint64_t a, uint64_t b)
{
    bool less = formats[pattern->dtype].is_signed ? (int64_t)a < (int64_t)b : a < b;
    switch (pattern->op) {
    case COLL_PROD:
        return a * b;
    case COLL_MIN:
        return less ? a : b;
    case COLL_MAX:
        return less ? b : a;
    case COLL_BAND:
        return a & b;
    case COLL_BOR:
        return a | b;
    case COLL_BXOR:
        return a ^ b;
    default:
        return a + b;
    }
}

static uint64_t reduction_at(const struct pattern *pattern, size_t index)
{
    const struct number_format *format = &formats[pattern->dtype];
    uint64_t result = 0;
    for (int rank = 0; rank < pattern->ranks; rank++) {
        uint64_t value = input_at(pattern, rank, index);
        if (pattern->op == COLL_PREMUL_SUM)
            value *= factor_of(rank);
        result = rank ? combine(pattern, result, value) : value;
    }
    if (pattern->op != COLL_AVG)
        return result;
    if (!format->fraction_bits)
        result = integer_wrap(format, result);
    return format->is_signed ? (uint64_t)((int64_t)result / pattern->ranks)
                             : result / (uint64_t)pattern->ranks;
}

/* Writes the span's first period, with the bits of flip inverted, and returns its bytes. */
static size_t period_write(const struct pattern *pattern, struct pattern_span span, uint64_t flip,
                           char *buffer)
{
    const struct number_format *format = &formats[pattern->dtype];
    size_t count = min_u64(span.count, PATTERN_PERIOD);
    for (size_t i = 0; i < count; i++) {
        size_t index = (span.first + i) % PATTERN_PERIOD;
        uint64_t value = span.rank == PATTERN_REDUCED ? reduction_at(pattern, index)
                                                      : input_at(pattern, span.rank, index);
        uint64_t bits = format_encode(format, value) ^ flip;
        memcpy(buffer + i * format->bytes, &bits, format->bytes);
    }
    return count * format->bytes;
}

static void span_write(const struct pattern *pattern, struct pattern_span span, uint64_t flip,
                       char *buffer)
{
    size_t period = period_write(pattern, span, flip, buffer);
    size_t bytes = span.count * formats[pattern->dtype].bytes;
    for (size_t at = period; at < bytes; at += period)
        memcpy(buffer + at, buffer, min_u64(period, bytes - at));
}

const char *pattern_refusal(const struct pattern *pattern)
{
    if (!formats[pattern->dtype].fraction_bits)
        return NULL;
    if (pattern->op == COLL_BAND || pattern->op == COLL_BOR || pattern->op == COLL_BXOR)
        return "the bitwise ops take integer types only";
    return float_budget(pattern) ? NULL : "the type is too narrow to average so many ranks exactly";
}

void pattern_fill(const struct pattern *pattern, struct pattern_span span, void *buffer)
{
    span_write(pattern, span, 0, buffer);
}

void pattern_poison(const struct pattern *pattern, struct pattern_span span, void *buffer)
{
    span_write(pattern, span, UINT64_MAX, buffer);
}

uint64_t pattern_count_wrong(const struct pattern *pattern, struct pattern_span span,
                             const void *buffer)
{
    char expected[PATTERN_PERIOD * sizeof(uint64_t)];
    size_t element = formats[pattern->dtype].bytes, bytes = span.count * element;
    size_t period = period_write(pattern, span, 0, expected);
    uint64_t wrong = 0;
    for (size_t at = 0; at < bytes; at += period) {
        const char *found = (const char *)buffer + at;
        size_t length = min_u64(period, bytes - at);
        if (memcmp(found, expected, length) == 0)
            continue;
        for (size_t i = 0; i < length; i += element)
            wrong += memcmp(found + i, expected + i, element) != 0;
    }
    return wrong;
}

void pattern_factor(const struct pattern *pattern, int rank, void *factor)
{
    const struct number_format *format = &formats[pattern->dtype];
    uint64_t bits = format_encode(format, factor_of(rank));
    memcpy(factor, &bits, format->bytes);
}
