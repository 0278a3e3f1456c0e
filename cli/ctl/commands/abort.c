/* `colld-ctl abort`: fails a communicator on all its nodes. */
#include "cli/ctl/commands/commands.h"
#include "proto/limits.h"

static void show(const json_t *result)
{
    if (is_set_at(result, "earlier_error"))
        output_text(STYLE_PLAIN, "\"%s\" had already failed: %s", title_of(result),
                    text_at(result, "earlier_error"));
    else if (is_set_at(result, "id"))
        output_text(STYLE_PLAIN, "Aborted \"%s\", id %s", title_of(result), text_at(result, "id"));
    else
        output_text(STYLE_PLAIN, "Aborted the join of \"%s\"", title_of(result));
    putchar('\n');
}

static int run(const struct invocation *invocation)
{
    char topic[2 * MAX_NAME_BYTES];
    snprintf(topic, sizeof topic, "abort %s", invocation->arguments[0]);
    return command_show(invocation, topic, show);
}

const struct command abort_command = {
    .name = "abort",
    .synopsis = "NAME|ID [--json]",
    .summary = "Fail a communicator on all its nodes",
    .help =
        "Its calls return COLL_ERR_ABORTED and its streams are released; no process is killed.\n"
        "It must have a rank on this node. If no communicator has that name, your own ranks\n"
        "that wait here to join it are refused instead.\n"
        "\n"
        "Examples:\n"
        "  colld-ctl abort train\n"
        "  colld-ctl abort 5be1c0d6a9e3f471\n",
    .least_arguments = 1,
    .most_arguments = 1,
    .run = run,
};
