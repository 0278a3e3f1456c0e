/* The scheduler here is make-believe: every yield is slow, and it switches only when told to. */
#include "base/backoff.h"
#include "tests/support/unit.h"

#include <sys/resource.h>

static bool switching;
static long switches;
static uint64_t yield_time = 5 * MICROSECOND;
static unsigned yields;
static uint64_t throttlings;

int __wrap_sched_yield(void);
int __wrap_getrusage(int who, struct rusage *usage);

uint64_t __wrap_cpu_quota_throttlings(void);

uint64_t __wrap_cpu_quota_throttlings(void)
{
    return throttlings;
}

int __wrap_sched_yield(void)
{
    switches += switching;
    yields++;
    for (uint64_t until = clock_now() + yield_time; clock_now() < until;)
        continue;
    return 0;
}

int __wrap_getrusage(UNUSED int who, struct rusage *usage)
{
    usage->ru_nivcsw = switches;
    return 0;
}

static void wait_until_shared_is(bool expected)
{
    uint64_t deadline = clock_now() + 30 * SECOND;
    while (backoff_core_is_shared() != expected) {
        assert_true(clock_now() < deadline);
        for (struct backoff backoff = {0}; backoff_pause(&backoff);)
            continue;
    }
}

static void only_switches_keep_a_core_shared(void **state UNUSED)
{
    for (int turn = 0; turn < 4; turn++) {
        switching = !switching;
        wait_until_shared_is(switching);
    }
}

/* Returns how long it lasted. */
static uint64_t wait_out_backoff(void)
{
    uint64_t start = clock_now();
    for (struct backoff backoff = {0}; backoff_pause(&backoff);)
        continue;
    return clock_now() - start;
}

static void settle_alone(void)
{
    switching = false;
    wait_until_shared_is(false);
    for (yields = 0; !yields;) /* until no ban is left */
        wait_out_backoff();
}

static void a_thread_outwaits_one_that_it_woke(void **state UNUSED)
{
    settle_alone();
    uint64_t start = clock_now();
    backoff_note_waking();
    wait_out_backoff();
    assert_true(clock_now() - start >= 8 * MILLISECOND);
}

/* A ban would end the wait at the first yield. */
static void a_slow_yield_without_a_switch_is_no_reason_to_sleep(void **state UNUSED)
{
    settle_alone();
    yield_time = 2 * MILLISECOND;
    a_thread_outwaits_one_that_it_woke(NULL);
    yield_time = 5 * MICROSECOND;
}

/* Alone on its core, it would yield in every wait. */
static void a_throttled_thread_sleeps_early(void **state UNUSED)
{
    settle_alone();
    throttlings++;
    usleep(101000);
    wait_out_backoff();
    yields = 0;
    for (int waits = 0; waits < 20; waits++)
        wait_out_backoff();
    assert_int_equal(yields, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_switches_keep_a_core_shared),
        cmocka_unit_test(a_thread_outwaits_one_that_it_woke),
        cmocka_unit_test(a_slow_yield_without_a_switch_is_no_reason_to_sleep),
        cmocka_unit_test(a_throttled_thread_sleeps_early),
    };
    return cmocka_run_group_tests_name("backoff", tests, NULL, NULL);
}
