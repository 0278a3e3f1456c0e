#include "cli/run/options.h"

#include "base/program.h"
#include "daemon/config/setting.h"
#include <getopt.h>
#include <stdio.h>
#include <string.h>

#define MOST_RANKS 4096

static const char usage[] =
    "Usage: colld-run -n N [OPTION...] [--] COMMAND [ARGUMENT...]\n"
    "Starts N ranks of COMMAND on this machine. They use the running colld, else a private one.\n"
    "\n"
    "  -n, --ranks N          how many ranks to start\n"
    "      --nodes K          start K private daemons on loopback, with the ranks in blocks\n"
    "      --private          start a private daemon even if one is running\n"
    "      --socket PATH      use the daemon at PATH, as COLLD_SOCKET does; it must be running\n"
    "      --set NAME=VALUE   give the private daemons a setting of colld.conf; may be repeated\n"
    "      --nccl             preload colld's libnccl.so.2, for programs written for NCCL or RCCL\n"
    "      --bind POLICY      share: divide the allowed CPUs evenly between the ranks, if there\n"
    "                         are enough (default); core: one CPU each; none: do not bind\n"
    "      --startup-timeout SECONDS\n"
    "                         how long a private daemon may take to start (default: 30)\n"
    "  -h, --help             show this help\n"
    "      --version          show the version\n"
    "\n"
    "Each rank gets COLLD_SOCKET, COLL_JOB (the name to join), COLL_RANK, COLL_SIZE, COLL_NODE\n"
    "and COLL_LOCAL_RANK. Rank 0 gets the standard input.\n"
    "\n"
    "SIGINT, SIGTERM and SIGHUP are passed on. After one of them, or when a rank fails, the ranks\n"
    "have 5 s to end before they are killed. The exit status is that of the first failure, or 128\n"
    "plus its signal. No process of the job outlives it.\n"
    "\n"
    "Examples:\n"
    "  colld-run -n 4 -- ./train --epochs 3\n"
    "  colld-run -n 4 --nodes 2 -- colld-bench allreduce\n";

enum { NODES = CHAR_MAX + 1, PRIVATE, SOCKET, SET, NCCL, BIND, STARTUP_TIMEOUT, VERSION };

static const struct option known[] = {
    {"ranks", required_argument, NULL, 'n'},
    {"nodes", required_argument, NULL, NODES},
    {"private", no_argument, NULL, PRIVATE},
    {"socket", required_argument, NULL, SOCKET},
    {"set", required_argument, NULL, SET},
    {"nccl", no_argument, NULL, NCCL},
    {"bind", required_argument, NULL, BIND},
    {"startup-timeout", required_argument, NULL, STARTUP_TIMEOUT},
    {"help", no_argument, NULL, 'h'},
    {"version", no_argument, NULL, VERSION},
    {0},
};

static bool count_parse(const char *option, unsigned most, unsigned *count)
{
    uint64_t value;
    if (!program_number(option, optarg, 1, most, &value))
        return false;
    *count = (unsigned)value;
    return true;
}

static bool policy_parse(enum binding_policy *policy)
{
    static const char *const names[] = {
        [BINDING_SHARE] = "share", [BINDING_CORE] = "core", [BINDING_NONE] = "none"};
    for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
        if (strcmp(optarg, names[i]) == 0) {
            *policy = (enum binding_policy)i;
            return true;
        }
    }
    return program_fail("--bind takes share, core or none, not \"%s\"", optarg);
}

/* The loader would pass over a library that it cannot find, and the job would run on NCCL. */
static bool nccl_locate(char library[PATH_MAX])
{
    char beside[PATH_MAX];
    bool found = program_locate(NCCL_FROM_BIN, beside) == beside;
    if (!found) /* A build tree's folder is lib, whatever the installed one is called. */
        found = program_locate("../lib/colld/libnccl.so.2", beside) == beside;
    if (!found || !realpath(beside, library))
        return program_fail("--nccl: there is no " NCCL_FROM_BIN " beside colld-run");
    if (strpbrk(library, " :"))
        return program_fail("--nccl: LD_PRELOAD cannot hold the space or colon in %s", library);
    return true;
}

/* Checked here, so that a mistake is reported once, and not by every daemon. */
static bool setting_add(struct run_options *options, char *text)
{
    static struct config scratch;
    char name[CONFIG_NAME_SIZE];
    struct error err;
    const char *equals = strchr(text, '=');
    if (!equals)
        return program_fail("--set takes NAME=VALUE, not \"%s\"", text);
    snprintf(name, sizeof name, "%.*s", (int)(equals - text), text);
    const struct setting *setting = setting_find(name, &err);
    if (!setting || setting_parse(setting, &scratch, equals + 1, &err))
        return program_fail("--set: %s", err.text);
    if (!strcmp(setting->name, "socket"))
        return program_fail("--set: colld-run chooses each private daemon's socket");
    if (options->setting_count == MOST_SETTINGS)
        return program_fail("--set can be given at most %d times", MOST_SETTINGS);
    options->settings[options->setting_count++] = text;
    return true;
}

static bool option_apply(struct run_options *options, int option, char **argv)
{
    switch (option) {
    case 'n':
        return count_parse("-n", MOST_RANKS, &options->ranks);
    case NODES:
        return count_parse("--nodes", MOST_RANKS, &options->nodes);
    case PRIVATE:
        options->nodes = options->nodes ? options->nodes : 1;
        return true;
    case SOCKET:
        options->socket = optarg;
        return true;
    case SET:
        return setting_add(options, optarg);
    case NCCL:
        return nccl_locate(options->nccl);
    case BIND:
        return policy_parse(&options->binding);
    case STARTUP_TIMEOUT:
        return count_parse("--startup-timeout", 3600, &options->startup_seconds);
    default:
        program_refuse_option(option, argv);
        return false;
    }
}

static bool options_validate(const struct run_options *options)
{
    if (!options->ranks)
        return program_fail("say how many ranks to start with -n: see --help");
    if (!options->command[0])
        return program_fail("no command to run: see --help");
    if (options->nodes > options->ranks)
        return program_fail("--nodes %u needs at least as many ranks, but -n is %u", options->nodes,
                            options->ranks);
    if (options->nodes && options->socket)
        return program_fail("--socket names a running daemon, but --nodes and --private start "
                            "their own");
    if (options->setting_count && options->socket)
        return program_fail("--socket names a running daemon, but --set is for private ones");
    return true;
}

bool run_options_parse(struct run_options *options, int argc, char **argv, int *status)
{
    *options = (struct run_options){.binding = BINDING_SHARE, .startup_seconds = 30};
    *status = EXIT_USAGE;
    for (int option; (option = getopt_long(argc, argv, "+:n:h", known, NULL)) != -1;) {
        if (option == 'h' || option == VERSION) {
            fputs(option == 'h' ? usage : "colld-run " COLLD_VERSION "\n", stdout);
            *status = EXIT_SUCCESS;
            return false;
        }
        if (!option_apply(options, option, argv))
            return false;
    }
    options->command = argv + optind;
    return options_validate(options);
}
