/*
 * colld-bench's command line. With -n, the options are also sorted into those for colld-run and
 * those for the ranks that it starts.
 */
#pragma once

#include "cli/bench/method/collective.h"
#include "cli/bench/method/measure.h"

#define MOST_SIZES 1024
#define MOST_MEMORY_KINDS 64
#define MOST_TOP_K 32

enum memory_kind { MEMORY_MALLOC, MEMORY_SHARED, MEMORY_GPU, MEMORY_GPU_SHARED };

const char *memory_kind_name(enum memory_kind kind);

static inline bool memory_kind_is_gpu(enum memory_kind kind)
{
    return kind == MEMORY_GPU || kind == MEMORY_GPU_SHARED;
}

/* A NULL-terminated command line under construction. */
struct argument_list {
    const char *words[128];
    size_t count;
};

struct bench_options {
    const struct bench_collective *collective; /* NULL for experts */
    uint64_t experts, top_k, hidden;
    bool counts_tokens; /* they were given; for experts, the sizes become numbers of tokens */
    uint64_t min, max, factor; /* of the sweep that gives the sizes, unless they are listed */
    uint64_t sizes[MOST_SIZES];
    size_t size_count;
    coll_dtype dtype;
    coll_op op;
    bool any_order;
    uint64_t root, offset;
    enum memory_kind memory[MOST_MEMORY_KINDS]; /* by rank, repeating */
    size_t memory_count;
    uint64_t seed, milliseconds, iterations, warmup;
    bool in_place, fresh, graph, kernel_between, busy_stream, json, json_lines, tune;

    struct argument_list for_launcher, for_ranks; /* the arguments, sorted by who needs them */
};

/* Complains and returns NULL if there is none of that name. */
const struct bench_collective *bench_collective_find(const char *name);

/* Returns false, with the status to exit with, if there is nothing to run. */
bool bench_options_parse(struct bench_options *options, int argc, char **argv, int *status);

static inline enum memory_kind bench_options_memory(const struct bench_options *options, int rank)
{
    return options->memory[(size_t)rank % options->memory_count];
}

/* How many of the first ranks use GPU memory. */
int bench_options_gpu_ranks(const struct bench_options *options, int ranks);
