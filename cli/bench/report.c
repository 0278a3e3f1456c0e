/*
 * Within a JSON "version", fields are only added. A field that does not apply is null. Times are
 * in microseconds, and rates in 10^9 bytes per second, from the median.
 */
#include "cli/bench/report.h"

#include "base/program.h"
#include "base/text.h"
#include <errno.h>
#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>
#include <string.h>

#define JSON_VERSION 1

struct result_row {
    size_t bytes, count;
    double algorithm_rate, bus_rate, percent_of_copy;
    const char *call; /* of experts, whose count is that of the tokens */
};

/* On one GPU a call must at least read every input and write every output. */
static bool report_compares_with_peak(const struct report *report)
{
    const struct bench_collective *collective = report->options->collective;
    return report->peak.one_gpu && (!collective || strcmp(collective->name, "allreduce") == 0);
}

static const char *report_subject(const struct report *report)
{
    return report->options->collective ? report->options->collective->name : "experts";
}

static bool report_has_op(const struct report *report)
{
    return report->options->collective && bench_collective_reduces(report->options->collective);
}

static bool report_has_root(const struct report *report)
{
    return report->options->collective && bench_collective_has_root(report->options->collective);
}

static const char *lane_name(char lane[32])
{
    const char *asked = getenv("COLL_LANE");
    return text_escape(lane, 32, asked && *asked ? asked : "auto");
}

static bool output_flush(void)
{
    return (fflush(stdout) == 0 && !ferror(stdout)) ||
           program_fail("cannot write the results: %s", strerror(errno));
}

/* --- The table --- */

static void table_describe(const struct report *report)
{
    const struct bench_options *options = report->options;
    printf("# colld-bench %s: %s, %d rank%s", COLLD_VERSION, report_subject(report),
           report->rank->count, report->rank->count == 1 ? "" : "s");
    if (!options->collective)
        printf(", top %" PRIu64 " of %" PRIu64 ", hidden %" PRIu64 "%s", options->top_k,
               options->experts, options->hidden, options->any_order ? ", in any order" : "");
    if (report_has_op(report))
        printf(", %s%s", coll_op_name(options->op), options->any_order ? " in any order" : "");
    if (report_has_root(report))
        printf(", root %" PRIu64, options->root);
    for (size_t i = 0; i < options->memory_count; i++)
        printf("%s%s", i ? "," : ", memory ", memory_kind_name(options->memory[i]));
    if (options->offset)
        printf(" at offset %" PRIu64, options->offset);
    char lane[32];
    printf(", lane %s%s%s%s%s%s\n", lane_name(lane), options->in_place ? ", in place" : "",
           options->fresh ? ", fresh inputs" : "", options->graph ? ", from a graph" : "",
           options->kernel_between ? ", a kernel between calls" : "",
           options->busy_stream ? ", beside a busy stream" : "");
    if (report->rank->gpu)
        printf("# %s: device-to-device copy %.0f GB/s, read plus written\n",
               report->rank->gpu_info.name, report->peak.copy_rate);
}

static void table_begin(const struct report *report)
{
    bool peak = report_compares_with_peak(report);
    table_describe(report);
    printf("# %10s %11s %11s %11s %11s %11s %8s %8s %6s%s\n", "size", "count", "type", "median",
           "p99", "mean", "algbw", "busbw", "wrong", peak ? "  traffic" : "");
    printf("# %10s %11s %11s %11s %11s %11s %8s %8s%s\n", "(B)",
           report->options->collective ? "(elements)" : "(tokens)", "", "(us)", "(us)", "(us)",
           "(GB/s)", "(GB/s)", peak ? "     (% of copy)" : "");
}

static void table_add(const struct report *report, const struct result_row *row,
                      const struct measurement *measurement)
{
    printf("%12zu %11zu %11s %11.2f %11.2f %11.2f %8.2f %8.2f %6" PRIu64, row->bytes, row->count,
           coll_dtype_name(report->options->dtype), measurement->median, measurement->p99,
           measurement->mean, row->algorithm_rate, row->bus_rate, measurement->wrong);
    if (report_compares_with_peak(report))
        printf(" %8.1f", row->percent_of_copy);
    printf("%s%s\n", row->call ? "  " : "", row->call ? row->call : "");
}

/* --- JSON --- */

static json_t *row_to_json(const struct report *report, const struct result_row *row,
                           const struct measurement *measurement)
{
    // clang-format off
    return json_pack("{ss? sI sI sf sf sf sf sf so sI sI sI}",
        "call", row->call,
        "bytes", (json_int_t)row->bytes,
        "count", (json_int_t)row->count,
        "median_us", measurement->median,
        "p99_us", measurement->p99,
        "mean_us", measurement->mean,
        "algorithm_gb_per_s", row->algorithm_rate,
        "bus_gb_per_s", row->bus_rate,
        "percent_of_copy", report_compares_with_peak(report) ? json_real(row->percent_of_copy) : json_null(),
        "samples", (json_int_t)measurement->samples,
        "calls_per_sample", (json_int_t)measurement->batch,
        "wrong", (json_int_t)measurement->wrong);
    // clang-format on
}

static json_t *gpu_to_json(const struct report *report)
{
    const struct rank *rank = report->rank;
    char name[4 * sizeof rank->gpu_info.name];
    if (!rank->gpu)
        return json_null();
    return json_pack("{ss ss sf sb sb}", "driver", rank->gpu->name, "name",
                     text_escape(name, sizeof name, rank->gpu_info.name), "copy_gb_per_s",
                     report->peak.copy_rate, "shared_by_all_ranks", report->peak.one_gpu,
                     "concurrent", rank->gpu_info.concurrent);
}

static json_t *report_to_json(const struct report *report)
{
    const struct bench_options *options = report->options;
    json_t *layer =
        options->collective
            ? json_null()
            : json_pack("{sI sI sI}", "count", (json_int_t)options->experts, "top_k",
                        (json_int_t)options->top_k, "hidden", (json_int_t)options->hidden);
    json_t *memory = json_array();
    for (int rank = 0; rank < report->rank->count; rank++)
        json_array_append_new(memory,
                              json_string(memory_kind_name(bench_options_memory(options, rank))));
    char lane[32];
    // clang-format off
    return json_pack("{si ss ss so si ss ss? ss so so ss sb sI sb sb sb sb sI so sI sO}",
        "version", JSON_VERSION,
        "library", coll_version(),
        "collective", report_subject(report),
        "experts", layer,
        "ranks", report->rank->count,
        "type", coll_dtype_name(options->dtype),
        "op", report_has_op(report) ? coll_op_name(options->op) : NULL,
        "order", options->any_order ? "any" : "fixed",
        "root", report_has_root(report) ? json_integer((int)options->root) : json_null(),
        "memory", memory,
        "lane", lane_name(lane),
        "in_place", options->in_place,
        "offset", (json_int_t)options->offset,
        "fresh", options->fresh,
        "graph", options->graph,
        "kernel_between", options->kernel_between,
        "busy_stream", options->busy_stream,
        "seed", (json_int_t)options->seed,
        "gpu", gpu_to_json(report),
        "wrong", (json_int_t)report->wrong,
        "results", report->results);
    // clang-format on
}

/* --- The report --- */

static bool line_print(json_t *row)
{
    json_auto_t *object = json_pack("{s[o]}", "results", row);
    if (!object)
        return program_fail("out of memory");
    json_dumpf(object, stdout, JSON_REAL_PRECISION(6));
    putchar('\n');
    return output_flush();
}

bool report_begin(struct report *report)
{
    if (report->rank->index != 0 || report->options->json_lines)
        return true;
    if (report->options->json)
        return (report->results = json_array()) || program_fail("out of memory");
    table_begin(report);
    return output_flush();
}

/* `touched` is the bytes of a rank's input and output. */
static bool row_add(struct report *report, struct result_row row, double bus_factor, size_t touched,
                    const struct measurement *measurement)
{
    report->wrong += measurement->wrong;
    if (report->rank->index != 0)
        return true;
    double per_byte = measurement->median > 0 ? 1 / (measurement->median * MICROSECOND) : 0;
    row.algorithm_rate = (double)row.bytes * per_byte;
    row.bus_rate = row.algorithm_rate * bus_factor;
    if (report_compares_with_peak(report))
        row.percent_of_copy =
            100 * report->rank->count * (double)touched * per_byte / report->peak.copy_rate;
    if (report->options->json_lines)
        return line_print(row_to_json(report, &row, measurement));
    if (report->options->json)
        return json_array_append_new(report->results, row_to_json(report, &row, measurement)) ==
                   0 ||
               program_fail("out of memory");
    table_add(report, &row, measurement);
    return output_flush();
}

bool report_add(struct report *report, const struct bench_operation *operation,
                const struct measurement *measurement)
{
    struct result_row row = {.bytes = operation->total * coll_dtype_size(operation->dtype),
                             .count = operation->count};
    return row_add(report, row,
                   bench_collective_bus_factor(operation->collective, operation->ranks),
                   2 * row.bytes, measurement);
}

/* The bus bandwidth is that of an alltoall of all rows. */
bool report_add_experts(struct report *report, const char *call, size_t tokens,
                        const struct measurement *measurement)
{
    const struct bench_options *options = report->options;
    size_t bytes = tokens * options->hidden * coll_dtype_size(options->dtype);
    struct result_row row = {.bytes = options->top_k * bytes, .count = tokens, .call = call};
    return row_add(report, row, 1 - 1.0 / report->rank->count, row.bytes + bytes, measurement);
}

bool report_end(struct report *report)
{
    if (report->rank->index != 0 || report->options->json_lines)
        return true;
    if (report->options->json) {
        json_auto_t *object = report_to_json(report);
        if (!object)
            return program_fail("out of memory");
        json_dumpf(object, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(6));
        putchar('\n');
    } else if (report->wrong) {
        printf("# FAILED: %" PRIu64 " wrong values\n", report->wrong);
    } else {
        puts("# All values are right.");
    }
    return output_flush();
}

void report_release(struct report *report)
{
    json_decref(report->results);
    report->results = NULL;
}
