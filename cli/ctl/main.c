/* colld-ctl: parses the command line, and runs the command that it names. */
#include "cli/ctl/commands/commands.h"
#include "cli/ctl/common/command.h"
#include "cli/ctl/doctor/doctor.h"
#include "cli/ctl/doctor/history.h"
#include "cli/ctl/selftest/selftest.h"
#include "proto/limits.h"

#include <errno.h>
#include <getopt.h>
#include <locale.h>
#include <string.h>

static const struct command *const commands[] = {
    &status_command,  &top_command,    &doctor_command,   &history_command, &abort_command,
    &metrics_command, &trace_command,  &topology_command, &ping_command,    &drain_command,
    &upgrade_command, &keygen_command, &selftest_command,
};

static const char usage_end[] =
    "\n"
    "Options:\n"
    "      --socket PATH  the daemon to ask (default: $COLLD_SOCKET, then " DEFAULT_SOCKET ")\n"
    "      --json         print one JSON object instead of tables\n"
    "  -h, --help         show this help, or after a command its own\n"
    "      --version      show the version\n"
    "\n"
    "The exit status is 1 if the command fails, 2 for bad usage, and 3 if no daemon answers.\n"
    "\n"
    "Examples:\n"
    "  colld-ctl status\n"
    "  colld-ctl --socket /tmp/colld.sock topology --json\n";

enum { SOCKET = CHAR_MAX + 1, JSON, VERSION, FIRST_OWN };
enum { SHARED_OPTIONS = 4, CARRY_ON = -1 };

static void usage_print(const struct command *command)
{
    if (command) {
        printf("Usage: colld-ctl [--socket PATH] %s %s\n%s.\n\n%s", command->name,
               command->synopsis, command->summary, command->help);
        return;
    }
    puts("Usage: colld-ctl [--socket PATH] COMMAND [--json]\n"
         "Shows and controls this node's colld.\n\nCommands:");
    for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
        printf("  %-10s %s\n", commands[i]->name, commands[i]->summary);
    fputs(usage_end, stdout);
}

/* With command == NULL, stops at the command's name. Returns CARRY_ON, or the exit status. */
static int options_parse(struct invocation *invocation, const struct command *command, int argc,
                         char **argv)
{
    struct option known[SHARED_OPTIONS + MAX_COMMAND_OPTIONS + 1] = {
        {"socket", required_argument, NULL, SOCKET},
        {"json", no_argument, NULL, JSON},
        {"help", no_argument, NULL, 'h'},
        {"version", no_argument, NULL, VERSION},
    };
    for (int i = 0; command && i < MAX_COMMAND_OPTIONS && command->options[i].name; i++)
        known[SHARED_OPTIONS + i] = (struct option){
            command->options[i].name, command->options[i].has_value, NULL, FIRST_OWN + i};
    optind = 0;
    for (int option;
         (option = getopt_long(argc, argv, command ? ":h" : "+:h", known, NULL)) >= 0;) {
        if (option == SOCKET) {
            invocation->socket = optarg;
        } else if (option == JSON) {
            invocation->json = true;
        } else if (option >= FIRST_OWN) {
            invocation->options[option - FIRST_OWN] = optarg ? optarg : "";
        } else if (option == 'h') {
            usage_print(command);
            return EXIT_SUCCESS;
        } else if (option == VERSION) {
            puts("colld-ctl " COLLD_VERSION);
            return EXIT_SUCCESS;
        } else {
            program_refuse_option(option, argv);
            return EXIT_USAGE;
        }
    }
    invocation->arguments = argv + optind;
    return CARRY_ON;
}

static const struct command *command_find(const char *name)
{
    for (size_t i = 0; name && i < ARRAY_SIZE(commands); i++)
        if (!strcmp(name, commands[i]->name))
            return commands[i];
    if (name)
        program_complain("unknown command \"%s\": see --help", name);
    else
        program_complain("name a command, such as status: see --help");
    return NULL;
}

static int run(int argc, char **argv)
{
    struct invocation invocation = {0};
    int status = options_parse(&invocation, NULL, argc, argv);
    if (status != CARRY_ON)
        return status;
    const struct command *command = command_find(argv[optind]);
    if (!command)
        return EXIT_USAGE;
    argc -= optind;
    status = options_parse(&invocation, command, argc, argv + optind);
    if (status != CARRY_ON)
        return status;
    if (argc - optind >= command->least_arguments && argc - optind <= command->most_arguments)
        return command->run(&invocation);
    program_complain("usage: colld-ctl %s %s", command->name, command->synopsis);
    return EXIT_USAGE;
}

int main(int argc, char **argv)
{
    setlocale(LC_CTYPE, "C.UTF-8"); /* for the widths of characters */
    int status = run(argc, argv);
    if (!status && command_missed_a_process())
        status = EXIT_NO_DAEMON;
    if (!fflush(stdout) && !ferror(stdout))
        return status;
    program_complain("cannot write the output: %s", strerror(errno));
    return EXIT_FAILURE;
}
