/* colld-bench: times a collective over a range of sizes, and checks every size's result. */
#include "base/program.h"
#include "cli/bench/experts.h"
#include "cli/bench/trial.h"
#include "cli/bench/tune.h"
#include <errno.h>
#include <inttypes.h>
#include <string.h>

/* Replaces this process with colld-run, which starts this program again as the ranks. */
static int ranks_launch(const struct bench_options *options)
{
    const struct argument_list *launcher = &options->for_launcher, *ranks = &options->for_ranks;
    if (getenv("COLL_JOB")) {
        program_complain("%s is for starting ranks, but COLL_JOB says that this is one already",
                         launcher->words[0]);
        return EXIT_USAGE;
    }
    char path[PATH_MAX], self[PATH_MAX];
    const char *command[2 * ARRAY_SIZE(ranks->words) + 3] = {program_locate("colld-run", path)};
    size_t count = 1;
    for (size_t i = 0; i < launcher->count; i++)
        command[count++] = launcher->words[i];
    command[count++] = "--";
    command[count++] = realpath("/proc/self/exe", self) ? self : program_invocation_name;
    for (size_t i = 0; i < ranks->count; i++)
        command[count++] = ranks->words[i];
    execvp(command[0], (char *const *)command);
    program_complain("cannot start %s: %s; it must be beside colld-bench or on PATH", command[0],
                     strerror(errno));
    return EXIT_FAILURE;
}

static bool options_suit(struct bench_options *options, int ranks)
{
    if (!options->collective && !options->tune) {
        options->experts = options->experts ? options->experts : round_up(256, (uint64_t)ranks);
        return options->experts % (uint64_t)ranks == 0 ||
               program_fail("--experts is no multiple of the %d ranks", ranks);
    }
    if (options->root >= (uint64_t)ranks)
        return program_fail("--root is %" PRIu64 ", but the last rank is %d", options->root,
                            ranks - 1);
    const char *refusal = pattern_refusal(
        &(struct pattern){.dtype = options->dtype, .op = options->op, .ranks = ranks});
    if (refusal && (options->tune || bench_collective_reduces(options->collective)))
        return program_fail("cannot check %s of %s: %s", coll_op_name(options->op),
                            coll_dtype_name(options->dtype), refusal);
    return true;
}

static bool sizes_sweep(struct trial *trial, struct report *report)
{
    const struct bench_options *options = trial->options;
    size_t previous = SIZE_MAX;
    for (size_t i = 0; i < options->size_count; i++) {
        if (!bench_operation_resize(&trial->operation, options->sizes[i]))
            return false;
        if (trial->operation.total == previous) /* Small sizes may round to the same. */
            continue;
        previous = trial->operation.total;
        struct measurement measurement;
        if (!trial_measure(trial, &measurement) ||
            !report_add(report, &trial->operation, &measurement))
            return false;
    }
    return true;
}

static bool bench_run(const struct bench_options *options, const struct rank *rank)
{
    CLEANUP(report_release) struct report report = {.options = options, .rank = rank};
    CLEANUP(trial_release) struct trial trial = {0};
    if (peak_bandwidth_measure(&report.peak, rank) &&
        (!options->collective || trial_prepare(&trial, options, rank)) && report_begin(&report) &&
        (options->collective ? sizes_sweep(&trial, &report) : experts_sweep(&report)) &&
        report_end(&report))
        return report.wrong == 0;
    /* Calls may still be on the stream, and freeing their buffers would wait for them. */
    coll_comm_abort(rank->comm);
    return false;
}

int main(int argc, char **argv)
{
    struct bench_options options;
    int status;
    if (!bench_options_parse(&options, argc, argv, &status))
        return status;
    if (options.for_launcher.count)
        return ranks_launch(&options);
    CLEANUP(rank_release) struct rank rank = {0};
    if (!rank_identify(&rank) || !options_suit(&options, rank.count))
        return EXIT_USAGE;
    if (!rank_join(&rank, bench_options_memory(&options, rank.index)))
        return EXIT_FAILURE;
    return (options.tune ? tune_run : bench_run)(&options, &rank) ? EXIT_SUCCESS : EXIT_FAILURE;
}
