/* `colld-ctl upgrade`: has the daemon start the installed program, and hand new jobs over to it. */
#include "cli/ctl/commands/commands.h"

static void show(const json_t *result)
{
    output_text(STYLE_PLAIN, "colld %s serves new jobs, as pid %lld.", text_at(result, "version"),
                count_at(result, "pid"));
    putchar('\n');
    if (!count_at(result, "old_clients") && !count_at(result, "old_peers"))
        return;
    output_text(STYLE_PLAIN,
                "colld %s, pid %lld, goes on serving its jobs, and ends with the last.",
                text_at(result, "old_version"), count_at(result, "old_pid"));
    putchar('\n');
}

static int run(const struct invocation *invocation)
{
    return command_show(invocation, "upgrade", show);
}

const struct command upgrade_command = {
    .name = "upgrade",
    .synopsis = "[--json]",
    .summary = "Switch to the installed colld, without disturbing running jobs",
    .help = "For administrators. The daemon starts the program that is now at its own path, with\n"
            "the same options, and that reads the settings anew. New jobs meet the new process.\n"
            "The old one serves its jobs until they end. If the program or the settings are bad,\n"
            "nothing changes, and the command says why.\n"
            "\n"
            "Examples:\n"
            "  cmake --install build && colld-ctl upgrade\n",
    .run = run,
};
