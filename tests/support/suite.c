#include "tests/support/suite.h"

#include "base/text.h"
#include "tests/support/job.h"

#include <ftw.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

/* Calls time out first, since their errors say more than a rank that is killed. */
#define CALL_TIMEOUT_MS "15000"

struct world *world;

struct tally {
    unsigned passed, failed;
    bool skipped;
};

uint64_t suite_setting(const char *name, uint64_t fallback)
{
    const char *text = getenv(name);
    uint64_t value = fallback;
    if (text && *text && !text_to_number(text, UINT64_MAX, &value)) {
        printf("%s must be a number, not \"%s\"\n", name, text);
        exit(EXIT_FAILURE);
    }
    return value;
}

static bool world_create(void)
{
    world = mmap(NULL, sizeof *world, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (world == MAP_FAILED)
        return false;
    const char *parent = getenv("TMPDIR");
    snprintf(world->folder, sizeof world->folder, "%s/colld-test.XXXXXX",
             parent && *parent == '/' && strlen(parent) < 40 ? parent : "/tmp");
    setenv("COLL_TIMEOUT_MS", CALL_TIMEOUT_MS, 1);
    unsetenv("COLL_TOKEN");
    unsetenv("COLL_COORDINATOR");
    return mkdtemp(world->folder);
}

static int entry_remove(const char *path, UNUSED const struct stat *status, UNUSED int kind,
                        UNUSED struct FTW *walk)
{
    return remove(path);
}

static bool daemons_start(void)
{
    for (int node = 0; node < MAX_NODES; node++) {
        bool needed = node == 0;
        for (int rank = 0; world->layout[rank]; rank++)
            needed |= layout_node(world->layout, rank) == node;
        struct daemon *daemon = &world->daemons[node];
        if (needed && !daemon->pid && !daemon_start(daemon, world->folder, (char)('a' + node)))
            return false;
    }
    return true;
}

static bool daemons_reap_killed(void)
{
    bool clean = true;
    for (int node = 0; node < MAX_NODES; node++) {
        int signal_number = atomic_exchange(&world->daemon_signals[node], 0);
        if (signal_number == SIGTERM)
            clean &= daemon_stop(&world->daemons[node]);
        else if (signal_number)
            process_kill(world->daemons[node].pid);
        if (signal_number)
            world->daemons[node].pid = 0;
    }
    return clean;
}

static bool daemons_await_empty(void)
{
    for (int node = 0; node < MAX_NODES; node++)
        if (world->daemons[node].pid && !daemon_await_empty(&world->daemons[node]))
            return false;
    return true;
}

static bool daemons_stop(void)
{
    bool clean = true;
    for (int node = 0; node < MAX_NODES; node++)
        clean &= daemon_stop(&world->daemons[node]);
    return clean;
}

static enum outcome test_run(const struct suite *suite, const struct test *test)
{
    if ((test->flags & TEST_FRESH_DAEMONS) && !daemons_stop())
        return OUTCOME_FAILED;
    if (!daemons_start())
        return OUTCOME_FAILED;
    world->test = test;
    world->serial++;
    enum outcome outcome = job_run(suite, suite_setting("COLLD_TEST_SECONDS", 60) * SECOND);
    if (!daemons_reap_killed())
        outcome = OUTCOME_FAILED;
    if (outcome == OUTCOME_PASSED &&
        !((suite->keeps_ranks || job_dismiss()) && daemons_await_empty()))
        outcome = OUTCOME_FAILED;
    if (outcome == OUTCOME_FAILED)
        daemons_stop();
    return outcome;
}

static bool filters_admit(char *const *filters, const char *name)
{
    bool asked = false, named = false;
    for (; *filters; filters++) {
        bool excludes = **filters == '-', matches = strstr(name, *filters + excludes);
        if (excludes && matches)
            return false;
        asked |= !excludes;
        named |= matches;
    }
    return named || !asked;
}

static void test_report(const struct suite *suite, const struct test *test, char *const *filters,
                        struct tally *tally)
{
    char name[128];
    int length = snprintf(name, sizeof name, "%s/%s$", test->name, world->layout) - 1;
    if (!filters_admit(filters, name) || tally->skipped || job_interrupted())
        return;
    world->seed = suite_setting("COLLD_TEST_SEED", 1);
    for (int i = 0; i < length; i++)
        world->seed = hash_mix(world->seed, (uint8_t)name[i]);

    uint64_t start = clock_now();
    enum outcome outcome = test_run(suite, test);
    tally->passed += outcome == OUTCOME_PASSED;
    tally->failed += outcome == OUTCOME_FAILED;
    tally->skipped = outcome == OUTCOME_SKIPPED;
    if (!tally->skipped)
        printf("%-6s %.*s (%.2f s)\n", outcome == OUTCOME_PASSED ? "ok" : "FAILED", length, name,
               (double)(clock_now() - start) / SECOND);
}

static void list_run(const struct suite *suite, const struct test *test, char *const *filters,
                     struct tally *tally)
{
    uint64_t only = suite_setting("COLLD_TEST_LAYOUT", 0);
    for (; test->name; test++) {
        uint64_t count = 1, index = 0;
        for (const char *letter = test->layouts; *letter; letter++)
            count += *letter == ' ';
        for (const char *rest = test->layouts; *rest; rest += strspn(rest, " ")) {
            int size = (int)strcspn(rest, " ");
            snprintf(world->layout, sizeof world->layout, "%.*s", size, rest);
            if (!only || (only - 1) % count == index++)
                test_report(suite, test, filters, tally);
            rest += size;
        }
    }
}

int suite_main(const struct suite *suite, int argc, char **argv)
{
    setvbuf(stdout, NULL, _IOLBF, 0);
    if (!world_create()) {
        perror("cannot prepare the tests");
        return EXIT_FAILURE;
    }
    prctl(PR_SET_CHILD_SUBREAPER, 1); /* for the children of ranks that die */
    job_catch_interrupts();

    struct tally tally = {0};
    for (const struct test *const *list = suite->lists; *list; list++)
        list_run(suite, *list, argv + (argc > 0), &tally);
    tally.failed += !job_dismiss();
    tally.failed += !daemons_stop();
    while (waitpid(-1, NULL, WNOHANG) > 0)
        continue;
    nftw(world->folder, entry_remove, 4, FTW_DEPTH | FTW_PHYS);

    if (tally.skipped && !tally.failed)
        return EXIT_SKIPPED;
    printf("%u passed, %u failed\n", tally.passed, tally.failed);
    return tally.passed && !tally.failed && !job_interrupted() ? EXIT_SUCCESS : EXIT_FAILURE;
}
