/*
 * colld-run is two processes, so that either can clean up after the other is killed. The front
 * one, which the user started, only relays signals over a pipe. Its child, the supervisor, runs
 * the job. Both are subreapers, so no descendant of a rank can slip away by being orphaned.
 *
 * The ranks stay in the front's process group, where they can read the terminal and job control
 * reaches them.
 */
#include "base/program.h"
#include "cli/run/job.h"
#include "cli/run/node.h"
#include "cli/run/process.h"
#include "proto/limits.h"
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>

/* Leaves the options with either a socket that answers or a number of private daemons. */
static bool daemon_choose(struct run_options *options, char absolute[PATH_MAX])
{
    if (options->nodes)
        return true;
    const char *named = options->socket, *inherited = getenv("COLLD_SOCKET");
    if (!named && inherited && *inherited)
        named = inherited;
    options->socket = named ? named : DEFAULT_SOCKET;
    int error = node_probe(options->socket);
    if (options->setting_count && (named || !error))
        return program_fail("--set is for private daemons, but the job would use the one at %s: "
                            "add --private",
                            options->socket);
    if (error && named)
        return program_fail("cannot reach colld at %s: %s; start it, or use --private", named,
                            strerror(error));
    if (error)
        options->nodes = 1;
    else if (options->socket[0] != '/' && realpath(options->socket, absolute) &&
             strlen(absolute) < SOCKET_PATH_SIZE)
        options->socket = absolute; /* A rank may change its directory. */
    return true;
}

static void signals_block(sigset_t *awaited)
{
    static const int always[] = {SIGCHLD, SIGINT, SIGTERM};
    sigemptyset(awaited);
    for (size_t i = 0; i < ARRAY_SIZE(always); i++)
        sigaddset(awaited, always[i]);
    struct sigaction hangup;
    if (sigaction(SIGHUP, NULL, &hangup) == 0 && hangup.sa_handler != SIG_IGN) /* not nohup */
        sigaddset(awaited, SIGHUP);

    sigset_t blocked = *awaited;
    sigaddset(&blocked, SIGPIPE); /* Losing stderr must not cut the clean-up short. */
    sigaddset(&blocked, SIGTTOU); /* The supervisor writes from outside the foreground. */
    sigprocmask(SIG_BLOCK, &blocked, NULL);
    for (size_t i = 0; i < ARRAY_SIZE(always); i++)
        signal(always[i], SIG_DFL);
}

/* Returns the supervisor's wait status. */
static int signals_relay(const sigset_t *awaited, pid_t supervisor, int pipe)
{
    int wait_status = 0;
    while (waitpid(supervisor, &wait_status, WNOHANG) == 0) {
        siginfo_t info;
        int number = sigwaitinfo(awaited, &info);
        if (number < 0 || number == SIGCHLD)
            continue;
        struct job_interruption message = {number, number == SIGINT && info.si_code == SI_KERNEL};
        if (write(pipe, &message, sizeof message) < 0 && errno != EPIPE)
            program_complain("cannot pass on signal %d: %s", number, strerror(errno));
    }
    return wait_status;
}

/* Returns in both processes. */
static int supervisor_run(const struct run_options *options, const char *folder,
                          const sigset_t *awaited)
{
    struct process_list inherited; /* from a shell's `> >(tee log)`, say */
    process_list_children(&inherited);
    prctl(PR_SET_CHILD_SUBREAPER, 1);

    int ends[2];
    pid_t supervisor = pipe2(ends, O_CLOEXEC | O_NONBLOCK) < 0 ? -1 : fork();
    if (supervisor < 0) {
        program_complain("cannot start the supervisor: %s", strerror(errno));
        return EXIT_FAILURE;
    }
    close(ends[supervisor == 0]);
    if (supervisor == 0)
        return job_run(options, folder, ends[0]);

    int wait_status = signals_relay(awaited, supervisor, ends[1]);
    if (WIFSIGNALED(wait_status)) {
        char how[PROCESS_END_SIZE];
        program_complain("the supervisor %s", process_end_describe(how, wait_status));
        process_kill_descendants(&inherited);
    }
    return process_exit_status(wait_status);
}

int main(int argc, char **argv)
{
    struct run_options options;
    int status;
    if (!run_options_parse(&options, argc, argv, &status))
        return status;
    char socket[PATH_MAX], folder[SOCKET_PATH_SIZE] = "";
    if (!daemon_choose(&options, socket))
        return EXIT_FAILURE;
    sigset_t awaited;
    signals_block(&awaited);
    if (options.nodes && !node_folder_create(folder))
        return EXIT_FAILURE;
    status = supervisor_run(&options, folder, &awaited);
    node_folder_remove(folder);
    return status;
}
