/* The scheduler here is make-believe: every yield is slow, and it switches only when told to. */
#include "base/patience.h"
#include "tests/unit/core/unit.h"

#include <sys/resource.h>

static bool switching;
static long switches;

int __wrap_sched_yield(void);
int __wrap_getrusage(int who, struct rusage *usage);

int __wrap_sched_yield(void)
{
    switches += switching;
    for (uint64_t until = clock_now() + 5 * MICROSECOND; clock_now() < until;)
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
    while (patience_core_is_shared() != expected) {
        assert_true(clock_now() < deadline);
        for (struct patience patience = {0}; patience_pause(&patience);)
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

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(only_switches_keep_a_core_shared)};
    return cmocka_run_group_tests_name("patience", tests, NULL, NULL);
}
