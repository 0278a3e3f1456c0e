/* Counts and offsets past 32 bits. These need 9 GiB of memory, so they run only when asked for. */
#include "tests/support/suite.h"
#include "tests/support/trial.h"

#include <stdio.h>

#define GIB (1024 * MIB)

static void huge_run(struct test_rank *self, const struct recipe *recipe)
{
    CHECK_OK(rank_join(self, "huge", &(coll_comm_options){.timeout_ms = 200 * 1000}));
    trial_run(self, recipe);
}

static void test_alltoall(struct test_rank *self)
{
    huge_run(self, &(struct recipe){ALLTOALL, COLL_UINT8, .count = GIB + 12345});
}

static void test_allgather(struct test_rank *self)
{
    huge_run(self, &(struct recipe){ALLGATHER, COLL_UINT8, .count = 2 * GIB + 1, .in_place = true});
}

static void test_shared_allreduce(struct test_rank *self)
{
    huge_run(self, &(struct recipe){ALLREDUCE, COLL_INT8, .count = 4 * GIB + 5, .in_place = true,
                                    .memory = {&memory_shared, &memory_shared}});
}

static const struct test tests[] = {
    {"alltoall", test_alltoall, "aa AA ab", TEST_UNJOINED},
    {"allgather", test_allgather, "aa AA ab", TEST_UNJOINED},
    {"shared-allreduce", test_shared_allreduce, "aa AA ab", TEST_UNJOINED},
    {0},
};

int main(int argc, char **argv)
{
    if (!suite_setting("COLLD_TEST_HUGE", 0)) {
        puts("skipped: these tests need 9 GiB of memory; set COLLD_TEST_HUGE=1 to run them");
        return EXIT_SKIPPED;
    }
    setenv("COLLD_TEST_SECONDS", "300", 0);
    return tests_main(tests, argc, argv);
}
