/*
 * `colld-ctl ping`: has this node's daemon test the link to another, and prints each step's result.
 */
#include "cli/ctl/commands/commands.h"
#include "cli/ctl/common/text_table.h"
#include "proto/rpc.h"

#include <string.h>

static void show_steps(const json_t *ping)
{
    size_t i;
    const json_t *step;
    json_array_foreach(json_object_get(ping, "passed"), i, step) {
        output_text(STYLE_PLAIN, "  %-14s", json_is_string(step) ? json_string_value(step) : "-");
        output_text(STYLE_GOOD, "ok");
        putchar('\n');
    }
    if (!is_set_at(ping, "failed"))
        return;
    output_text(STYLE_PLAIN, "  %-14s", text_at(ping, "failed"));
    output_text(STYLE_BAD, "failed: %s", text_at(ping, "error"));
    putchar('\n');
}

static void show_paths(const json_t *paths)
{
    struct text_table table = {.headings = {"FROM", "TO", "STATE", ">SENT", "DATA", "WHY"}};
    size_t i;
    const json_t *path;
    json_array_foreach(paths, i, path) {
        text_table_add(&table, "%s", text_at(path, "interface"));
        text_table_add(&table, "%s", text_at(path, "address"));
        text_table_add(&table, "%s", text_at(path, "state"));
        text_table_style(&table, strcmp(text_at(path, "state"), "up") ? STYLE_WARNING : STYLE_GOOD);
        text_table_add(&table, "%s", format_bytes(count_at(path, "sent_bytes")).text);
        bool is_up = !strcmp(text_at(path, "state"), "up");
        text_table_add(&table, "%s",
                       is_set_at(path, "sealed") ? "sealed"
                       : is_up                   ? "trusted"
                                                 : "-");
        text_table_add(&table, "%s", text_at(path, "error"));
    }
    if (table.count)
        output_heading("Paths");
    text_table_finish(&table);
}

static void show(const json_t *ping, const char *target)
{
    if (is_set_at(ping, "node"))
        output_text(STYLE_BOLD, "Node %s at %s", text_at(ping, "node"), text_at(ping, "address"));
    else
        output_text(STYLE_BOLD, "%s", target);
    putchar('\n');
    show_steps(ping);
    show_paths(json_object_get(ping, "paths"));
    if (is_set_at(ping, "self"))
        puts("\nThat is this daemon, so there is no link to measure.");
    if (is_set_at(ping, "failed") || !is_set_at(ping, "gb_per_s"))
        return;
    putchar('\n');
    output_text(STYLE_BOLD, "%.1f us round trip, %.3g GB/s, provider %s",
                real_at(ping, "round_trip_us"), real_at(ping, "gb_per_s"),
                text_at(ping, "provider"));
    putchar('\n');
}

static int run(const struct invocation *invocation)
{
    char topic[512];
    snprintf(topic, sizeof topic, "ping %s", invocation->arguments[0]);
    json_auto_t *ping = NULL;
    int status = command_query(invocation, topic, RPC_TIMEOUT, &ping);
    if (status)
        return status;
    if (invocation->json)
        output_json(ping);
    else
        show(ping, invocation->arguments[0]);
    return is_set_at(ping, "failed") ? EXIT_FAILURE : EXIT_SUCCESS;
}

const struct command ping_command = {
    .name = "ping",
    .synopsis = "NODE[:PORT] [--json]",
    .summary = "Measure the link to another node's daemon, or say which step fails",
    .help = "This node's daemon takes the steps that a job would: it resolves the name, connects,\n"
            "authenticates, opens both networks and links them. Then it measures the median round\n"
            "trip and the best bandwidth towards NODE, which loads the link for about 0.4 s.\n"
            "\n"
            "Examples:\n"
            "  colld-ctl ping node2\n"
            "  colld-ctl ping '[fd00::2]:7457' --json\n",
    .least_arguments = 1,
    .most_arguments = 1,
    .run = run,
};
