/* `colld-ctl abort`: fails a communicator on all its nodes. */
#include "base/text.h"
#include "cli/ctl/commands/commands.h"
#include "proto/limits.h"
#include "proto/rpc.h"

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

/* No process of the daemon knows whether another has a communicator of the same name. */
static int id_find(const struct invocation *invocation, json_t *ids)
{
    json_auto_t *status = NULL, *history = NULL;
    int result = command_query(invocation, "status", RPC_TIMEOUT, &status);
    if (result || !json_array_size(json_object_get(status, "retired")) ||
        !*invocation->arguments[0] ||
        (result = command_query_selected(invocation, "history", 1, &history)))
        return result;
    char all[ERROR_TEXT_SIZE] = "";
    size_t i;
    const json_t *snapshot;
    json_array_foreach(json_object_get(history, "charts"), i, snapshot) {
        const char *id = text_at(snapshot, "id");
        if (is_set_at(snapshot, "ended_seconds_ago") || json_object_get(ids, id))
            continue;
        json_object_set_new(ids, id, json_true());
        text_append(all, sizeof all, " %s", id);
    }
    if (json_object_size(ids) <= 1)
        return EXIT_SUCCESS;
    program_complain("several communicators have that name; give an id:%s", all);
    return EXIT_FAILURE;
}

static int run(const struct invocation *invocation)
{
    json_auto_t *ids = json_object();
    int status = id_find(invocation, ids);
    if (status)
        return status;
    char topic[2 * MAX_NAME_BYTES];
    snprintf(topic, sizeof topic, "abort %s",
             json_object_size(ids) ? json_object_iter_key(json_object_iter(ids))
                                   : invocation->arguments[0]);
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
