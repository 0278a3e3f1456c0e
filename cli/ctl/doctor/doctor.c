#include "cli/ctl/doctor/doctor.h"

#include "cli/ctl/common/text_table.h"
#include "cli/ctl/doctor/diagnosis.h"
#include "proto/limits.h"

#include <string.h>

#define DEFAULT_WATCH_MS 1000
#define LEAST_WATCH_MS 100
/* The daemons sample their ranks this much longer, since the first query takes time too. */
#define SLACK_MS 2000
#define MOST_FINDINGS_SHOWN 50

enum { WATCH };

static void show_findings(const json_t *findings)
{
    size_t i, j;
    const json_t *finding, *detail;
    output_heading(json_array_size(findings) ? "Findings" : "Nothing is stuck");
    json_array_foreach(findings, i, finding) {
        if (i == MOST_FINDINGS_SHOWN) {
            printf("  and %zu more, which --json lists\n", json_array_size(findings) - i);
            return;
        }
        const char *kind = text_at(finding, "kind");
        bool mild =
            !strcmp(kind, "waiting") || !strcmp(kind, "joining") || !strcmp(kind, "straggler");
        output_text(mild ? STYLE_WARNING : STYLE_BAD, "  %s", text_at(finding, "text"));
        putchar('\n');
        json_array_foreach(json_object_get(finding, "details"), j, detail) {
            output_text(STYLE_PLAIN, "    %s", json_string_value(detail));
            putchar('\n');
        }
    }
}

static void show(const json_t *diagnosis)
{
    struct text_table table = {
        .headings = {"NAME", "ID", "USER", ">RANKS", ">NODES", "ACTIVITY", ">COLLECTIVES"}};
    size_t i;
    const json_t *communicator;
    json_array_foreach(json_object_get(diagnosis, "communicators"), i, communicator) {
        text_table_add(&table, "%s", text_at(communicator, "name"));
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

static int run(const struct invocation *invocation)
{
    uint64_t watch_ms = DEFAULT_WATCH_MS;
    if (!command_time("--watch", invocation->options[WATCH], LEAST_WATCH_MS, &watch_ms))
        return EXIT_USAGE;
    if (watch_ms > MAX_WATCH_SECONDS * 1000) {
        program_complain("--watch takes at most %d s", MAX_WATCH_SECONDS);
        return EXIT_USAGE;
    }
    json_auto_t *before = NULL, *now = NULL;
    int status = command_query_selected(invocation, "inspect", watch_ms + SLACK_MS, &before);
    if (status)
        return status;
    if (!json_array_size(json_object_get(before, "charts")) &&
        !json_array_size(json_object_get(before, "joins")))
        watch_ms = 0;
    struct timespec pause = timespec_from(watch_ms * MILLISECOND);
    nanosleep(&pause, NULL);
    if ((status = command_query_selected(invocation, "inspect", 0, &now)))
        return status;
    json_auto_t *diagnosis = diagnose(before, now);
    json_object_set_new(diagnosis, "watched_ms", json_integer((json_int_t)watch_ms));
    (invocation->json ? output_json : show)(diagnosis);
    return EXIT_SUCCESS;
}

const struct command doctor_command = {
    .name = "doctor",
    .synopsis = "[NAME|ID] [--watch TIME] [--json]",
    .summary = "Say why a job is stuck or slow, from any one of its nodes",
    .help = "It watches the communicators that have ranks on this node, on all their nodes, and\n"
            "names who waits for whom, stopped processes, deadlocks, silent nodes, incomplete\n"
            "joins, and ranks that are always last.\n"
            "\n"
            "Options:\n"
            "      --watch TIME  for how long (default: 1s); cover three steps of a slow job\n"
            "\n"
            "Examples:\n"
            "  colld-ctl doctor\n"
            "  colld-ctl doctor train --watch 10s --json | jq -r '.findings[].text'\n",
    .options = {[WATCH] = {"watch", true}},
    .most_arguments = 1,
    .run = run,
};
