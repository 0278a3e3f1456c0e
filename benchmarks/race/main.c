/*
 * One rank of `benchmarks/compare --gpu` and of colld-report. It calls NCCL's API in any library.
 * Rank 0 reads orders from the standard input and answers each with a line, so that one start of
 * the ranks serves many measurements, and two libraries' ranks can take turns.
 */
#include "base/text.h"
#include "benchmarks/race/replacement.h"
#include "benchmarks/race/require.h"

#include <stdio.h>
#include <string.h>

#define MAX_NUMBER ((uint64_t)1 << 40)

static const char usage[] =
    "Usage: colld-run -n N -- gpu-race LIBNCCL LIBCUBLAS HOST PORT own|local|shared BUFFER_BYTES\n"
    "       gpu-race --gpus\n"
    "The ranks meet at PORT of rank 0's HOST, and must have the same RACE_TOKEN. Each takes the\n"
    "GPU of its rank, that of its local rank, or the first. Each line of the input is an order:\n"
    "  WAY COLLECTIVE BYTES GROUP_SIZE CALLS_IN_A_SAMPLE SAMPLES PAUSE_MICROSECONDS\n"
    "WAY is stream, asleep, graph, registered, gap, copy, communicator, product or replacement.\n";

static const struct {
    const char *name;
    void (*run)(struct timing *timing);
} ways[] = {
    {"stream", timing_stream},
    {"asleep", timing_asleep},
    {"graph", timing_graph},
    {"registered", timing_registered},
    {"gap", timing_gap},
    {"copy", timing_copy},
    {"communicator", timing_communicator},
    {"product", timing_product},
    {"replacement", timing_replacement},
};

static uint64_t number_parse(const char *name, const char *text, uint64_t least, uint64_t most)
{
    uint64_t value;
    REQUIRE(text, "%s is missing", name);
    if (!program_number(name, text, least, most, &value))
        _exit(EXIT_USAGE);
    return value;
}

static uint64_t number_take(char **line, const char *name, uint64_t least, uint64_t most)
{
    return number_parse(name, strsep(line, " \n"), least, most);
}

/* Each figure is the greatest of all ranks'. */
static void answer_print(struct timing *timing)
{
    struct meeting *meeting = &timing->rank->meeting;
    bool wrong = meeting_max(meeting, timing->wrong) != 0;
    double microseconds = meeting_max(meeting, timing->microseconds);
    double extra = meeting_max(meeting, timing->extra);
    if (timing->rank->index != 0)
        return;
    if (timing->refusal[0])
        printf("= %s\n", timing->refusal);
    else if (wrong)
        puts("= wrong");
    else
        printf("= timed %.3f %.3f\n", microseconds, extra);
}

static void order_run(struct race_rank *rank, char *line)
{
    struct timing timing = {.rank = rank};
    const char *name = strsep(&line, " \n"), *collective = strsep(&line, " \n");
    size_t way = 0;
    while (way < ARRAY_SIZE(ways) && strcmp(ways[way].name, name) != 0)
        way++;
    REQUIRE(way < ARRAY_SIZE(ways), "there is no way \"%s\"", name);
    size_t bytes = number_take(&line, "BYTES", 1, MAX_NUMBER);
    size_t members = number_take(&line, "GROUP_SIZE", 1, MAX_NUMBER);
    timing.calls = number_take(&line, "CALLS_IN_A_SAMPLE", 1, MAX_NUMBER);
    timing.samples = number_take(&line, "SAMPLES", 1, MAX_SAMPLES);
    timing.pause = max_u64(1, number_take(&line, "PAUSE_MICROSECONDS", 0, 1000000) * MICROSECOND);
    race_call_prepare(&timing.call, rank, collective, bytes, members);
    ways[way].run(&timing);
    race_call_release(&timing.call);
    answer_print(&timing);
}

static void orders_serve(struct race_rank *rank)
{
    for (;;) {
        char line[MEETING_MAX_BYTES] = "";
        if (rank->index == 0 && !fgets(line, sizeof line, stdin))
            line[0] = 0;
        meeting_broadcast(&rank->meeting, line, sizeof line);
        if (!line[0])
            return;
        order_run(rank, line);
    }
}

static void gpus_print(void)
{
    struct error err;
    struct race_rank rank = {.gpu = gpu_driver_load(GPU_CUDA, &err)};
    int count;
    REQUIRE(rank.gpu, "%s", err.text);
    GPU_CALL(&rank, device_count, &count);
    GPU_CALL(&rank, device_describe, 0, &rank.gpu_info);
    printf("%d %s\n", count, rank.gpu_info.name);
}

int main(int argc, char **argv)
{
    setvbuf(stdout, NULL, _IOLBF, 0);
    if (argc == 2 && strcmp(argv[1], "--gpus") == 0) {
        gpus_print();
        return EXIT_SUCCESS;
    }
    if (argc != 7 || !text_is_among(argv[5], "own local shared")) {
        fputs(usage, stderr);
        return EXIT_USAGE;
    }
    struct race_rank rank = {.has_own_gpu = strcmp(argv[5], "shared") != 0, .cublas_path = argv[2]};
    rank.count = (int)number_parse("COLL_SIZE", getenv("COLL_SIZE"), 1, MEETING_MAX_RANKS);
    rank.index = (int)number_parse("COLL_RANK", getenv("COLL_RANK"), 0, rank.count - 1);
    rank.device = rank.has_own_gpu ? rank.index : 0;
    if (strcmp(argv[5], "local") == 0)
        rank.device = (int)number_parse("COLL_LOCAL_RANK", getenv("COLL_LOCAL_RANK"), 0, INT_MAX);
    rank.capacity = number_parse("BUFFER_BYTES", argv[6], 1, MAX_NUMBER);
    library_load(argv[1]);
    race_rank_open_gpu(&rank);
    meeting_open(&rank.meeting, argv[3], argv[4], rank.index, rank.count);
    rank.comm = race_rank_join(&rank);

    int version;
    NCCL_CALL(GetVersion, &version);
    meeting_wait(&rank.meeting);
    if (rank.index == 0)
        printf("= ready %d %d\n", version, rank.gpu_info.concurrent);
    orders_serve(&rank);
    _exit(EXIT_SUCCESS); /* The streams are idle, and NCCL is slow to take itself apart. */
}
