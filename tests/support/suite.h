/*
 * Runs tests on real daemons and rank processes. A test is a function that every rank runs, once
 * for each of its layouts (see world.h), under the name "test/layout".
 *
 * Daemons serve one test after another. After each they must hold nothing, and in the end they
 * must exit with 0. The program's own process calls neither the library nor a GPU driver.
 *
 *     test-NAME [FILTER...] runs the tests whose name holds a FILTER, and none that starts with -;
 *                           a final $ matches the name's end
 *     COLLD_TEST_LAYOUT     n runs only each test's n-th layout, counted round and round
 *     COLLD_TEST_SEED       changes all random choices and data
 *     COLLD_TEST_TRUSTED    if set, the daemons trust their interfaces
 *     COLLD_TEST_SECONDS    how long one test may take; 60
 */
#pragma once

#include "tests/support/rank.h"

enum test_flag {
    TEST_UNJOINED = 1 << 0,      /* the rank is connected, but has no communicator */
    TEST_FRESH_DAEMONS = 1 << 1, /* that have served nobody */
    TEST_UNPREPARED = 1 << 2,    /* the suite's prepare() does not run */
};

struct test {
    const char *name; /* NULL ends a list */
    void (*run)(struct test_rank *self);
    const char *layouts; /* separated by spaces */
    unsigned flags;
};

struct suite {
    const struct test *const *lists; /* ends with NULL */
    void (*prepare)(int rank);       /* or NULL; runs before the rank connects */
    bool keeps_ranks;                /* rank processes serve one test after another */
};

int suite_main(const struct suite *suite, int argc, char **argv);

/* For a program with one list, whose every test gets new rank processes. */
static inline int tests_main(const struct test *tests, int argc, char **argv)
{
    return suite_main(&(struct suite){.lists = (const struct test *const[]){tests, NULL}}, argc,
                      argv);
}

/* A number from the environment. */
uint64_t suite_setting(const char *name, uint64_t fallback);
