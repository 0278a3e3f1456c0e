/*
 * The colld program. It parses the command line and loads the settings, and then checks them
 * (preflight.h) or runs the daemon (lifecycle.h).
 */
#include "base/program.h"
#include "daemon/core/log.h"
#include "daemon/lifecycle.h"
#include "daemon/preflight.h"
#include "daemon/upgrade/inheritance.h"
#include "daemon/upgrade/launch.h"
#include "kernels/launch/launch.h"
#include "proto/limits.h"
#include "proto/release.h"

#include <errno.h>
#include <getopt.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#define CHECK_NICENESS 7 /* a sixth of a busy core */

static const char usage[] =
    "Usage: colld [OPTION...]\n"
    "Runs this node's collective communication daemon in the foreground.\n"
    "\n"
    "      --config FILE       read the settings there (default: " DEFAULT_CONFIG_FILE ")\n"
    "      --check-config      try the settings on this node, print those in force, and exit\n"
    "      --socket PATH       where clients connect (default: " DEFAULT_SOCKET ");\n"
    "                          without --config, such a daemon reads nothing in /etc/colld\n"
    "      --listen ADDR:PORT  where other daemons connect; loopback only without a cluster key\n"
    "      --set NAME=VALUE    override any setting\n"
    "      --quiet             log only warnings and errors\n"
    "  -h, --help              show this help\n"
    "      --version           show the version and the back ends built in\n"
    "\n"
    "SIGHUP reloads the settings; SIGTERM and SIGINT stop the daemon.\n"
    "\n"
    "Examples:\n"
    "  colld --socket /tmp/colld.sock\n"
    "  colld --config new.conf --check-config\n";

enum { CONFIG = CHAR_MAX + 1, CHECK_CONFIG, SOCKET, LISTEN, SET, QUIET, VERSION };

static const struct option known[] = {
    {"config", required_argument, NULL, CONFIG},
    {"check-config", no_argument, NULL, CHECK_CONFIG},
    {"socket", required_argument, NULL, SOCKET},
    {"listen", required_argument, NULL, LISTEN},
    {"set", required_argument, NULL, SET},
    {"quiet", no_argument, NULL, QUIET},
    {"help", no_argument, NULL, 'h'},
    {"version", no_argument, NULL, VERSION},
    {0},
};

static bool source_override(struct config_source *source, const char *name, const char *value)
{
    if (source->override_count == MAX_OVERRIDES)
        return program_fail("at most %d settings can be given as options", MAX_OVERRIDES);
    snprintf(source->overrides[source->override_count].name, CONFIG_NAME_SIZE, "%.*s",
             (int)strcspn(name, "="), name);
    source->overrides[source->override_count++].value = value;
    return true;
}

static bool option_apply(struct config_source *source, int option, char **argv)
{
    switch (option) {
    case CONFIG:
        source->file = optarg;
        return true;
    case SOCKET:
        source->system = false;
        return source_override(source, "socket", optarg);
    case LISTEN:
        return source_override(source, "listen", optarg);
    case QUIET:
        return source_override(source, "log_level", "warning");
    case SET:
        return strchr(optarg, '=') ? source_override(source, optarg, strchr(optarg, '=') + 1)
                                   : program_fail("--set takes NAME=VALUE, not \"%s\"", optarg);
    default:
        program_refuse_option(option, argv);
        return false;
    }
}

static void version_print(void)
{
    bool hip = false;
    for (unsigned module = 0; kernel_architecture(module); module++)
        hip |= !strncmp(kernel_architecture(module), "gfx", strlen("gfx"));
    printf("colld %s\nback ends: host%s%s\n", this_release.version,
           kernel_image("ptx") ? " cuda" : "", hip ? " hip" : "");
}

static void limit_raise(int resource)
{
    struct rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
    if (!setrlimit(resource, &limit) || getrlimit(resource, &limit))
        return;
    limit.rlim_cur = limit.rlim_max;
    setrlimit(resource, &limit);
}

static void prepare_process(void)
{
    /* Keeps libraries that libfabric loads from installing their own signal handlers. */
    setenv("IPATH_NO_BACKTRACE", "1", 1);
    /* No two daemons share a node, and with its shared memory efa cannot wake a thread. */
    setenv("FI_EFA_ENABLE_SHM_TRANSFER", "0", 0);
    /* Pools are registered once. A provider's cache would only keep them pinned after their job. */
    setenv("FI_MR_CACHE_MAX_COUNT", "0", 1);
    /* hwloc's plug-ins would load GPU and X11 libraries; sysfs tells all that is shown. */
    setenv("HWLOC_PLUGINS_PATH", "", 0);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGCHLD, SIG_DFL); /* An upgrade needs the exit status of children. */
    limit_raise(RLIMIT_NOFILE);
    limit_raise(RLIMIT_MEMLOCK);
}

/* Cancels the alarm that limits the shut-down, which would survive exec. */
static int daemon_run_again(void)
{
    alarm(0);
    launch_in_place();
    log_line(LOG_ERR, "cannot restart: %s", strerror(errno));
    return RESTART_BY_SYSTEMD;
}

static void problem_log(int priority, const char *text)
{
    log_line(priority, "%s", text);
}

static bool settings_work_here(const struct config *config)
{
    struct problems problems = {.report = problem_log};
    preflight_check(config, &problems);
    return !problems.errors;
}

static int settings_check(const struct config_source *source)
{
    struct config config;
    coll_status status = config_load(&config, source, &(struct error){0});
    if (!settings_work_here(&config) || status)
        return EXIT_FAILURE;
    config_print(&config, stdout);
    return fflush(stdout) ? EXIT_FAILURE : EXIT_SUCCESS;
}

/*
 * An upgrade checks first what would otherwise fail only the next job across nodes. Loading
 * libfabric takes a core from the running jobs, so a child does it at a low priority.
 */
static bool settings_work_for_upgrade(const struct config *config)
{
    int status = -1;
    pid_t child = fork();
    if (!child) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        setpriority(PRIO_PROCESS, 0, getpriority(PRIO_PROCESS, 0) + CHECK_NICENESS);
        _exit(settings_work_here(config) ? EXIT_SUCCESS : EXIT_FAILURE);
    }
    if (child < 0 || waitpid(child, &status, 0) < 0 || WIFSIGNALED(status))
        log_line(LOG_ERR, "the check of the settings did not finish");
    return !status;
}

static int daemon_run(const struct config_source *source)
{
    struct config config;
    struct error err;
    if (inheritance_open(&err)) {
        log_line(LOG_ERR, "%s", err.text);
        return EXIT_FAILURE;
    }
    if (config_load(&config, source, &err) ||
        (inheritance_is_open() && !settings_work_for_upgrade(&config)))
        return EXIT_FAILURE;
    return lifecycle_run(&config, source);
}

int main(int argc, char **argv)
{
    struct config_source source = {.system = true, .report = problem_log};
    bool only_check = false;
    for (int option; (option = getopt_long(argc, argv, ":h", known, NULL)) != -1;) {
        if (option == 'h') {
            fputs(usage, stdout);
            return EXIT_SUCCESS;
        }
        if (option == VERSION) {
            version_print();
            return EXIT_SUCCESS;
        }
        if (option == CHECK_CONFIG)
            only_check = true;
        else if (!option_apply(&source, option, argv))
            return EXIT_USAGE;
    }
    if (optind < argc) {
        program_complain("unexpected argument \"%s\": see --help", argv[optind]);
        return EXIT_USAGE;
    }
    source.system |= source.file != NULL;
    launch_remember(argv);
    log_init();
    prepare_process();
    int status = (only_check ? settings_check : daemon_run)(&source);
    return status == RESTART_BY_EXEC ? daemon_run_again() : status;
}
