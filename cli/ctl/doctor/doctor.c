#include "cli/ctl/doctor/doctor.h"

#include "base/text.h"
#include "cli/ctl/common/text_table.h"
#include "cli/ctl/doctor/diagnosis.h"
#include "cli/ctl/doctor/links.h"
#include "cli/ctl/doctor/stacks.h"
#include "proto/limits.h"

#include <string.h>

#define DEFAULT_WATCH_MS 1000
#define LEAST_WATCH_MS 100
/* The daemons sample their ranks this much longer, since the first query takes time too. */
#define SLACK_MS 2000
#define MOST_FINDINGS_SHOWN 50
#define EXIT_UNHEALTHY 4

enum { WATCH, CHECK, AFTER };

static void show_lines(const json_t *lines, enum style style, int indent)
{
    size_t i;
    const json_t *line;
    json_array_foreach(lines, i, line) {
        output_text(style, "%*s%s", indent, "",
                    json_is_string(line) ? json_string_value(line) : "");
        putchar('\n');
    }
}

static void show_finding(const json_t *finding)
{
    bool mild = text_is_among(text_at(finding, "kind"), "waiting joining straggler network");
    output_text(mild ? STYLE_WARNING : STYLE_BAD, "  %s", text_at(finding, "text"));
    if (is_set_at(finding, "job"))
        output_text(STYLE_PLAIN, " (job %s)", text_at(finding, "job"));
    putchar('\n');
    show_lines(json_object_get(finding, "details"), STYLE_PLAIN, 4);
    size_t i;
    const json_t *stack;
    json_array_foreach(json_object_get(finding, "stacks"), i, stack) {
        output_text(STYLE_BOLD, "    where %s is:", text_at(stack, "who"));
        putchar('\n');
        show_lines(json_object_get(stack, "lines"), STYLE_PLAIN, 6);
    }
}

static void show_findings(const json_t *findings)
{
    size_t count = json_array_size(findings);
    output_heading(count ? "Findings" : "Nothing is stuck");
    for (size_t i = 0; i < min_u64(count, MOST_FINDINGS_SHOWN); i++)
        show_finding(json_array_get(findings, i));
    if (count > MOST_FINDINGS_SHOWN)
        printf("  and %zu more, which --json lists\n", count - MOST_FINDINGS_SHOWN);
}

static void show(const json_t *diagnosis)
{
    struct text_table table = {
        .headings = {"NAME", "JOB", "ID", "USER", ">RANKS", ">NODES", "ACTIVITY", ">COLLECTIVES"}};
    size_t i;
    const json_t *communicator;
    json_array_foreach(json_object_get(diagnosis, "communicators"), i, communicator) {
        text_table_add(&table, "%s", title_of(communicator));
        text_table_add(&table, "%s", text_at(communicator, "job"));
        text_table_add(&table, "%s", text_at(communicator, "id"));
        text_table_add(&table, "%s", format_user(count_at(communicator, "user")).text);
        text_table_add(&table, "%lld", count_at(communicator, "size"));
        text_table_add(&table, "%lld", count_at(communicator, "nodes"));
        text_table_add(&table, "%s", text_at(communicator, "activity"));
        text_table_add(&table, "%lld", count_at(communicator, "collectives"));
    }
    if (table.count)
        output_text(STYLE_BOLD, "Communicators, watched for %g s from %s",
                    (double)count_at(diagnosis, "watched_ms") / 1000, text_at(diagnosis, "node"));
    else
        output_text(STYLE_BOLD, "No communicators on %s; `colld-ctl history` has those that ended",
                    text_at(diagnosis, "node"));
    putchar('\n');
    text_table_finish(&table);
    show_findings(json_object_get(diagnosis, "findings"));
}

/* A job that is only slow is healthy. */
static bool findings_are_healthy(const json_t *findings, uint64_t after_ms)
{
    size_t i;
    const json_t *finding;
    json_array_foreach(findings, i, finding) {
        const char *kind = text_at(finding, "kind");
        if (text_is_among(kind, "stopped silent failed") ||
            (text_is_among(kind, "waiting joining") &&
             (uint64_t)count_at(finding, "waited_ms") >= after_ms))
            return false;
    }
    return true;
}

/* What costs the job something: stacks and pings. */
static void findings_pursue(const struct invocation *invocation, const json_t *before,
                            const json_t *now, json_t *findings)
{
    CLEANUP(snapshot_index_clear) struct snapshot_index index;
    snapshot_index_init(&index, before, now);
    stacks_add(invocation, &index, findings);
    links_measure(invocation, &index, text_at(now, "daemon"), findings);
}

static bool options_read(const struct invocation *invocation, uint64_t *watch_ms,
                         uint64_t *after_ms)
{
    const char *const *options = invocation->options;
    if (!command_time("--watch", options[WATCH], LEAST_WATCH_MS, watch_ms) ||
        !command_time("--after", options[AFTER], 1, after_ms))
        return false;
    if (*watch_ms > MAX_WATCH_SECONDS * 1000)
        return program_fail("--watch takes at most %d s", MAX_WATCH_SECONDS);
    return options[CHECK] || !options[AFTER] || program_fail("--after needs --check");
}

static int run(const struct invocation *invocation)
{
    uint64_t watch_ms = DEFAULT_WATCH_MS, after_ms = 0;
    if (!options_read(invocation, &watch_ms, &after_ms))
        return EXIT_USAGE;
    json_auto_t *before = NULL, *now = NULL;
    int status = command_query_selected(invocation, "inspect", watch_ms + SLACK_MS, &before);
    if (status || (status = command_check_selector(invocation, before)))
        return status;
    if (answer_is_empty(before))
        watch_ms = 0;
    struct timespec pause = timespec_from(watch_ms * MILLISECOND);
    nanosleep(&pause, NULL);
    if ((status = command_query_selected(invocation, "inspect", 0, &now)))
        return status;
    json_auto_t *diagnosis = diagnose(before, now);
    json_t *findings = json_object_get(diagnosis, "findings");
    bool check = invocation->options[CHECK], healthy = findings_are_healthy(findings, after_ms);
    if (!check)
        findings_pursue(invocation, before, now, findings);
    json_object_update_new(
        diagnosis, json_pack("{s:I, s:b}", "watched_ms", (json_int_t)watch_ms, "healthy", healthy));
    (invocation->json ? output_json : show)(diagnosis);
    return check && !healthy ? EXIT_UNHEALTHY : EXIT_SUCCESS;
}

const struct command doctor_command = {
    .name = "doctor",
    .synopsis = "[NAME|JOB|ID] [--watch TIME] [--check [--after TIME]] [--json]",
    .summary = "Say why a job is stuck or slow, from any one of its nodes",
    .help = "It watches the communicators that have ranks on this node, on all their nodes, and\n"
            "names who waits for whom, stopped processes, deadlocks, silent nodes, incomplete\n"
            "joins, ranks that are always last, and slow links. It shows a late rank's stack.\n"
            "\n"
            "Options:\n"
            "      --watch TIME  for how long (default: 1s); cover three steps of a slow job\n"
            "      --check       exit with 4 if a job is stuck; read no stack and ping no node\n"
            "      --after TIME  count a wait as stuck only once it has lasted so long\n"
            "\n"
            "Examples:\n"
            "  colld-ctl doctor\n"
            "  colld-ctl doctor --check --after 5m\n"
            "  colld-ctl doctor train --watch 10s --json | jq -r '.findings[].text'\n",
    .options = {[WATCH] = {"watch", true}, [CHECK] = {"check", false}, [AFTER] = {"after", true}},
    .most_arguments = 1,
    .run = run,
};
