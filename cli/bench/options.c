#include "cli/bench/options.h"

#include "base/program.h"
#include "base/text.h"
#include "base/variable.h"
#include <ctype.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#define LARGEST_SIZE ((uint64_t)1 << 40)

static const char usage[] =
    "Usage: colld-bench COLLECTIVE [OPTION...]\n"
    "       colld-bench --tune [OPTION...] > tuning.conf\n"
    "Times a collective over a range of sizes, and checks every size's result.\n"
    "\n"
    "Collectives: allreduce, reduce, broadcast, allgather, reduce-scatter, alltoall, gather,\n"
    "scatter; allgatherv, reduce-scatterv, alltoallv, gatherv, scatterv (blocks in the ratio\n"
    "1:2:3); sendrecv (a ring); barrier; experts (a dispatch and a combine).\n"
    "\n"
    "Ranks (without -n: those of the launcher that started it, else one):\n"
    "  -n, --ranks N          start N ranks with colld-run\n"
    "      --nodes K, --private, --bind POLICY, --set NAME=VALUE\n"
    "                         with -n, as for colld-run\n"
    "Sizes, in bytes of a rank's larger buffer; K, M and G are powers of 1024:\n"
    "  -b, --min SIZE         the first (default: 8)\n"
    "  -e, --max SIZE         the last, at most (default: 128M)\n"
    "  -f, --factor N         from one to the next (default: 4)\n"
    "      --sizes LIST       just these, such as 8,64K,1M\n"
    "The call:\n"
    "      --type TYPE        such as int32 or bfloat16 (default: float32)\n"
    "      --op OP            such as max or avg (default: sum)\n"
    "      --order ORDER      fixed, or any: nodes may round partial sums of narrow floats\n"
    "                         (default: $COLL_ORDER, then fixed)\n"
    "      --root RANK        (default: 0)\n"
    "      --memory KIND,...  malloc (default), shared (coll_mem_alloc), gpu (the driver's own\n"
    "                         allocation) or gpu-shared; a list is dealt to the ranks in turn\n"
    "      --in-place         use one buffer\n"
    "      --offset BYTES     start the buffers this far past a page boundary\n"
    "      --fresh            rewrite the input before each call: untimed on the host, a timed\n"
    "                         copy on a GPU's stream\n"
    "      --graph            GPU: capture the call once, and replay it\n"
    "      --kernel-between   GPU: put a tiny fill on the stream before each call\n"
    "      --busy-stream      GPU: keep other streams busy with large fills meanwhile\n"
    "For experts, whose size is that of top-k rows for each token:\n"
    "      --tokens LIST      each rank's tokens, in place of sizes, such as 128,4096\n"
    "      --experts N        on all ranks together (default: 256, rounded up to whole ranks)\n"
    "      --top-k N          experts of a token (default: 8)\n"
    "      --hidden N         elements of a token (default: 7168)\n"
    "The measurement:\n"
    "      --time MS          how long to time each size (default: 200)\n"
    "      --iterations N     time N calls instead, rounded up to whole batches\n"
    "      --warmup N         calls before those that size the batches (default: 1)\n"
    "      --seed N           of the random data (default: 1)\n"
    "      --json             print one JSON object instead of the table\n"
    "      --json-lines       print one after each size instead, with only that size's result\n"
    "      --tune             find the sizes at which algorithms and lanes should switch for "
    "these\n"
    "                         ranks and their memory, and print a tuning file for colld\n"
    "  -h, --help             show this help\n"
    "      --version          show the version\n"
    "\n"
    "Short calls are timed in batches, and the statistics are over batches, on the slowest rank.\n"
    "The exit status is 1 if a call fails or a value is wrong, and 2 for bad usage.\n"
    "\n"
    "Examples:\n"
    "  colld-bench allreduce -n 2\n"
    "  colld-bench alltoall -n 4 --nodes 2 --sizes 64K,16M --memory shared\n"
    "  colld-bench allreduce -n 2 --memory gpu --type bfloat16 -b 1M -e 256M --json\n"
    "  srun -N 8 colld-bench --tune > tuning.conf\n";

/* --- Values --- */

const char *memory_kind_name(enum memory_kind kind)
{
    static const char *const names[] = {"malloc", "shared", "gpu", "gpu-shared"};
    return (size_t)kind < ARRAY_SIZE(names) ? names[kind] : NULL;
}

/* Each of these names its values from 0 up, and then gives NULL. */

static const char *collective_at(int index)
{
    return (size_t)index < bench_collective_count ? bench_collectives[index].name : NULL;
}

static const char *dtype_at(int index)
{
    return coll_dtype_name((coll_dtype)index);
}

static const char *op_at(int index)
{
    return coll_op_name((coll_op)index);
}

static const char *memory_at(int index)
{
    return memory_kind_name((enum memory_kind)index);
}

/* Ignores letter case, and takes _ for -. */
static bool names_match(const char *a, const char *b)
{
    for (; *a && *b; a++, b++)
        if (tolower((unsigned char)*a) != *b && !(strchr("-_", *a) && strchr("-_", *b)))
            return false;
    return *a == *b;
}

/* Returns the index of the name, or complains and returns -1. */
static int name_parse(const char *what, const char *text, const char *(*name_at)(int))
{
    char known[512] = "";
    for (int index = 0; name_at(index); index++) {
        if (names_match(text, name_at(index)))
            return index;
        text_append(known, sizeof known, "%s%s", index ? ", " : "", name_at(index));
    }
    program_complain("unknown %s \"%s\": choose from %s", what, text, known);
    return -1;
}

static bool size_parse(const char *option, const char *text, uint64_t *bytes)
{
    static const char *const units[][3] = {
        {"", "B", "B"}, {"K", "KB", "KiB"}, {"M", "MB", "MiB"}, {"G", "GB", "GiB"}};
    char *unit;
    uint64_t number = strtoull(text, &unit, 10);
    for (size_t i = 0; isdigit((unsigned char)*text) && i < 3 * ARRAY_SIZE(units); i++) {
        size_t shift = i / 3 * 10;
        if (strcasecmp(unit, units[i / 3][i % 3]) == 0 && number <= LARGEST_SIZE >> shift) {
            *bytes = number << shift;
            return true;
        }
    }
    return program_fail("%s takes a size such as 8, 64K or 1M, up to 1024G, not \"%s\"", option,
                        text);
}

/* --- Options --- */

struct option_spec {
    const char *name;
    char letter;
    bool has_value;
    bool (*apply)(struct bench_options *options, const struct option_spec *spec);
    size_t field;
    uint64_t least, most;
};

static void *field_of(struct bench_options *options, const struct option_spec *spec)
{
    return (char *)options + spec->field;
}

static bool apply_flag(struct bench_options *options, const struct option_spec *spec)
{
    *(bool *)field_of(options, spec) = true;
    return true;
}

static bool apply_number(struct bench_options *options, const struct option_spec *spec)
{
    return program_number(spec->name, optarg, spec->least, spec->most, field_of(options, spec));
}

static bool apply_size(struct bench_options *options, const struct option_spec *spec)
{
    uint64_t *bytes = field_of(options, spec);
    if (!size_parse(spec->name, optarg, bytes))
        return false;
    return *bytes >= spec->least || program_fail("%s must not be 0", spec->name);
}

static bool apply_sizes(struct bench_options *options, const struct option_spec *spec)
{
    CLEANUP(free_pointer) char *list = strdup(optarg);
    options->size_count = 0;
    options->counts_tokens = spec->field;
    for (char *rest = list, *item; (item = strsep(&rest, ","));) {
        if (options->size_count == MOST_SIZES)
            return program_fail("%s takes at most %d sizes", spec->name, MOST_SIZES);
        if (!size_parse(spec->name, item, &options->sizes[options->size_count++]))
            return false;
    }
    return list || program_fail("out of memory");
}

static bool apply_memory(struct bench_options *options, const struct option_spec *spec)
{
    CLEANUP(free_pointer) char *list = strdup(optarg);
    options->memory_count = 0;
    for (char *rest = list, *item; (item = strsep(&rest, ","));) {
        if (options->memory_count == MOST_MEMORY_KINDS)
            return program_fail("%s takes at most %d kinds", spec->name, MOST_MEMORY_KINDS);
        int kind = name_parse("kind of memory", item, memory_at);
        if (kind < 0)
            return false;
        options->memory[options->memory_count++] = (enum memory_kind)kind;
    }
    return list || program_fail("out of memory");
}

static bool apply_type(struct bench_options *options, UNUSED const struct option_spec *spec)
{
    int index = name_parse("type", optarg, dtype_at);
    options->dtype = (coll_dtype)index;
    return index >= 0;
}

static bool apply_op(struct bench_options *options, UNUSED const struct option_spec *spec)
{
    int index = name_parse("op", optarg, op_at);
    options->op = (coll_op)index;
    return index >= 0;
}

static bool apply_order(UNUSED struct bench_options *options, const struct option_spec *spec)
{
    return (text_is_among(optarg, "fixed any") && !setenv("COLL_ORDER", optarg, 1)) ||
           program_fail("%s takes fixed or any, not \"%s\"", spec->name, optarg);
}

#define FIELD(name) offsetof(struct bench_options, name)

/* Those with nothing to apply are colld-run's. */
static const struct option_spec option_specs[] = {
    {"--ranks", 'n', true, NULL, 0, 0, 0},
    {"--nodes", 0, true, NULL, 0, 0, 0},
    {"--private", 0, false, NULL, 0, 0, 0},
    {"--bind", 0, true, NULL, 0, 0, 0},
    {"--set", 0, true, NULL, 0, 0, 0},
    {"--min", 'b', true, apply_size, FIELD(min), 1, 0},
    {"--max", 'e', true, apply_size, FIELD(max), 1, 0},
    {"--factor", 'f', true, apply_number, FIELD(factor), 2, MIB},
    {"--sizes", 0, true, apply_sizes, 0, 0, 0},
    {"--tokens", 0, true, apply_sizes, FIELD(counts_tokens), 0, 0},
    {"--experts", 0, true, apply_number, FIELD(experts), 1, INT_MAX},
    {"--top-k", 0, true, apply_number, FIELD(top_k), 1, MOST_TOP_K},
    {"--hidden", 0, true, apply_number, FIELD(hidden), 1, INT_MAX},
    {"--type", 0, true, apply_type, 0, 0, 0},
    {"--op", 0, true, apply_op, 0, 0, 0},
    {"--order", 0, true, apply_order, 0, 0, 0},
    {"--root", 0, true, apply_number, FIELD(root), 0, INT_MAX},
    {"--memory", 0, true, apply_memory, 0, 0, 0},
    {"--in-place", 0, false, apply_flag, FIELD(in_place), 0, 0},
    {"--offset", 0, true, apply_size, FIELD(offset), 0, 0},
    {"--fresh", 0, false, apply_flag, FIELD(fresh), 0, 0},
    {"--graph", 0, false, apply_flag, FIELD(graph), 0, 0},
    {"--kernel-between", 0, false, apply_flag, FIELD(kernel_between), 0, 0},
    {"--busy-stream", 0, false, apply_flag, FIELD(busy_stream), 0, 0},
    {"--time", 0, true, apply_number, FIELD(milliseconds), 1, 3600000},
    {"--iterations", 0, true, apply_number, FIELD(iterations), 1, 100000000},
    {"--warmup", 0, true, apply_number, FIELD(warmup), 0, 100000000},
    {"--seed", 0, true, apply_number, FIELD(seed), 0, INT64_MAX},
    {"--json", 0, false, apply_flag, FIELD(json), 0, 0},
    {"--json-lines", 0, false, apply_flag, FIELD(json_lines), 0, 0},
    {"--tune", 0, false, apply_flag, FIELD(tune), 0, 0},
};

enum { VERSION = CHAR_MAX + 1, FIRST_SPEC };

static bool argument_list_add(struct argument_list *words, const char *word)
{
    if (words->count + 1 == ARRAY_SIZE(words->words))
        return program_fail("too many arguments");
    words->words[words->count++] = word;
    return true;
}

static bool option_apply(struct bench_options *options, int option, char **argv)
{
    for (size_t i = 0; i < ARRAY_SIZE(option_specs); i++) {
        const struct option_spec *spec = &option_specs[i];
        if (option != FIRST_SPEC + (int)i && option != spec->letter)
            continue;
        struct argument_list *words = spec->apply ? &options->for_ranks : &options->for_launcher;
        return argument_list_add(words, spec->name) &&
               (!spec->has_value || argument_list_add(words, optarg)) &&
               (!spec->apply || spec->apply(options, spec));
    }
    program_refuse_option(option, argv);
    return false;
}

const struct bench_collective *bench_collective_find(const char *name)
{
    int index = name_parse("collective", name, collective_at);
    return index < 0 ? NULL : &bench_collectives[index];
}

static bool tuning_check(const struct bench_options *options, char **operands)
{
    return !(operands[0] || options->size_count || options->min || options->max ||
             options->factor || options->json || options->json_lines || options->in_place ||
             options->graph) ||
           program_fail("--tune chooses its own calls and sizes, and prints no JSON: see --help");
}

static bool experts_check(struct bench_options *options)
{
    int gpu_kinds = bench_options_gpu_ranks(options, (int)options->memory_count);
    options->top_k = options->top_k ? options->top_k : 8;
    options->hidden = options->hidden ? options->hidden : 7168;
    if (options->in_place || options->offset || options->fresh || options->kernel_between ||
        options->busy_stream)
        return program_fail("experts takes none of --in-place, --offset, --fresh, --kernel-between "
                            "and --busy-stream");
    if (gpu_kinds && (size_t)gpu_kinds < options->memory_count)
        return program_fail("experts needs all ranks on GPUs, or all on the host");
    if (options->dtype != COLL_FLOAT32 && options->dtype != COLL_FLOAT16 &&
        options->dtype != COLL_BFLOAT16)
        return program_fail("experts takes --type float32, float16 or bfloat16");
    return !options->experts || options->top_k <= options->experts ||
           program_fail("--top-k is more than --experts");
}

static bool collective_check(struct bench_options *options, const char *name)
{
    if (!(options->collective = bench_collective_find(name)))
        return false;
    if (options->experts || options->top_k || options->hidden || options->counts_tokens)
        return program_fail("--tokens, --experts, --top-k and --hidden are only for experts");
    return !options->in_place || options->collective->flags & BENCH_IN_PLACE ||
           program_fail("%s has no in-place form", options->collective->name);
}

static bool collective_choose(struct bench_options *options, char **operands)
{
    if (!operands[0])
        return program_fail("name a collective, such as allreduce: see --help");
    if (operands[1])
        return program_fail("unexpected argument \"%s\": see --help", operands[1]);
    if (!(names_match(operands[0], "experts") ? experts_check(options)
                                              : collective_check(options, operands[0])))
        return false;
    if ((options->graph || options->kernel_between || options->busy_stream) &&
        !bench_options_gpu_ranks(options, (int)options->memory_count))
        return program_fail(
            "--graph, --kernel-between and --busy-stream need --memory gpu or gpu-shared");
    return argument_list_add(&options->for_ranks, operands[0]);
}

static bool sizes_choose(struct bench_options *options)
{
    if (options->size_count && (options->min || options->max || options->factor))
        return program_fail("give either --sizes or --min, --max and --factor");
    if (options->collective && options->collective->send == SHAPE_NONE) {
        options->sizes[0] = 0;
        options->size_count = 1;
    }
    if (options->size_count)
        return true;
    uint64_t min = options->min ? options->min : 8, factor = options->factor ? options->factor : 4;
    uint64_t max = options->max ? options->max : max_u64(min, 128 * MIB);
    if (min > max)
        return program_fail("--min %" PRIu64 " is more than --max %" PRIu64, min, max);
    for (uint64_t bytes = min; bytes <= max; bytes *= factor)
        options->sizes[options->size_count++] = bytes;
    return true;
}

/* Small sizes may round to the same. */
static void tokens_choose(struct bench_options *options)
{
    uint64_t token = options->top_k * options->hidden * coll_dtype_size(options->dtype);
    size_t count = 0;
    for (size_t i = 0; i < options->size_count; i++) {
        uint64_t size = options->sizes[i];
        options->sizes[count] = options->counts_tokens ? size : max_u64(size / token, size > 0);
        count += !count || options->sizes[count] != options->sizes[count - 1];
    }
    options->size_count = count;
}

int bench_options_gpu_ranks(const struct bench_options *options, int ranks)
{
    int count = 0;
    for (int rank = 0; rank < ranks; rank++)
        count += memory_kind_is_gpu(bench_options_memory(options, rank));
    return count;
}

bool bench_options_parse(struct bench_options *options, int argc, char **argv, int *status)
{
    *options = (struct bench_options){.dtype = COLL_FLOAT32,
                                      .memory_count = 1,
                                      .seed = METHOD_DEFAULTS.seed,
                                      .milliseconds = METHOD_DEFAULTS.duration / MILLISECOND,
                                      .warmup = METHOD_DEFAULTS.warmup};
    struct option known[ARRAY_SIZE(option_specs) + 3] = {{"help", no_argument, NULL, 'h'},
                                                         {"version", no_argument, NULL, VERSION}};
    for (size_t i = 0; i < ARRAY_SIZE(option_specs); i++)
        known[i + 2] = (struct option){option_specs[i].name + 2, option_specs[i].has_value, NULL,
                                       FIRST_SPEC + (int)i};
    *status = EXIT_USAGE;
    for (int option; (option = getopt_long(argc, argv, ":n:b:e:f:h", known, NULL)) != -1;) {
        if (option == 'h' || option == VERSION) {
            fputs(option == 'h' ? usage : "colld-bench " COLLD_VERSION "\n", stdout);
            *status = EXIT_SUCCESS;
            return false;
        }
        if (!option_apply(options, option, argv))
            return false;
    }
    struct error err;
    if (variable_order_is_any(&options->any_order, &err))
        return program_fail("%s", err.text);
    if (options->tune)
        return tuning_check(options, argv + optind);
    if (!collective_choose(options, argv + optind) || !sizes_choose(options))
        return false;
    if (!options->collective)
        tokens_choose(options);
    return true;
}
