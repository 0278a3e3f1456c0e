#include "cli/bench/tune.h"

#include "base/program.h"
#include "base/quantity.h"
#include "cli/bench/experiment.h"
#include "cli/bench/trial.h"
#include <inttypes.h>
#include <stdio.h>

#define REPEATS 3

enum way { WAY_SMALL, WAY_LARGE, WAY_COUNT };

static bool way_join(const struct experiment *experiment, const struct rank *rank, enum way way,
                     coll_comm **comm)
{
    char tuning[64];
    snprintf(tuning, sizeof tuning, "%s=%" PRIu64, experiment->point,
             way == WAY_LARGE ? 1 : experiment->never);
    coll_comm_options options = rank_comm_options(rank);
    options.tuning = tuning;
    return rank_check(rank, coll_comm_split(rank->comm, 0, 0, &options, comm));
}

static bool contest_hold(struct contest *contest, struct trial *trial, coll_comm *const *comms)
{
    if (!operation_resize(&trial->operation, contest->bytes))
        return false;
    for (int turn = 0; turn < WAY_COUNT * REPEATS; turn++) {
        struct measurement measurement;
        trial->operation.comm = comms[turn % WAY_COUNT];
        if (!trial_measure(trial, &measurement))
            return false;
        if (measurement.wrong)
            return program_fail("%" PRIu64 " wrong values in %s of %" PRIu64 " bytes",
                                measurement.wrong, trial->options->collective->name,
                                contest->bytes);
        double *best = turn % WAY_COUNT == WAY_LARGE ? &contest->large : &contest->small;
        *best = measurement.median < *best ? measurement.median : *best;
    }
    return true;
}

static bool experiment_run(struct experiment *experiment, const struct bench_options *given,
                           const struct rank *rank)
{
    struct bench_options options = *given;
    options.collective = bench_collective(experiment->collective);
    options.milliseconds = divide_up(options.milliseconds, (uint64_t)WAY_COUNT * REPEATS);
    for (; options.size_count < experiment->count; options.size_count++)
        options.sizes[options.size_count] = experiment->contests[options.size_count].bytes;
    CLEANUP(trial_release) struct trial trial = {0};
    coll_comm *comms[WAY_COUNT] = {NULL};
    bool ran = way_join(experiment, rank, WAY_SMALL, &comms[WAY_SMALL]) &&
               way_join(experiment, rank, WAY_LARGE, &comms[WAY_LARGE]) &&
               trial_prepare(&trial, &options, rank);
    for (size_t i = 0; ran && i < experiment->count; i++)
        ran = contest_hold(&experiment->contests[i], &trial, comms);
    for (int way = 0; way < WAY_COUNT; way++) {
        if (!ran && comms[way])
            coll_comm_abort(comms[way]);
        coll_comm_leave(comms[way]);
    }
    return ran;
}

static void experiment_print(const struct experiment *experiment)
{
    char bytes[QUANTITY_TEXT_SIZE], measure[QUANTITY_TEXT_SIZE];
    printf("\n# %12s %12s %12s %12s\n", experiment->collective, "counts as", "us below",
           "us above");
    for (size_t i = 0; i < experiment->count; i++) {
        const struct contest *contest = &experiment->contests[i];
        printf("# %12s %12s %12.2f %12.2f\n",
               quantity_format(bytes, units_of_bytes, contest->bytes),
               quantity_format(measure, units_of_bytes, contest->measure), contest->small,
               contest->large);
    }
    uint64_t best = experiment_conclude(experiment);
    printf("%s = %s\n", experiment->point,
           best ? quantity_format(bytes, units_of_bytes, best) : "auto");
}

bool tune_run(const struct bench_options *options, const struct rank *rank)
{
    int nodes = coll_comm_node_count(rank->comm);
    int on_gpus = bench_options_gpu_ranks(options, rank->count);
    if (rank->count == 1)
        return program_fail("--tune needs the ranks of a usual job: give -n, or use a launcher");
    if (nodes == 1 && on_gpus && on_gpus < rank->count)
        return program_fail("--tune needs one node's ranks all on the host, or all on GPUs");
    if (rank->index == 0)
        printf("# colld-bench " COLLD_VERSION " --tune: %d ranks on %d node%s, %s memory\n",
               rank->count, nodes, nodes > 1 ? "s" : "", memory_kind_name(rank->memory));
    struct layout layout = {(uint32_t)rank->count, (uint32_t)nodes, on_gpus > 0,
                            coll_dtype_size(options->dtype)};
    struct experiment experiment;
    for (size_t i = 0; experiment_design(&experiment, i, &layout); i++) {
        if (experiment.count && !experiment_run(&experiment, options, rank))
            return false;
        if (experiment.count && rank->index == 0)
            experiment_print(&experiment);
    }
    return !fflush(stdout) || program_fail("cannot write the table");
}
