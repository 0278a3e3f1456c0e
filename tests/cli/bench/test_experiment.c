/* What colld-bench --tune tries, and concludes from given times. */
#include "cli/bench/experiment.h"

#include "base/text.h"
#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

/* Measures of 1, 2, 4, 8 and 16 KiB, where the point usually is 4 KiB. Below the point, each
 * takes 1. */
static uint64_t conclusion(const double large[5])
{
    struct experiment experiment = {.usual = 4 * KIB, .count = 5};
    for (size_t i = 0; i < experiment.count; i++)
        experiment.sizes[i] = (struct timed_size){0, KIB << i, 1, large[i]};
    return experiment_conclude(&experiment);
}

static void the_point_moves_only_for_a_clear_gain(UNUSED void **state)
{
    assert_int_equal(conclusion((double[]){2, 2, .5, .5, .5}), 0);
    assert_int_equal(conclusion((double[]){.95, .95, 1.05, 1.05, 1.05}), 0);
    assert_int_equal(conclusion((double[]){2, .5, .5, .5, .5}), 2 * KIB);
    assert_int_equal(conclusion((double[]){.5, .5, .5, .5, .5}), KIB);
    assert_int_equal(conclusion((double[]){2, 2, 2, 2, .5}), 16 * KIB);
    assert_int_equal(conclusion((double[]){2, 2, 2, 2, 2}), 32 * KIB);
    /* One odd time does not outweigh its neighbours. */
    assert_int_equal(conclusion((double[]){.7, 2, .5, .5, .5}), 0);
    assert_int_equal(conclusion((double[]){2, 2, 2, .9, 2}), 32 * KIB);
}

static void assert_tried(struct job_shape job, const char *expected)
{
    char points[256] = "";
    struct experiment experiment;
    for (size_t i = 0; experiment_design(&experiment, i, &job); i++)
        if (experiment.count)
            text_append(points, sizeof points, "%s ", experiment.point);
    assert_string_equal(points, expected);
}

static void each_layout_tries_its_own_points(UNUSED void **state)
{
    assert_tried((struct job_shape){2, 1, false, 4}, "large_post large_output daemon_lane_host ");
    assert_tried((struct job_shape){2, 1, true, 4}, "daemon_lane_gpu ");
    assert_tried((struct job_shape){2, 2, false, 1}, "large_reduce large_exchange ");
    assert_tried((struct job_shape){8192, 1024, true, 4},
                 "large_reduce large_broadcast large_exchange ");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_point_moves_only_for_a_clear_gain),
        cmocka_unit_test(each_layout_tries_its_own_points),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
