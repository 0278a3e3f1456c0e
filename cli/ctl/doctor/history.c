#include "cli/ctl/doctor/history.h"

#include "base/text.h"
#include "cli/ctl/common/text_table.h"
#include "cli/ctl/doctor/finding.h"
#include "proto/shm.h"

#include <string.h>

#define HISTORY_FORMAT 1
#define DEFAULT_CALLS 8

enum { CALLS };

/* Each node's snapshot has its own ranks; the result has one entry for each communicator. */
static json_t *history_merge(const json_t *answer)
{
    json_t *communicators = json_array(), *snapshot, *rank;
    json_auto_t *by_id = json_object();
    size_t i, j;
    json_array_foreach(json_object_get(answer, "charts"), i, snapshot) {
        json_array_foreach(json_object_get(snapshot, "ranks"), j, rank)
            json_object_set(rank, "node", json_object_get(snapshot, "node"));
        json_object_del(snapshot, "node");
        json_object_del(snapshot, "daemon");
        const json_t *first = json_object_get(by_id, text_at(snapshot, "id"));
        if (first) {
            json_array_extend(json_object_get(first, "ranks"), json_object_get(snapshot, "ranks"));
        } else {
            json_object_set(by_id, text_at(snapshot, "id"), snapshot);
            json_array_append(communicators, snapshot);
        }
    }
    json_array_foreach(communicators, i, snapshot)
        ranks_sort(json_object_get(snapshot, "ranks"));
    return json_pack("{s:i, s:s, s:o}", "format", HISTORY_FORMAT, "node", text_at(answer, "node"),
                     "communicators", communicators);
}

static void show_calls(const json_t *calls)
{
    struct text_table table = {
        .headings = {"CALL", ">COUNT", "TYPE", "OP", ">ROOT", "LANE", "STATE"}, .indent = 1};
    size_t i;
    const json_t *call;
    json_array_foreach(calls, i, call) {
        char text[SENTENCE_SIZE] = "";
        say_call(text, call);
        text_table_add(&table, "%s", text);
        text_table_add(&table, "%lld", count_at(call, "count"));
        text_table_add(&table, "%s", count_at(call, "count") ? text_at(call, "type") : "-");
        text_table_add(&table, "%s", text_at(call, "op"));
        text_table_add(&table, "%s", format_count_at(call, "global_root").text);
        text_table_add(&table, "%s", text_at(call, "lane"));
        text_table_add(&table, "%s", is_set_at(call, "finished") ? "done" : "unfinished");
        text_table_style(&table, is_set_at(call, "finished") ? STYLE_PLAIN : STYLE_WARNING);
    }
    text_table_finish(&table);
}

static void show_rank(const json_t *rank)
{
    const json_t *calls = json_object_get(rank, "calls");
    const char *gone = is_set_at(rank, "died") ? ", died" : ", left";
    output_text(STYLE_PLAIN, "  %s (node %s, pid %lld)%s%s",
                rank_name((uint32_t)count_at(rank, "rank"), (uint32_t)global_rank_of(rank)).text,
                text_at(rank, "node"), count_at(rank, "pid"), is_set_at(rank, "left") ? gone : "",
                json_array_size(calls) ? "" : ": no calls");
    putchar('\n');
    show_calls(calls);
}

static void show_communicator(const json_t *communicator)
{
    const json_t *ranks = json_object_get(communicator, "ranks"), *rank;
    long long size = count_at(communicator, "size");
    output_text(STYLE_BOLD, "\"%s\" %s", title_of(communicator), text_at(communicator, "state"));
    if (is_set_at(communicator, "ended_seconds_ago"))
        printf(" %s ago", format_seconds(count_at(communicator, "ended_seconds_ago")).text);
    printf(": ");
    output_job(communicator);
    output_text(STYLE_PLAIN, "user %s, %lld rank%s, id %s",
                format_user(count_at(communicator, "user")).text, size, size == 1 ? "" : "s",
                text_at(communicator, "id"));
    putchar('\n');
    if (is_set_at(communicator, "error")) {
        output_text(STYLE_BAD, "  %s", text_at(communicator, "error"));
        putchar('\n');
    }
    size_t i;
    json_array_foreach(ranks, i, rank)
        show_rank(rank);
    if ((long long)json_array_size(ranks) < size)
        puts("  The other ranks' calls are kept on their own nodes.");
}

static void show(const json_t *history)
{
    const json_t *communicators = json_object_get(history, "communicators"), *communicator;
    if (!json_array_size(communicators))
        puts("No communicators");
    size_t i;
    json_array_foreach(communicators, i, communicator) {
        if (i)
            putchar('\n');
        show_communicator(communicator);
    }
}

static int run(const struct invocation *invocation)
{
    uint64_t calls = DEFAULT_CALLS;
    const char *given = invocation->options[CALLS];
    if (given && (!text_to_number(given, SHM_RECORDER_CALLS, &calls) || !calls)) {
        program_complain("--calls takes a number from 1 to %d", SHM_RECORDER_CALLS);
        return EXIT_USAGE;
    }
    json_auto_t *answer = NULL;
    int status = command_query_selected(invocation, "history", calls, &answer);
    if (status)
        return status;
    json_auto_t *history = history_merge(answer);
    (invocation->json ? output_json : show)(history);
    return EXIT_SUCCESS;
}

const struct command history_command = {
    .name = "history",
    .synopsis = "[NAME|JOB|ID] [--calls N] [--json]",
    .summary = "Show each rank's last calls, also after its job has ended",
    .help =
        "A live communicator's ranks are shown from all its nodes. Once it has ended, each node\n"
        "keeps the calls of its own ranks for up to an hour.\n"
        "\n"
        "Options:\n"
        "      --calls N  how many of each rank, up to 64 (default: 8)\n"
        "\n"
        "Examples:\n"
        "  colld-ctl history\n"
        "  colld-ctl history train --calls 64 --json\n",
    .options = {[CALLS] = {"calls", true}},
    .most_arguments = 1,
    .run = run,
};
