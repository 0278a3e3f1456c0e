#include "cli/bench/tune.h"

#include "base/program.h"
#include "base/quantity.h"
#include "cli/bench/experiment.h"
#include "cli/bench/trial.h"
#include <inttypes.h>
#include <stdio.h>

#define REPEATS 3

enum tune_mode { MODE_SMALL, MODE_LARGE, MODE_COUNT };

static bool mode_join(const struct experiment *experiment, const struct rank *rank,
                      enum tune_mode mode, coll_comm **comm)
{
    char tuning[64];
    snprintf(tuning, sizeof tuning, "%s=%" PRIu64, experiment->point,
             mode == MODE_LARGE ? 1 : experiment->never);
    coll_comm_options options = rank_comm_options(rank);
    options.tuning = tuning;
    return rank_check(rank, coll_comm_split(rank->comm, 0, 0, &options, comm));
}

static bool size_time(struct timed_size *size, struct trial *trial, coll_comm *const *comms)
{
    if (!bench_operation_resize(&trial->operation, size->bytes))
        return false;
    for (int run = 0; run < MODE_COUNT * REPEATS; run++) {
        struct measurement measurement;
        trial->operation.comm = comms[run % MODE_COUNT];
        if (!trial_measure(trial, &measurement))
            return false;
        if (measurement.wrong)
            return program_fail("%" PRIu64 " wrong values in %s of %" PRIu64 " bytes",
                                measurement.wrong, trial->options->collective->name, size->bytes);
        double *best = run % MODE_COUNT == MODE_LARGE ? &size->large : &size->small;
        *best = measurement.median < *best ? measurement.median : *best;
    }
    return true;
}

static bool experiment_run(struct experiment *experiment, const struct bench_options *given,
                           const struct rank *rank)
{
    struct bench_options options = *given;
    options.collective = bench_collective_find(experiment->collective);
    options.milliseconds = divide_up(options.milliseconds, (uint64_t)MODE_COUNT * REPEATS);
    for (; options.size_count < experiment->count; options.size_count++)
        options.sizes[options.size_count] = experiment->sizes[options.size_count].bytes;
    CLEANUP(trial_release) struct trial trial = {0};
    coll_comm *comms[MODE_COUNT] = {NULL};
    bool ran = mode_join(experiment, rank, MODE_SMALL, &comms[MODE_SMALL]) &&
               mode_join(experiment, rank, MODE_LARGE, &comms[MODE_LARGE]) &&
               trial_prepare(&trial, &options, rank);
    for (size_t i = 0; ran && i < experiment->count; i++)
        ran = size_time(&experiment->sizes[i], &trial, comms);
    for (int mode = 0; mode < MODE_COUNT; mode++) {
        if (!ran && comms[mode])
            coll_comm_abort(comms[mode]);
        coll_comm_leave(comms[mode]);
    }
    return ran;
}

static void experiment_print(const struct experiment *experiment)
{
    char bytes[QUANTITY_TEXT_SIZE], measure[QUANTITY_TEXT_SIZE];
    printf("\n# %12s %12s %12s %12s\n", experiment->collective, "counts as", "us below",
           "us above");
    for (size_t i = 0; i < experiment->count; i++) {
        const struct timed_size *size = &experiment->sizes[i];
        printf("# %12s %12s %12.2f %12.2f\n", quantity_format(bytes, units_of_bytes, size->bytes),
               quantity_format(measure, units_of_bytes, size->measure), size->small, size->large);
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
    struct job_shape job = {(uint32_t)rank->count, (uint32_t)nodes, on_gpus > 0,
                            coll_dtype_size(options->dtype)};
    struct experiment experiment;
    for (size_t i = 0; experiment_design(&experiment, i, &job); i++) {
        if (experiment.count && !experiment_run(&experiment, options, rank))
            return false;
        if (experiment.count && rank->index == 0)
            experiment_print(&experiment);
    }
    return !fflush(stdout) || program_fail("cannot write the table");
}
