/*
 * Runs rounds of faults, and prints what came of them. The scripts beside this run it.
 *
 *     test-chaos [PID PID PID]   a process on each node; without them, all daemons share loopback
 *     COLLD_CHAOS_FAULTS         how many; the first 14 are set, and the rest come at random
 *     COLLD_CHAOS_ONLY           the name of one kind
 *     COLLD_CHAOS_LINK_FAULTS    how many strike each job of the kind `links`; 20
 *     COLLD_CHAOS_REPAIRS        1 for jobs that repair, with spares; half get a second fault
 *     COLLD_CHAOS_ONE_NODE       1 for jobs on one node alone
 *     COLLD_CHAOS_MEASURE        1 for small calls and colld's default time-outs
 *     COLLD_TEST_SEED            chooses placements, calls, faults and delays
 */
#include "tests/chaos/link_faults.h"
#include "tests/chaos/rail_switch.h"
#include "tests/chaos/round.h"
#include "tests/support/suite.h"

#include <net/if.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>

#define MOST_FAULTS 100000

static struct kind {
    const char *name;
    unsigned percent;
    unsigned rounds, with_errors, went_on, timed;
    uint64_t *to_learn, *to_shrink;
} kinds[FAULT_KINDS] = {
    [KILL_RANK] = {"kill-rank", .percent = 8},
    [KILL_TWO_RANKS] = {"kill-two-ranks", .percent = 7},
    [KILL_JOINING_RANK] = {"kill-joining-rank", .percent = 4},
    [KILL_DAEMON] = {"kill-daemon", .percent = 4},
    [CRASH_DAEMON] = {"crash-daemon", .percent = 2},
    [PAUSE_RANK] = {"pause-rank", .percent = 4},
    [PAUSE_DAEMON] = {"pause-daemon", .percent = 4},
    [PAUSE_LINK] = {"pause-link", .percent = 4},
    [STOP_RANK] = {"stop-rank", .percent = 4},
    [STOP_DAEMON] = {"stop-daemon", .percent = 4},
    [CUT_LINK] = {"cut-link", .percent = 6},
    [FREEZE_NODE] = {"freeze-node", .percent = 4},
    [FLAP_LINK] = {"flap-link", .percent = 5},
    [RESET_CONTROL] = {"reset-control", .percent = 7},
    [RESET_DATA] = {"reset-data", .percent = 6},
    [STALL_RANK] = {"stall-rank", .percent = 6},
    [STALL_DAEMON] = {"stall-daemon", .percent = 6},
    [STALL_LINK] = {"stall-link", .percent = 6},
    [LINKS] = {"links", .percent = 0},
    [FAILOVER] = {"failover", .percent = 0},
    [UPGRADE] = {"upgrade", .percent = 3},
    [UPGRADE_AND_KILL_RANK] = {"upgrade-kill-rank", .percent = 3},
    [UPGRADE_AND_KILL_DAEMON] = {"upgrade-kill-old", .percent = 3},
};

static const enum fault_kind first_faults[] = {
    KILL_RANK,     KILL_TWO_RANKS, KILL_DAEMON, PAUSE_DAEMON, PAUSE_LINK, CUT_LINK, FREEZE_NODE,
    RESET_CONTROL, RESET_DATA,     STALL_RANK,  STALL_DAEMON, STALL_LINK, UPGRADE,  CRASH_DAEMON};

static enum fault_kind kind_choose(const char *name, uint64_t number, uint64_t seed)
{
    if (!name && number < ARRAY_SIZE(first_faults))
        return first_faults[number];
    uint64_t roll = random_below(&seed, 100);
    for (enum fault_kind kind = 0; kind < FAULT_KINDS; roll -= kinds[kind++].percent)
        if (name ? !strcmp(name, kinds[kind].name) : roll < kinds[kind].percent)
            return kind;
    FAIL("there is no fault called %s", name);
}

static int time_compare(const void *a, const void *b)
{
    return (*(const uint64_t *)a > *(const uint64_t *)b) -
           (*(const uint64_t *)a < *(const uint64_t *)b);
}

static void times_print(uint64_t *times, size_t count)
{
    qsort(times, count, sizeof *times, time_compare);
    uint64_t median = times[count / 2], longest = times[count - 1];
    printf(" %10.1f %8.1f", (double)median / MILLISECOND, (double)longest / MILLISECOND);
}

static void kinds_print(void)
{
    printf("%-18s %6s %6s %7s %10s %8s %10s %8s\n", "fault", "rounds", "errors", "went on",
           "learn, ms", "worst", "mend, ms", "worst");
    for (struct kind *kind = kinds; kind < kinds + FAULT_KINDS; kind++) {
        if (!kind->rounds)
            continue;
        printf("%-18s %6u %6u %7u", kind->name, kind->rounds, kind->with_errors, kind->went_on);
        if (kind->timed) {
            times_print(kind->to_learn, kind->timed);
            times_print(kind->to_shrink, kind->timed);
        }
        putchar('\n');
    }
}

/* Daemons keep their connections, so descriptors are counted when all of them are made. */
static int cluster_warm_up(const struct cluster *cluster)
{
    for (uint64_t coordinator = 0; coordinator < NODES; coordinator++)
        round_run(cluster, NO_FAULT, coordinator);
    return process_count_fds(cluster->shared->daemons[0].pid, "");
}

static void faults_run(const struct cluster *cluster)
{
    static uint64_t times[FAULT_KINDS][2][MOST_FAULTS];
    uint64_t faults =
        min_u64(suite_setting("COLLD_CHAOS_FAULTS", ARRAY_SIZE(first_faults)), MOST_FAULTS);
    uint64_t seed = suite_setting("COLLD_TEST_SEED", 1), random = seed, steps = 0, errors = 0;
    for (uint64_t number = 0; number < faults; number++) {
        enum fault_kind chosen =
            kind_choose(getenv("COLLD_CHAOS_ONLY"), number, random_next(&random));
        struct kind *kind = &kinds[chosen];
        check_case("seed %llu, round %llu: %s", (unsigned long long)seed,
                   (unsigned long long)number, kind->name);
        struct round_result result = round_run(cluster, chosen, random_next(&random));
        steps += result.steps;
        errors += result.errors;
        kind->rounds++;
        kind->with_errors += result.errors != 0;
        kind->went_on += result.went_on;
        kind->to_learn = times[chosen][0];
        kind->to_shrink = times[chosen][1];
        kind->to_learn[kind->timed] = result.to_learn;
        kind->to_shrink[kind->timed] = result.to_shrink;
        kind->timed += result.to_learn != 0;
    }
    kinds_print();
    link_faults_print();
    printf("%llu calls of a rank gave the right result, and %llu an error\n",
           (unsigned long long)steps, (unsigned long long)errors);
}

int main(int argc, char **argv)
{
    static char case_text[CASE_TEXT_SIZE];
    bool measures = suite_setting("COLLD_CHAOS_MEASURE", 0);
    setlinebuf(stdout);
    check_bind(-1, case_text);
    CHECK(!prctl(PR_SET_CHILD_SUBREAPER, 1)); /* for the daemons that upgrades start */
    CHECK_THAT(argc == 1 + NODES || (argc == 1 && measures), "cutting links needs %d nodes", NODES);
    struct shared_state *shared =
        mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(shared != MAP_FAILED);
    shared->most_bytes = measures ? KIB : 256 * KIB;
    bool has_rails = argc > 1 && if_nametoindex("a-rail0");
    struct cluster cluster = {shared,
                              argc > 1 ? argv + 1 : NULL,
                              !measures && !has_rails,
                              has_rails,
                              suite_setting("COLLD_CHAOS_REPAIRS", 0),
                              suite_setting("COLLD_CHAOS_ONE_NODE", 0)};
    if (has_rails)
        rail_switch_start();
    if (cluster.hasty)
        setenv("COLL_DAEMON_TIMEOUT_MS", "1500", 1);
    for (int node = 0; node < NODES; node++)
        cluster_start(&cluster, node);

    pid_t first = shared->daemons[0].pid;
    int fds = cluster_warm_up(&cluster);
    int64_t kib = process_figure(first, "RssAnon");
    faults_run(&cluster);
    check_case("counting descriptors");
    cluster_warm_up(&cluster);
    /* Two daemons that link at the same moment may keep both links. */
    int most = fds + (NODES - 1) * (has_rails ? RAILS * STREAMS_PER_RAIL : 1);
    for (uint64_t deadline = clock_now() + 60 * SECOND; process_count_fds(first, "") > most;
         usleep(10000))
        CHECK_THAT(clock_now() < deadline, "daemon a went from %d descriptors to %d", fds,
                   process_count_fds(first, ""));
    printf("daemon a went from %d descriptors to %d, and from %lld KiB of heap to %lld\n", fds,
           process_count_fds(first, ""), (long long)kib,
           (long long)process_figure(first, "RssAnon"));
    check_case("using up the quotas");
    cluster_check_quotas(&cluster, 0);
    for (int node = 0; node < NODES; node++)
        CHECK(daemon_stop(&shared->daemons[node]));
    if (has_rails)
        rail_switch_stop();
    return EXIT_SUCCESS;
}
