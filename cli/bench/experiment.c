#include "cli/bench/experiment.h"

#include "plan/tuning.h"
#include <math.h>

#define LARGEST_BUFFER (64 * MIB)
#define LEAST_GAIN 1.1

enum job_kind { ONE_NODE_ON_HOST, ONE_NODE_ON_GPUS, SEVERAL_NODES };

/* Each experiment times the calls whose switch_measure() lies between least and most. */
static const struct design {
    enum switch_point point;
    enum job_kind job_kind;
    uint32_t fewest_nodes;
    enum collective collective;
    uint64_t least, most, factor;
} designs[] = {
    {SWITCH_LARGE_REDUCE, SEVERAL_NODES, 2, COLLECTIVE_ALLREDUCE, KIB, MIB, 2},
    /* Two nodes have only one algorithm. */
    {SWITCH_LARGE_BROADCAST, SEVERAL_NODES, 3, COLLECTIVE_BROADCAST, 4 * KIB, 2 * MIB, 2},
    {SWITCH_LARGE_EXCHANGE, SEVERAL_NODES, 2, COLLECTIVE_ALLTOALL, 4, 64 * KIB, 2},
    {SWITCH_LARGE_POST, ONE_NODE_ON_HOST, 1, COLLECTIVE_ALLREDUCE, 2 * KIB, 128 * KIB, 2},
    {SWITCH_LARGE_OUTPUT, ONE_NODE_ON_HOST, 1, COLLECTIVE_ALLREDUCE, 512 * KIB, 64 * MIB, 2},
    {SWITCH_DAEMON_LANE_HOST, ONE_NODE_ON_HOST, 1, COLLECTIVE_ALLREDUCE, 16 * KIB, 64 * MIB, 4},
    {SWITCH_DAEMON_LANE_GPU, ONE_NODE_ON_GPUS, 1, COLLECTIVE_ALLREDUCE, 64 * KIB, 64 * MIB, 2},
};

static bool design_concerns(const struct design *design, const struct job_shape *job)
{
    enum job_kind one_node = job->on_gpus ? ONE_NODE_ON_GPUS : ONE_NODE_ON_HOST;
    return design->job_kind == (job->nodes > 1 ? SEVERAL_NODES : one_node) &&
           job->nodes >= design->fewest_nodes;
}

bool experiment_design(struct experiment *experiment, size_t index, const struct job_shape *job)
{
    if (index >= ARRAY_SIZE(designs))
        return false;
    const struct design *design = &designs[index];
    const struct collective_traits *traits = &collective_traits[design->collective];
    *experiment = (struct experiment){.point = switch_names[design->point],
                                      .collective = traits->name,
                                      .usual = default_tuning.from[design->point],
                                      .never = SWITCH_NEVER};
    struct call_size call = {design->collective, job->ranks, job->nodes, job->element};
    uint64_t blocks = traits->per_rank[SIDE_INPUT] ? call.ranks : 1;
    for (; design_concerns(design, job) && call.block_bytes * blocks <= LARGEST_BUFFER;
         call.block_bytes *= design->factor) {
        uint64_t measure = switch_measure(design->point, &call);
        if (measure >= design->least && measure <= design->most)
            experiment->sizes[experiment->count++] =
                (struct timed_size){call.block_bytes * blocks, measure, INFINITY, INFINITY};
    }
    return true;
}

/* Tries each size below and above the usual point, and keeps the one that gains most overall. */
uint64_t experiment_conclude(const struct experiment *experiment)
{
    const struct timed_size *sizes = experiment->sizes;
    size_t usual = 0;
    while (usual < experiment->count && sizes[usual].measure < experiment->usual)
        usual++;
    uint64_t best = 0;
    double most = 1, gain = 1;
    for (size_t i = usual; i-- > 0;) {
        gain *= sizes[i].small / sizes[i].large / LEAST_GAIN;
        if (gain > most) {
            most = gain;
            best = sizes[i].measure;
        }
    }
    gain = 1;
    for (size_t i = usual; i < experiment->count; i++) {
        gain *= sizes[i].large / sizes[i].small / LEAST_GAIN;
        if (gain > most) {
            most = gain;
            best = 2 * sizes[i].measure;
        }
    }
    return best;
}
