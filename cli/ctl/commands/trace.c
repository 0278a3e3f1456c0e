/*
 * `colld-ctl trace`: writes the calls that the daemons record in the Trace Event Format. A
 * communicator is shown as a process and a rank as a thread. Slices on one thread must nest, so a
 * rank's sends to and receives from each peer have their own.
 */
#include "base/text.h"
#include "cli/ctl/commands/clock_offset.h"
#include "cli/ctl/commands/commands.h"
#include "proto/limits.h"
#include "proto/rpc.h"

#include <errno.h>
#include <libgen.h>
#include <string.h>

#define FIRST_THREAD 100000 /* above the processes, since viewers keep both in one range */

enum { TIME, COMMUNICATOR };

struct trace_call {
    int communicator, rank, pid, peer; /* peer is -1 for a collective */
    int process;
    const char *name, *lane;
    json_int_t number, count, start_ns, waited_ns, duration_ns;
    json_t *type;
};

struct timeline {
    FILE *file;
    const json_t *part;          /* the node's recording that is being written */
    json_t *processes, *threads; /* the numbers of those that have been named, by a key */
    size_t events;
};

static bool call_unpack(struct trace_call *call, json_t *row)
{
    return !json_unpack(row, "[i, i, i, i, s, I, I, o, s, I, I, I]", &call->communicator,
                        &call->rank, &call->pid, &call->peer, &call->name, &call->number,
                        &call->count, &call->type, &call->lane, &call->start_ns, &call->waited_ns,
                        &call->duration_ns);
}

/* Takes over the reference to the event. */
static void timeline_add(struct timeline *timeline, json_t *event)
{
    if (!event)
        return;
    fputs(timeline->events++ ? ",\n" : "\n", timeline->file);
    json_dumpf(event, timeline->file, JSON_COMPACT | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(14));
    json_decref(event);
}

static int timeline_process(struct timeline *timeline, int index)
{
    const json_t *communicator =
        json_array_get(json_object_get(timeline->part, "communicators"), (size_t)index);
    const char *id = text_at(communicator, "id");
    if (json_object_get(timeline->processes, id))
        return (int)count_at(timeline->processes, id);
    int process = 1 + (int)json_object_size(timeline->processes);
    json_object_set_new(timeline->processes, id, json_integer(process));
    bool has_job = is_set_at(communicator, "job");
    char name[3 * MAX_NAME_BYTES] = "", safe[4 * sizeof name];
    text_append(name, sizeof name, "%s (%s%s%suser %lld, id %s)", title_of(communicator),
                has_job ? "job " : "", has_job ? text_at(communicator, "job") : "",
                has_job ? ", " : "", count_at(communicator, "user"), id);
    timeline_add(timeline,
                 json_pack("{s:s, s:s, s:i, s:{s:s}}", "ph", "M", "name", "process_name", "pid",
                           process, "args", "name", text_escape(safe, sizeof safe, name)));
    return process;
}

static int timeline_thread(struct timeline *timeline, const struct trace_call *call)
{
    char key[256];
    int prefix = snprintf(key, sizeof key, "%d ", call->process);
    char *name = key + prefix;
    size_t room = sizeof key - (size_t)prefix;
    if (call->peer < 0)
        snprintf(name, room, "rank %d (node %s, pid %d)", call->rank,
                 text_at(timeline->part, "node"), call->pid);
    else
        snprintf(name, room, "rank %d %s rank %d", call->rank,
                 strcmp(call->name, "send") ? "from" : "to", call->peer);
    if (json_object_get(timeline->threads, key))
        return (int)count_at(timeline->threads, key);
    int thread = FIRST_THREAD + (int)json_object_size(timeline->threads);
    json_object_set_new(timeline->threads, key, json_integer(thread));
    timeline_add(timeline,
                 json_pack("{s:s, s:s, s:i, s:i, s:{s:s}}", "ph", "M", "name", "thread_name", "pid",
                           call->process, "tid", thread, "args", "name", name));
    return thread;
}

static void timeline_add_slice(struct timeline *timeline, const struct trace_call *call,
                               const char *name, json_int_t duration_ns, json_t *details)
{
    int thread = timeline_thread(timeline, call);
    timeline_add(timeline,
                 json_pack("{s:s, s:s, s:i, s:i, s:f, s:f, s:o*}", "ph", "X", "name", name, "pid",
                           call->process, "tid", thread, "ts", (double)call->start_ns / MICROSECOND,
                           "dur", (double)duration_ns / MICROSECOND, "args", details));
}

static void timeline_add_call(struct timeline *timeline, struct trace_call *call)
{
    /* Viewers drop what starts before zero, so a call that was under way is cut there. */
    if (call->start_ns < 0) {
        call->duration_ns += call->start_ns;
        call->waited_ns += call->start_ns;
        call->start_ns = 0;
    }
    if (call->duration_ns < 0)
        return;
    timeline_add_slice(timeline, call, call->name, call->duration_ns,
                       json_pack("{s:I, s:I, s:O, s:s}", "number", call->number, "count",
                                 call->count, "type", call->type, "lane", call->lane));
    if (call->waited_ns > 0)
        timeline_add_slice(timeline, call, "waiting for ranks", call->waited_ns, NULL);
}

static const json_t *part_readings(const json_t *trace, const json_t *part)
{
    return json_object_get(json_object_get(trace, "clocks"), text_at(part, "daemon"));
}

static void timeline_add_part(struct timeline *timeline, const json_t *trace, const json_t *part)
{
    const json_t *readings = part_readings(trace, part);
    size_t i;
    json_t *row;
    timeline->part = part;
    json_array_foreach(json_object_get(part, "calls"), i, row) {
        struct trace_call call;
        if (!call_unpack(&call, row))
            continue;
        call.process = timeline_process(timeline, call.communicator);
        call.start_ns = clock_to_here(readings, count_at(part, "started_ns") + call.start_ns) -
                        count_at(trace, "started_ns");
        timeline_add_call(timeline, &call);
    }
}

static void timeline_write(FILE *file, const json_t *trace, const json_t *parts,
                           const json_t *summary)
{
    json_auto_t *processes = json_object(), *threads = json_object();
    struct timeline timeline = {file, NULL, processes, threads, 0};
    fputs("{\"displayTimeUnit\":\"ns\",\"otherData\":", file);
    json_dumpf(summary, file, JSON_COMPACT | JSON_ENSURE_ASCII);
    fputs(",\"traceEvents\":[", file);
    size_t i;
    const json_t *part;
    json_array_foreach(parts, i, part)
        timeline_add_part(&timeline, trace, part);
    fputs("\n]}\n", file);
}

/* This node's recording, and those of the others whose clocks were read. */
static json_t *trace_parts(json_t *trace)
{
    json_t *parts = json_pack("[O]", trace), *text;
    size_t i;
    json_array_foreach(json_object_get(trace, "parts"), i, text) {
        json_auto_t *part = json_loads(json_string_value(text), 0, NULL);
        if (clock_error(part_readings(trace, part)) >= 0)
            json_array_append(parts, part);
    }
    return parts;
}

static json_t *trace_summarize(const json_t *trace, const json_t *parts)
{
    json_auto_t *daemons = json_object();
    json_int_t calls = 0, missed = 0, error_ns = 0;
    bool full = false;
    size_t i,
        unread = json_array_size(json_object_get(trace, "parts")) + 1 - json_array_size(parts);
    const json_t *part;
    json_array_foreach(parts, i, part) {
        long long error = clock_error(part_readings(trace, part));
        error_ns = error > error_ns ? error : error_ns;
        calls += (json_int_t)json_array_size(json_object_get(part, "calls"));
        missed += count_at(part, "missed");
        full |= is_set_at(part, "full");
        json_object_set_new(daemons, text_at(part, "daemon"), json_true());
    }
    return json_pack("{s:i, s:s, s:I, s:I, s:I, s:b, s:I, s:I, s:I}", "format", 1, "node",
                     text_at(trace, "node"), "started_unix_us", count_at(trace, "started_unix_us"),
                     "calls", calls, "missed", missed, "full", full, "nodes",
                     (json_int_t)json_object_size(daemons), "parts_missing",
                     count_at(trace, "parts_missing") + (json_int_t)unread, "clock_error_us",
                     (json_int_t)divide_up((uint64_t)error_ns, MICROSECOND));
}

static void show(const json_t *summary, const char *path)
{
    output_text(STYLE_PLAIN, "Wrote %lld calls to %s, which Perfetto opens.",
                count_at(summary, "calls"), path);
    putchar('\n');
    if (count_at(summary, "nodes") > 1)
        printf("They are from %lld nodes, whose clocks are aligned to within %lld us.\n",
               count_at(summary, "nodes"), count_at(summary, "clock_error_us"));
    if (count_at(summary, "parts_missing"))
        puts("Some nodes are missing: they did not answer, or take too many traces.");
    if (is_set_at(summary, "full"))
        puts("The trace ended early on some node, as it was full. --communicator narrows it.");
    if (count_at(summary, "missed"))
        printf("%lld calls came too fast to be collected.\n", count_at(summary, "missed"));
}

/* Checked first, so that no long trace is taken in vain. */
static bool may_write(const char *path)
{
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", path);
    if (!strcmp(path, "-") || !access(path, W_OK) ||
        (errno == ENOENT && !access(dirname(copy), W_OK)))
        return true;
    return program_fail("cannot write %s: %s", path, strerror(errno));
}

static int run(const struct invocation *invocation)
{
    uint64_t milliseconds = 2000;
    if (!command_time("--time", invocation->options[TIME], 1, &milliseconds))
        return EXIT_USAGE;
    const char *name = invocation->options[COMMUNICATOR], *path = invocation->arguments[0];
    if (!may_write(path))
        return EXIT_FAILURE;
    char topic[2 * MAX_NAME_BYTES];
    snprintf(topic, sizeof topic, "trace %llu %s", (unsigned long long)milliseconds,
             name ? name : "");
    json_auto_t *trace = NULL;
    int status = command_query(invocation, topic, milliseconds * MILLISECOND + RPC_TIMEOUT, &trace);
    if (status)
        return status;
    json_auto_t *parts = trace_parts(trace), *summary = trace_summarize(trace, parts);
    if (!strcmp(path, "-")) {
        timeline_write(stdout, trace, parts, summary);
        return EXIT_SUCCESS;
    }
    FILE *file = fopen(path, "we");
    if (file)
        timeline_write(file, trace, parts, summary);
    bool written = file && !ferror(file);
    if ((file && fclose(file)) || !written) {
        program_complain("cannot write %s: %s", path, strerror(errno));
        return EXIT_FAILURE;
    }
    if (invocation->json)
        output_json(summary);
    else
        show(summary, path);
    return EXIT_SUCCESS;
}

const struct command trace_command = {
    .name = "trace",
    .synopsis = "FILE [--time TIME] [--communicator NAME] [--json]",
    .summary = "Record the calls of this node's jobs as a timeline for Perfetto",
    .help =
        "It covers all their nodes, with the clocks aligned. Each rank has a track, on which\n"
        "each call shows how long it waited for the other ranks: the straggler is the one that\n"
        "does not wait. A FILE of - is standard output.\n"
        "\n"
        "Options:\n"
        "      --time TIME          how long to record, up to 1h (default: 2s)\n"
        "      --communicator NAME  record only those of this name, job or id\n"
        "\n"
        "Examples:\n"
        "  colld-ctl trace train.json --time 10s --communicator train\n",
    .options = {[TIME] = {"time", true}, [COMMUNICATOR] = {"communicator", true}},
    .least_arguments = 1,
    .most_arguments = 1,
    .run = run,
};
