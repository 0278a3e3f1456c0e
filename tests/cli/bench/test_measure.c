/* colld-bench's data, its checker and its timing method. */
#include "cli/bench/method/measure.h"
#include "cli/bench/method/pattern.h"
#include "tests/support/reference.h"
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

#define COUNT 100
#define MOST_RANKS 33

static uint64_t inputs[MOST_RANKS][COUNT], factors[MOST_RANKS], output[COUNT];

/* Reduces ranks [first, first + count) backwards, with the arithmetic contract's reference. */
static void reduce_backwards(const struct pattern *pattern, int first, int count, void *result)
{
    const void *operands[MOST_RANKS];
    uint64_t weights[MOST_RANKS];
    for (int i = 0; i < count; i++) {
        operands[i] = inputs[first + count - 1 - i];
        weights[i] = factors[first + count - 1 - i];
    }
    bool average = pattern->op == COLL_AVG, weighted = pattern->op == COLL_PREMUL_SUM;
    reference_reduce(&(struct reduce_job){.inputs = operands,
                                          .outputs = &result,
                                          .input_count = (uint32_t)count,
                                          .output_count = 1,
                                          .count = COUNT,
                                          .dtype = pattern->dtype,
                                          .op = average || weighted ? COLL_SUM : pattern->op,
                                          .factors = weighted ? weights : NULL,
                                          .divisor = average ? (uint32_t)pattern->ranks : 0});
}

static void assert_exact(const struct pattern *pattern)
{
    for (int rank = 0; rank < pattern->ranks; rank++) {
        pattern_fill(pattern, (struct pattern_span){rank, 0, COUNT}, inputs[rank]);
        factors[rank] = 0;
        pattern_factor(pattern, rank, &factors[rank]);
    }
    struct pattern_span reduced = {PATTERN_REDUCED, 0, COUNT};
    reduce_backwards(pattern, 0, pattern->ranks, output);
    assert_int_equal(pattern_count_wrong(pattern, reduced, output), 0);
    if (pattern->op == COLL_AVG || pattern->op == COLL_PREMUL_SUM)
        return;
    /* The other extreme: round to the element type after every step. */
    for (int rank = pattern->ranks - 2; rank >= 0; rank--)
        reduce_backwards(pattern, rank, 2, inputs[rank]);
    assert_int_equal(pattern_count_wrong(pattern, reduced, inputs[0]), 0);
}

static void reductions_are_exact_in_any_order(UNUSED void **state)
{
    static const int sizes[] = {1, 2, 3, 7, 8, MOST_RANKS};
    int refused = 0;
    for (int dtype = 0; dtype < DTYPE_COUNT; dtype++) {
        for (int op = 0; op < OP_COUNT; op++) {
            for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
                struct pattern pattern = {(coll_dtype)dtype, (coll_op)op, sizes[i], 7, false};
                if (pattern_refusal(&pattern))
                    refused++;
                else
                    assert_exact(&pattern);
            }
        }
    }
    /* Three bitwise ops on six floating-point types, and fp8 averages of 33 ranks. */
    assert_int_equal(refused, ARRAY_SIZE(sizes) * 3 * 6 + 2);
}

static void rounding_a_partial_sum_is_noticed(UNUSED void **state)
{
    for (int dtype = 0; dtype < DTYPE_COUNT; dtype++) {
        for (int ranks = 4; dtype_is_narrow((coll_dtype)dtype) && ranks <= MOST_RANKS;
             ranks += 29) {
            struct pattern pattern = {(coll_dtype)dtype, COLL_SUM, ranks, 7, true};
            struct pattern_span reduced = {PATTERN_REDUCED, 0, COUNT};
            for (int rank = 0; rank < ranks; rank++)
                pattern_fill(&pattern, (struct pattern_span){rank, 0, COUNT}, inputs[rank]);
            reduce_backwards(&pattern, 0, ranks, output);
            assert_int_equal(pattern_count_wrong(&pattern, reduced, output), 0);
            reduce_backwards(&pattern, 1, ranks - 1, inputs[1]);
            reduce_backwards(&pattern, 0, 2, output);
            assert_true(pattern_count_wrong(&pattern, reduced, output));
        }
    }
}

static void the_checker_counts_each_wrong_element(UNUSED void **state)
{
    enum { LONG = 20000 };
    static unsigned char buffer[LONG * sizeof(uint64_t)];
    for (int dtype = 0; dtype < DTYPE_COUNT; dtype++) {
        struct pattern pattern = {(coll_dtype)dtype, COLL_SUM, 3, 7, false};
        struct pattern_span span = {PATTERN_REDUCED, 5, LONG};
        size_t element = dtype_size(pattern.dtype);
        pattern_poison(&pattern, span, buffer);
        assert_int_equal(pattern_count_wrong(&pattern, span, buffer), LONG);
        pattern_fill(&pattern, span, buffer);
        assert_int_equal(pattern_count_wrong(&pattern, span, buffer), 0);
        buffer[0] ^= 1;
        buffer[LONG * element - 1] ^= 0x80;
        assert_int_equal(pattern_count_wrong(&pattern, span, buffer), 2);
    }
}

static void misplaced_data_is_noticed(UNUSED void **state)
{
    for (int dtype = 0; dtype < DTYPE_COUNT; dtype++) {
        struct pattern pattern = {(coll_dtype)dtype, COLL_SUM, 4, 7, false}, reseeded = pattern;
        reseeded.seed++;
        pattern_fill(&pattern, (struct pattern_span){1, 0, COUNT}, output);
        assert_true(pattern_count_wrong(&pattern, (struct pattern_span){2, 0, COUNT}, output));
        assert_true(pattern_count_wrong(&reseeded, (struct pattern_span){1, 0, COUNT}, output));
        for (size_t shift = 1; shift <= MIB; shift *= 2)
            assert_true(
                pattern_count_wrong(&pattern, (struct pattern_span){1, shift, COUNT}, output));
    }
}

static void statistics_are_the_usual_ones(UNUSED void **state)
{
    double samples[200];
    for (size_t i = 0; i < ARRAY_SIZE(samples); i++)
        samples[i] = i ? 200 - (double)i : 10100;
    struct measurement result;
    measurement_summarize(&result, samples, ARRAY_SIZE(samples));
    assert_true(result.median == 100.5 && result.p99 == 198 && result.mean == 150);
    measurement_summarize(&result, samples, 1);
    assert_true(result.median == 1 && result.p99 == 1 && result.mean == 1);
}

/* A subject that logs the last steps taken on it, each run of one step as a single letter. */
struct log {
    char steps[16];
    uint64_t calls; /* since the last load */
};

static bool log_step(void *context, char step)
{
    char *steps = ((struct log *)context)->steps;
    if (steps[14] != step) {
        memmove(steps, steps + 1, 14);
        steps[14] = step;
    }
    return true;
}

static bool log_load(void *context, UNUSED uint64_t seed)
{
    ((struct log *)context)->calls = 0;
    return log_step(context, 'L');
}

static bool log_run(void *context, uint64_t calls)
{
    for (volatile uint64_t i = 0; i < calls; i++)
        ((struct log *)context)->calls++;
    return log_step(context, 'r');
}

static bool log_check(void *context, uint64_t *wrong)
{
    ++*wrong;
    return log_step(context, 'C');
}

static bool log_refresh(void *context)
{
    return log_step(context, 'f');
}

static bool log_barrier(void *context)
{
    return log_step(context, '|');
}

static bool log_combine(UNUSED void *context, UNUSED double *values, UNUSED size_t count,
                        UNUSED coll_op op)
{
    return true;
}

static void assert_ends_with(struct method method, const char *steps, uint64_t checked_calls)
{
    struct log log = {0};
    struct workload workload = {&log,        log_load,    log_run,    log_check,
                                log_refresh, log_barrier, log_combine};
    struct measurement result;
    method.duration = MILLISECOND;
    method.iterations = 2;
    assert_true(measure(&workload, &method, &result));
    assert_string_equal(log.steps + 15 - strlen(steps), steps);
    assert_int_equal(result.samples * result.batch, 2);
    assert_int_equal(log.calls, checked_calls);
    assert_int_equal(result.wrong, 2);
}

static void timed_calls_lie_between_two_checks(UNUSED void **state)
{
    assert_ends_with((struct method){0}, "LrCrL|r|C", 2);
    assert_ends_with((struct method){.spoils_input = true}, "LrCrL|r|LrC", 1);
    assert_ends_with((struct method){.fresh = true}, "L|f|rf|r|C", 2);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reductions_are_exact_in_any_order),
        cmocka_unit_test(rounding_a_partial_sum_is_noticed),
        cmocka_unit_test(the_checker_counts_each_wrong_element),
        cmocka_unit_test(misplaced_data_is_noticed),
        cmocka_unit_test(statistics_are_the_usual_ones),
        cmocka_unit_test(timed_calls_lie_between_two_checks),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
