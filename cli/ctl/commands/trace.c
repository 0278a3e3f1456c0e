/*
 * `colld-ctl trace`: writes the calls that the daemon records in the Trace Event Format. A
 * communicator is shown as a process and a rank as a thread. Slices on one thread must nest, so a
 * rank's sends to and receives from each peer have their own.
 */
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
    const char *name, *lane;
    json_int_t number, count, start_ns, waited_ns, duration_ns;
    json_t *type;
};

struct timeline {
    FILE *file;
    const json_t *trace;
    json_t *threads; /* the numbers of processes and threads that have been named, by a key */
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

static void timeline_name_process(struct timeline *timeline, int index)
{
    char key[16];
    snprintf(key, sizeof key, "%d", index);
    if (json_object_get(timeline->threads, key))
        return;
    json_object_set_new(timeline->threads, key, json_null());
    const json_t *communicator =
        json_array_get(json_object_get(timeline->trace, "communicators"), (size_t)index);
    timeline_add(
        timeline,
        json_pack("{s:s, s:s, s:i, s:{s:o}}", "ph", "M", "name", "process_name", "pid", index + 1,
                  "args", "name",
                  json_sprintf("%s (user %lld, id %s)", text_at(communicator, "name"),
                               count_at(communicator, "user"), text_at(communicator, "id"))));
}

static int timeline_thread(struct timeline *timeline, const struct trace_call *call)
{
    char key[128];
    int prefix = snprintf(key, sizeof key, "%d ", call->communicator);
    char *name = key + prefix;
    size_t room = sizeof key - (size_t)prefix;
    if (call->peer < 0)
        snprintf(name, room, "rank %d (pid %d)", call->rank, call->pid);
    else
        snprintf(name, room, "rank %d %s rank %d", call->rank,
                 strcmp(call->name, "send") ? "from" : "to", call->peer);
    if (json_object_get(timeline->threads, key))
        return (int)count_at(timeline->threads, key);
    timeline_name_process(timeline, call->communicator);
    int thread = FIRST_THREAD + (int)json_object_size(timeline->threads);
    json_object_set_new(timeline->threads, key, json_integer(thread));
    timeline_add(timeline,
                 json_pack("{s:s, s:s, s:i, s:i, s:{s:s}}", "ph", "M", "name", "thread_name", "pid",
                           call->communicator + 1, "tid", thread, "args", "name", name));
    return thread;
}

static void timeline_add_slice(struct timeline *timeline, const struct trace_call *call,
                               const char *name, json_int_t duration_ns, json_t *details)
{
    int thread = timeline_thread(timeline, call);
    timeline_add(timeline, json_pack("{s:s, s:s, s:i, s:i, s:f, s:f, s:o*}", "ph", "X", "name",
                                     name, "pid", call->communicator + 1, "tid", thread, "ts",
                                     (double)call->start_ns / MICROSECOND, "dur",
                                     (double)duration_ns / MICROSECOND, "args", details));
}

static void timeline_add_call(struct timeline *timeline, struct trace_call *call)
{
    /* Viewers drop what starts before zero, so a call that was under way is cut there. */
    if (call->start_ns < 0) {
        call->duration_ns += call->start_ns;
        call->waited_ns += call->start_ns;
        call->start_ns = 0;
    }
    timeline_add_slice(timeline, call, call->name, call->duration_ns,
                       json_pack("{s:I, s:I, s:O, s:s}", "number", call->number, "count",
                                 call->count, "type", call->type, "lane", call->lane));
    if (call->waited_ns > 0)
        timeline_add_slice(timeline, call, "waiting for ranks", call->waited_ns, NULL);
}

static void timeline_write(FILE *file, const json_t *trace, const json_t *summary)
{
    json_auto_t *threads = json_object();
    struct timeline timeline = {file, trace, threads, 0};
    fputs("{\"displayTimeUnit\":\"ns\",\"otherData\":", file);
    json_dumpf(summary, file, JSON_COMPACT | JSON_ENSURE_ASCII);
    fputs(",\"traceEvents\":[", file);
    size_t i;
    json_t *row;
    json_array_foreach(json_object_get(trace, "calls"), i, row) {
        struct trace_call call;
        if (call_unpack(&call, row))
            timeline_add_call(&timeline, &call);
    }
    fputs("\n]}\n", file);
}

static json_t *trace_summarize(const json_t *trace)
{
    return json_pack("{s:i, s:s, s:I, s:I, s:I, s:b}", "format", 1, "node", text_at(trace, "node"),
                     "started_unix_us", count_at(trace, "started_unix_us"), "calls",
                     (json_int_t)json_array_size(json_object_get(trace, "calls")), "missed",
                     count_at(trace, "missed"), "full", is_set_at(trace, "full"));
}

static void show(const json_t *summary, const char *path)
{
    output_text(STYLE_PLAIN, "Wrote %lld calls to %s, which Perfetto opens.",
                count_at(summary, "calls"), path);
    putchar('\n');
    if (is_set_at(summary, "full"))
        puts("The trace ended early, as it was full. --communicator narrows it.");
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
    json_auto_t *summary = trace_summarize(trace);
    if (!strcmp(path, "-")) {
        timeline_write(stdout, trace, summary);
        return EXIT_SUCCESS;
    }
    FILE *file = fopen(path, "we");
    if (file)
        timeline_write(file, trace, summary);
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
    .summary = "Record the calls of this node's ranks as a timeline for Perfetto",
    .help = "Each rank has a track, on which each call shows how long it waited for the other\n"
            "ranks: the straggler is the one that does not wait. A FILE of - is standard output.\n"
            "\n"
            "Options:\n"
            "      --time TIME          how long to record, up to 1h (default: 2s)\n"
            "      --communicator NAME  record only those of this name\n"
            "\n"
            "Examples:\n"
            "  colld-ctl trace train.json --time 10s --communicator train\n",
    .options = {[TIME] = {"time", true}, [COMMUNICATOR] = {"communicator", true}},
    .least_arguments = 1,
    .most_arguments = 1,
    .run = run,
};
